"""CNNs as PyTorch's two exporters write them, against PyTorch itself."""

import numpy as np
import pytest
from models import assert_close, judge, noise
from product import cli

import cloister

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NETWORKS = [
    "alexnet",
    "convnext_tiny",
    "densenet121",
    "efficientnet_b0",
    "googlenet",
    "inception_v3",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "regnet_y_400mf",
    "resnet18",
    "resnext50_32x4d",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
]


def randomised(name):
    """Default weights make some networks' outputs vanish, which would compare as equal."""
    import torch
    import torchvision

    torch.manual_seed(0)
    network = torchvision.models.get_model(name, weights=None)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.5, 1.0)
            torch.nn.init.normal_(module.bias, std=0.2)
    with torch.no_grad():
        network(torch.randn(4, 3, 299, 299))
    return network.eval()


def check(network, side, batches=(1,), **export):
    import torch

    example = torch.zeros(batches[0], 3, side, side)
    torch.onnx.export(
        network, (example,), "m.onnx", input_names=["x"], output_names=["y"], **export
    )
    sealed = cloister.seal("m.onnx", dims={"n": max(batches)} if len(batches) > 1 else None)
    model = cloister.Model(sealed, memory=cli("plan", sealed)["minimum_bytes"])
    for batch in batches:
        x = noise(batch, 3, side, side)
        with torch.no_grad():
            expected = network(torch.from_numpy(x)).numpy()
        found = model.run({"x": x})
        assert_close(found, {"y": expected})
        assert (np.argsort(-found["y"])[:, :5] == np.argsort(-expected)[:, :5]).all()


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", NETWORKS)
def test_torchvision(name, dynamo):
    check(randomised(name), 299 if name == "inception_v3" else 224, dynamo=dynamo)


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("name", ["mobilenet_v2", "shufflenet_v2_x0_5"])
def test_old_opsets_with_a_dynamic_batch_and_unfolded_batch_norm(name, opset):
    options = {"do_constant_folding": False, "dynamic_axes": {"x": {0: "n"}, "y": {0: "n"}}}
    check(randomised(name), 96, (2, 3, 1), dynamo=False, opset_version=opset, **options)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_trained_timm(name, dynamo):
    import timm

    check(timm.create_model(name, pretrained=True).eval(), 224, dynamo=dynamo)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(
    "name", ["deeplabv3", "lraspp", "unet", "ssdlite", "retinanet", "vit", "swin", "audio"]
)
def test_other_tasks_at_changing_sizes(name, dynamo):
    from makers import torch_models

    shapes = torch_models.export(name, "m.onnx", dynamo)
    model = cloister.Model(cloister.seal("m.onnx"), memory="32MiB")
    for shape in shapes:
        inputs = {"x": noise(*shape)}
        assert_close(model.run(inputs), judge("m.onnx", inputs))
