"""Each primitive's gradient beside PyTorch's, on small modules as PyTorch exports them."""

import re
import warnings

import numpy as np
import onnx
import pytest
import training
from onnx import numpy_helper
from product import attempt
from training import seal, train

pytestmark = pytest.mark.slow
BATCH, TOKENS, WIDTH = 6, 7, 140


def rotated(x, torch):
    angles = torch.arange(TOKENS)[:, None] * 0.5 ** torch.arange(WIDTH // 2)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def attended(x, f, **options):
    heads = x.unflatten(2, (4, -1)).transpose(1, 2)
    mixed = f.scaled_dot_product_attention(heads, heads * 0.7 + 0.1, heads.flip(3), **options)
    return mixed.transpose(1, 2).flatten(2)


def image(x):
    return x.reshape(-1, 4, 35, TOKENS)


# Each takes activations [batch, tokens, width], the module with more weights, torch and its
# functional interface.
RULES = {
    "gelu": lambda x, m, t, f: f.gelu(x) + f.gelu(2 * x, approximate="tanh"),
    "silu": lambda x, m, t, f: f.silu(x) * x.roll(1, 2),
    "mobile": lambda x, m, t, f: f.hardswish(3 * x) + f.hardsigmoid(4 * x) + f.mish(x),
    "exponential": lambda x, m, t, f: f.elu(x) + f.selu(x) + f.softplus(x) + f.celu(x, 0.5),
    "calculus": lambda x, m, t, f: (x.abs() + 1).log() * x.sin() + (-x).exp().sqrt() - x.erf(),
    "quotients": lambda x, m, t, f: m.gamma / (2 + x.cos()) + x / (3 + m.gamma) - x / 7,
    "powers": lambda x, m, t, f: x**3 + x.relu() ** 2.5 + (2 + x.tanh()) ** m.gamma,
    "extremes": lambda x, m, t, f: t.maximum(x, m.gamma) + t.minimum(x.relu(), x.relu()),
    "steps": lambda x, m, t, f: x * x.sign() + x.clamp(max=0.3) + x.floor(),
    "prelu": lambda x, m, t, f: m.prelu(x),
    "where": lambda x, m, t, f: t.where(x > 0.2, x * m.gamma, -x).masked_fill(x < -1, 2),
    "reductions": lambda x, m, t, f: (
        x.sum(1, True) * x.mean(2, True) + x.amax(1, True) - x.relu().amin(2, True)
    ),
    "softmax": lambda x, m, t, f: x.softmax(2) + x.softmax(1) * x.log_softmax(2),
    "cumsum": lambda x, m, t, f: x.cumsum(1),
    "slices": lambda x, m, t, f: t.cat([x[:, 1::2, 3:9], x[:, :2, -6:].flip(1)], 1),
    "padding": lambda x, m, t, f: f.pad(x, (1, 2)) + f.pad(x, (2, 1), "reflect"),
    "broadcast": lambda x, m, t, f: t.cat(
        [m.token.expand(x.shape[0], -1, -1), x.repeat(1, 2, 1)], 1
    ),
    "products": lambda x, m, t, f: (x @ x.transpose(1, 2)) @ x + m.mixer @ x,
    "einsum": lambda x, m, t, f: t.einsum("btw,bsw->bst", x, x.tanh()),
    "look-up": lambda x, m, t, f: x + m.table(x.argmax(2)) + m.table(x.argmin(2)),
    "gather": lambda x, m, t, f: x[:, [2, 2, 0]] * x.gather(1, x.argmax(1, True)),
    "layer norm": lambda x, m, t, f: m.layer_norm(x),
    "rms norm": lambda x, m, t, f: x * t.rsqrt(x.pow(2).mean(-1, True) + 1e-6) * m.gamma,
    "group norm": lambda x, m, t, f: m.group_norm(image(x)),
    "rope": lambda x, m, t, f: rotated(x, t),
    "attention": lambda x, m, t, f: attended(x, f) + attended(x, f, is_causal=True),
    "encoder": lambda x, m, t, f: m.encoder(x),
    "shared layer": lambda x, m, t, f: m.dense(m.dense(x).tanh()),
    "excitation": lambda x, m, t, f: (
        (y := f.silu(m.conv(image(x)))) * y.mean((2, 3), True).sigmoid()
    ),
    "shuffle": lambda x, m, t, f: f.max_pool2d(f.pixel_shuffle(m.conv(image(x)), 2), 2),
    "transposed": lambda x, m, t, f: m.up(image(x)),
    "squeeze": lambda x, m, t, f: m.dense(x.mean(1, True).squeeze()).softmax(1),
    "resize": lambda x, m, t, f: f.interpolate(image(x), scale_factor=2, mode="bilinear"),
}


def module(rule):
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.dense = nn.Linear(9, WIDTH), nn.Linear(WIDTH, WIDTH)
            self.gamma = nn.Parameter(torch.rand(WIDTH))
            self.token = nn.Parameter(torch.randn(1, 1, WIDTH))
            self.mixer = nn.Parameter(torch.randn(TOKENS, TOKENS))
            self.table, self.conv = nn.Embedding(WIDTH, WIDTH), nn.Conv2d(4, 8, 3, padding=1)
            self.layer_norm, self.group_norm = nn.LayerNorm(WIDTH), nn.GroupNorm(2, 4)
            self.up = nn.ConvTranspose2d(4, 3, (3, 2), 2, (1, 0), 1, dilation=(1, 2))
            self.prelu = nn.PReLU(TOKENS)
            self.encoder = nn.TransformerEncoderLayer(WIDTH, 4, 33, 0, batch_first=True)
            self.last = nn.LazyLinear(5)

        def forward(self, x):
            return self.last(rule(self.first(x), self, torch, nn.functional).flatten(1))

    torch.manual_seed(0)
    net, x = Net(), torch.randn(BATCH, TOKENS, 9)
    net(x)
    # Exporters merge weights that are equal.
    with torch.no_grad():
        for weights in net.parameters():
            weights += 0.05 * torch.randn_like(weights)
    return net, x


def export(net, x, dynamic=True, folds=False):
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            net,
            (x[:2],),
            "net.onnx",
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}} if dynamic else None,
            dynamo=False,
            training=torch.onnx.TrainingMode.PRESERVE,
            do_constant_folding=folds,
        )
    seal(x.numpy(), np.arange(BATCH) % 5)


def check(net, x, *flags, clip=None):
    """One step of SGD at a rate of 1 subtracts the gradient."""
    import torch

    [step, _] = train("--steps=1", "--lr=1", "--no-shuffle", *flags, model="net.onnx")
    loss = torch.nn.functional.cross_entropy(net.double()(x.double()), torch.arange(BATCH) % 5)
    loss.backward()
    if clip:
        assert torch.nn.utils.clip_grad_norm_(net.parameters(), clip) > 2 * clip
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
    found = training.weights()
    used = {name: it for name, it in net.named_parameters() if it.grad is not None}
    assert len(used) >= 4
    for name, weights in used.items():
        error = np.abs(weights.detach().numpy() - found[name] - weights.grad.numpy()).max()
        assert error <= 1e-4 * weights.grad.abs().max() + 5e-7, name


@pytest.mark.parametrize("name", RULES)
def test_a_rule(name):
    export(*(made := module(RULES[name])))
    check(*made, f"--batch={BATCH}")


@pytest.mark.parametrize("name", ["layer norm", "excitation", "softmax"])
def test_a_model_with_a_fixed_batch_takes_any_other(name):
    export(*(made := module(RULES[name])), dynamic=False)
    check(*made, f"--batch={BATCH}")


@pytest.mark.parametrize("name", ["encoder", "excitation", "look-up", "broadcast"])
def test_accumulating_and_clipping(name):
    export(*(made := module(RULES[name])))
    check(*made, "--batch=2", "--accumulate=3", "--clip=0.1", clip=0.1)


@pytest.mark.parametrize(
    ("rule", "operator"),
    [
        (lambda x, m, t, f: x - x.mean(0, True), "ReduceMean"),
        (lambda x, m, t, f: x.softmax(0), "Softmax"),
        (lambda x, m, t, f: x + x[0], "Gather"),
        (lambda x, m, t, f: x + x.roll(1, 0), "Slice"),
        (lambda x, m, t, f: x + x.flip(0), "Slice"),
    ],
)
def test_a_model_that_mixes_examples_is_refused(rule, operator):
    export(*module(rule))
    done = attempt(*training.command("--dim=batch=1", model="net.onnx"))
    assert done.returncode == 2
    assert re.search(rf"\({operator}\).* cannot be trained: it does not process each", done.stderr)


def changed_by_a_step(*flags):
    """The share of each constant's values that one step changes."""
    before = {it.name: numpy_helper.to_array(it) for it in onnx.load("net.onnx").graph.initializer}
    train("--steps=1", "--lr=1", *flags, model="net.onnx")
    return {
        name: (it != before[name]).mean()
        for name, it in training.weights().items()
        if name in before
    }


def test_a_normalisation_is_trained_under_any_name_and_a_buffer_under_none():
    net = training.Net(TOKENS, WIDTH)
    net.add("LayerNormalization", 1 + net.draw(WIDTH), net.draw(WIDTH))
    net.add("Add", net.draw(TOKENS, WIDTH))
    net.add("Mul", net.draw(WIDTH))
    net.dense(TOKENS * WIDTH, 5)
    net.save()
    seal(*training.noise(net))
    trained = {name for name, share in changed_by_a_step().items() if share}
    assert trained == {"layernormalization0.0", "layernormalization0.1", "gemm4.0", "gemm4.1"}


def test_a_folded_group_normalisation_is_trained():
    export(*module(RULES["group norm"]), folds=True)
    folded = {
        name: it for name, it in changed_by_a_step().items() if re.search("::(Add|Mul)", name)
    }
    assert list(folded.values()) == [1, 1]


def test_dropout_on_a_weight_has_one_mask_for_a_whole_step():
    export(*module(lambda x, m, t, f: x * f.dropout(m.gamma, 0.5, True)))
    parts = train("--steps=2", "--batch=2", "--accumulate=3", model="net.onnx", state="parts")
    whole = train("--steps=2", f"--batch={BATCH}", model="net.onnx")
    assert [it["loss"] for it in parts] == pytest.approx([it["loss"] for it in whole], rel=1e-5)
