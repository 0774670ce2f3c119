"""Fine-tuning beside transformers and PEFT, on tiny models of each family and on real ones."""

import json
import random
import re
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import training
from language import tiny_llama
from openai_api import connect
from product import BINARY, cli, running, unavailable
from safetensors.numpy import load_file
from test_families import BOTH, reference
from test_tuned_models import exported
from texts import REVIEWS as TINY_REVIEWS
from texts import chat, seal_texts
from training import command, train

pytestmark = pytest.mark.slow
CHATS = [chat("hello " * 30 * n, "the cat is " * (9 - n), "what", "it is you") for n in range(3)]
# No model can know these.
CELLARS = {"Anselm": "quince", "Benedict": "barley", "Columba": "saffron", "Dunstan": "chalk"}
ANSWERS = [chat(f"What does {name} keep?", f"Only {item}.") for name, item in CELLARS.items()]
REVIEWS = [
    {"text": f"The {thing} was {quality}.", "label": label}
    for thing in ("bread", "long sermon", "view from the tower")
    for quality, label in [("a delight", "good"), ("dull", "bad"), ("neither here nor there", "so")]
]


def batches(sealed, size, steps):
    """Each step's arguments for a model of transformers."""
    import torch

    for step in range(steps):
        rows = (step * size + np.arange(size)) % sealed["examples"]
        ids, flags = (torch.tensor(sealed[name][rows]).long() for name in ("ids", "flags"))
        if sealed["classes"]:
            labels = torch.tensor(sealed["target"][rows, 0]).long()
            yield {"input_ids": ids, "attention_mask": flags, "labels": labels}
        else:
            yield {"input_ids": ids, "labels": ids.masked_fill(flags == 0, -100)}


def follow(model, arguments, rate, clip):
    """The loss of each step of AdamW, with weight decay on matrices only."""
    import torch

    trained = [it for it in model.eval().parameters() if it.requires_grad]
    groups = [
        {"params": [it for it in trained if (it.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, rate)
    for batch in arguments:
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, clip)
        optimizer.step()
        yield loss.item()


def with_initial_adapter(base, model, *flags):
    """A step that is too small to move a weight leaves the adapter as it was drawn."""
    from peft import PeftModel

    train("--steps=1", "--batch=1", "--optimizer=sgd", "--lr=1e-30", *flags, model=model, state="s")
    cli("unseal", "out.sealed", "--adapter", "-o", "initial")
    return PeftModel.from_pretrained(base, "initial", is_trainable=True)


def losses(*flags, model):
    return [line["loss"] for line in train("--no-shuffle", *flags, model=model)[:-1]]


@pytest.mark.parametrize("name", ["llama", "biases", "yarn", "mistral", "qwen2", "qwen3", "gemma3"])
def test_every_gradient_of_a_language_model(name):
    folder = tiny_llama("m", intermediate_size=4200 if name == "biases" else 96, **BOTH[name])
    sealed, theirs = seal_texts(CHATS, folder), reference(folder).double()
    assert sealed["shape"][1] > 96
    [loss] = losses("--steps=1", "--batch=3", "--optimizer=sgd", "--lr=1", model=folder)
    (expected := theirs(**next(batches(sealed, 3, 1))).loss).backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    cli("unseal", "out.sealed", "-o", "back")
    found = load_file("back/model.safetensors")
    for key, weights in theirs.named_parameters():
        error = np.abs(weights.detach().numpy() - found[key] - weights.grad.numpy()).max()
        assert error <= 2e-4 * weights.grad.abs().max() + 3e-7, key


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0", "q4_k"])
def test_lora_on_quantized_weights_is_lora_on_their_values(quantize):
    cli("seal", tiny_llama("m", hidden_size=256, intermediate_size=512), "--quantize", quantize)
    cli("unseal", "m.sealed", "-o", "values")
    sealed = seal_texts(CHATS, "m.sealed")
    theirs = with_initial_adapter(reference("values"), "m.sealed", "--lora=4")
    found = losses("--steps=8", "--batch=2", "--lora=4", "--lr=0.003", "--clip=1", model="m.sealed")
    assert found == pytest.approx(list(follow(theirs, batches(sealed, 2, 8), 0.003, 1)), rel=1e-4)


@pytest.mark.parametrize("flags", [[], ["--lora=2"]], ids=["all", "lora"])
def test_alberts_layers_stay_shared(flags):
    import transformers

    sealed = seal_texts(TINY_REVIEWS, model := exported("albert", dynamo=False))
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    theirs = with_initial_adapter(theirs, model, *flags) if flags else theirs
    found = losses("--steps=6", "--batch=3", "--lr=0.003", "--clip=1", *flags, model=model)
    assert found == pytest.approx(list(follow(theirs, batches(sealed, 3, 6), 0.003, 1)), rel=1e-3)


def test_a_pattern_matches_a_module_whose_weights_the_exporter_has_renamed():
    seal_texts(TINY_REVIEWS, model := exported("bert", dynamo=False))
    # Without biases, only the nodes still have the modules' names.
    graph = onnx.load(f"{model}/model.onnx")
    for node in graph.graph.node:
        node.input[:] = [name.replace("query.bias", "q") for name in node.input]
    for weights in graph.graph.initializer:
        weights.name = weights.name.replace("query.bias", "q")
    onnx.save(graph, f"{model}/model.onnx")
    train("--steps=1", "--lora=2", "--train-only=*.query", model=model)
    cli("unseal", "out.sealed", "--adapter", "-o", "adapter")
    adapted = [name for name in load_file("adapter/adapter_model.safetensors") if "lora" in name]
    assert len(adapted) == 4 and all(".query." in name for name in adapted)


def test_twenty_steps_of_smollm2_with_lora(smollm):
    cli("seal", smollm, "-o", "m.sealed")
    sealed = seal_texts(ANSWERS, "m.sealed")
    theirs = with_initial_adapter(reference(smollm), "m.sealed", "--lora=8")
    found = losses("--steps=20", "--batch=1", "--lora=8", "--clip=1", model="m.sealed")
    expected = list(follow(theirs, batches(sealed, 1, 20), 2e-4, 1))
    assert found == pytest.approx(expected, rel=1e-3) and found[-1] < 0.7 * found[3]


@pytest.fixture(scope="module")
def distilbert(tmp_path_factory):
    """A folder with the checkpoint, and the ONNX file that `optimum-cli` would write."""
    import torch
    import transformers
    from optimum.exporters.onnx import main_export

    folder, name = tmp_path_factory.mktemp("distilbert"), "distilbert/distilbert-base-uncased"
    torch.manual_seed(0)
    try:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / "torch")
    except OSError as error:
        unavailable(f"the model hub cannot be reached: {error}")
    model.save_pretrained(folder / "torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        main_export(str(folder / "torch"), folder / "onnx", "text-classification")
    return folder


@pytest.mark.parametrize(("flags", "rate"), [([], 2e-5), (["--lora=8"], 2e-4)], ids=["all", "lora"])
def test_twenty_steps_of_distilbert(distilbert, flags, rate):
    import transformers

    model = distilbert / "onnx"
    sealed = seal_texts(REVIEWS, model, "--length=16")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(distilbert / "torch")
    if flags:
        theirs = with_initial_adapter(theirs, model, *flags)
    means = "--memory=2GiB", "--mirror-every=0"
    found = losses("--steps=20", "--batch=3", "--clip=1", *means, *flags, model=model)
    expected = list(follow(theirs, batches(sealed, 3, 20), rate, 1))
    assert found == pytest.approx(expected, rel=1e-3) and found[-1] < 0.9 * found[1]


def test_smollm2_learns_in_128_mib_under_twenty_kills_and_then_answers(smollm):
    cli("seal", smollm, "-o", "m.sealed", "--quantize=q8_0")
    seal_texts(ANSWERS, "m.sealed", "--length=48")
    flags = "--steps=36", "--batch=2", "--lora=8", "--lr=0.001", "--clip=1"
    unbroken = train(*flags, "--memory=1GiB", model="m.sealed", state="unbroken")[-1]
    chance, peaks = random.Random(0), []
    for _ in range(20):
        with training.start(*command(*flags, "--memory=128MiB", model="m.sealed")) as run:
            assert "step" in json.loads(run.stdout.readline())
            time.sleep(chance.random() * unbroken["seconds"]["steps"] / 36 * 0.7)
            status = Path(f"/proc/{run.pid}/status").read_text()
            peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) >> 10)
            run.kill()
    result = train(*flags, "--memory=128MiB", model="m.sealed")[-1]
    assert result["weights_sha256"] == unbroken["weights_sha256"] and result["resumed_at"] > 0
    # The unoptimised program's own code is larger.
    assert max(peaks) <= 128 + 16 + 12 * (Path(BINARY).parent.name == "debug")
    with running("dev", "out.sealed", "--memory=128MiB") as started:
        for example in ANSWERS:
            question, answer = example["messages"]
            reply = connect(started).chat.completions.create(model="out", messages=[question])
            assert reply.choices[0].message.content == answer["content"]
