"""TFLite files against LiteRT, and tf2onnx's files against ONNX Runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import assert_close, judge, photo
from PIL import Image
from product import ROOT, cli, refused, shared
from tflite_files import Graph, litert

import cloister

FLOAT = "tflite/mobilenet_v1_0.25_224_1_default_1.tflite"
QUANTIZED = "tflite/mobilenet_v1_0.25_128_quant.tflite"


def run(path, inputs):
    """In the least budget and in an ample one, which must agree."""
    batch = len(next(iter(inputs.values())))
    sealed = cloister.seal(path, "m.sealed", dims={"batch": batch} if batch > 1 else None)
    least = cloister.Model(sealed, memory=cli("plan", sealed)["minimum_bytes"]).run(inputs)
    # Integers must be equal: even one step is over this.
    assert_close(least, cloister.Model(sealed, threads=2).run(inputs), tolerance=2e-5)
    return least


def pixels(name, side):
    return np.asarray(Image.open(photo(name)).convert("RGB").resize((side, side)))[None]


@pytest.mark.parametrize("name", ["chelsea", "astronaut", "coffee"])
def test_the_float_mobilenet(name):
    inputs, expected = litert(shared(FLOAT), np.float32(pixels(name, 224) / 127.5 - 1))
    assert_close(run(shared(FLOAT), inputs), expected)


@pytest.mark.parametrize("name", ["chelsea", "astronaut", "coffee"])
def test_the_quantized_mobilenet_is_within_one_step(name):
    inputs, expected = litert(shared(QUANTIZED), pixels(name, 128))
    [(output, found)] = run(shared(QUANTIZED), inputs).items()
    assert found.dtype == np.uint8
    assert np.abs(found.astype(int) - expected[output]).max() <= 1


@pytest.mark.parametrize("model", [FLOAT, QUANTIZED])
def test_a_photo_gets_its_label(model):
    labels = shared("tflite/imagenet_labels.txt")
    best = cli(
        "dev",
        shared(model),
        "--labels",
        labels,
        "--preprocess=inception",
        "--input",
        photo("coffee"),
    )["top"][0][0]
    assert best["label"] in ("espresso", "cup") and 0.2 < best["probability"] <= 1


def test_unsealed_it_is_the_same_in_onnx_runtime_and_when_sealed_again():
    inputs, _ = litert(shared(QUANTIZED), pixels("chelsea", 128))
    found = run(shared(QUANTIZED), inputs)
    cli("unseal", "m.sealed", "-o", "m.onnx")
    assert_close(judge("m.onnx", inputs), found, tolerance=0)
    assert_close(run("m.onnx", inputs), found, tolerance=0)
    [output] = cloister.Model("m.sealed").metadata.outputs
    assert (output.scale, output.zero_point) == (1 / 256, 0)


def test_the_quantized_autoencoder_is_exact():
    path = shared("tflite/ad01_int8.tflite")
    for seed in range(4):
        x = np.random.default_rng(seed).integers(-128, 128, (1, 640), np.int8)
        inputs, expected = litert(path, x)
        assert_close(run(path, inputs), expected, tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.int8, 1), (np.int8, 700), (np.uint8, 1)], ids=str
)
def test_a_quantized_dense_layer_rounds_once(dtype, channels):
    random, middle = np.random.default_rng(0), 128 if dtype == np.uint8 else 0
    graph = Graph([9, 5], dtype, 0.5, middle + 3)
    # The first two put many sums on a tie, exactly or but for the last bit of a double.
    for activation, to, scales in (
        (0, 2, np.full(channels, 1.0)),
        (0, 3, np.full(channels, 1.0)),
        (1, 0.37, random.uniform(0.01, 0.3, channels)),
        (3, 0.05, random.uniform(0.001, 0.02, channels)),
    ):
        weights = graph.constant(dtype(random.integers(-9, 9, (700, 5)) + middle), scales, middle)
        bias = graph.constant(random.integers(-99, 99, 700, np.int32), scales * 0.5)
        inputs, y = [graph.x, weights, bias], graph.tensor([9, 700], dtype, to, middle - 7)
        graph.operator(
            "FULLY_CONNECTED", inputs, y, "FullyConnected", fusedActivationFunction=activation
        )
    inputs, expected = litert(graph.save(), dtype(random.integers(-20, 20, (9, 5)) + middle))
    assert_close(cloister.Model(cloister.seal("m.tflite")).run(inputs), expected, tolerance=0)
    cli("unseal", "m.sealed", "-o", "m.onnx")
    assert_close(judge("m.onnx", inputs), expected, tolerance=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantized_rectifiers_with_a_slope_are_exact(dtype):
    random, least, shape = np.random.default_rng(0), np.iinfo(dtype).min, [1, 16, 16, 4]
    graph = Graph(shape, dtype, 0.07, least + 140)
    slopes = graph.constant(dtype(np.array([0, 90, 150, 255]) + least), 1 / 256, least + 100)
    for scale, alpha in zip(random.uniform(0.02, 0.2, 4), (0.1, 0.2, 0.01, -0.3), strict=True):
        leaky, parametric = (graph.tensor(shape, dtype, scale, least + 99) for _ in range(2))
        graph.operator("LEAKY_RELU", [graph.x], leaky, "LeakyRelu", alpha=alpha)
        graph.operator("PRELU", [graph.x, slopes], parametric)
    inputs, expected = litert(graph.save(), dtype(np.arange(1024).reshape(shape) // 4 + least))
    assert_close(cloister.Model(cloister.seal("m.tflite")).run(inputs), expected, tolerance=0)


def test_a_file_that_is_cut_short():
    Path("m.tflite").write_bytes(shared(FLOAT).read_bytes()[:900_000])
    refused(2, "m.tflite", "seal", "m.tflite")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mobilenet_v1", "mobilenet_v2", "mobilenet_v3", "efficientnet_lite0", "segmenter"]
)
def test_keras_networks(name):
    maker = [sys.executable, ROOT / "tests" / "makers" / "keras_models.py", name, "."]
    subprocess.run(maker, check=True)
    levels = np.concatenate([pixels("chelsea", 96), pixels("coffee", 96)])
    x = np.float32(levels / 127.5 - 1)
    assert_close(
        cloister.Model(cloister.seal("model.onnx")).run({"x": x}), judge("model.onnx", {"x": x})
    )
    for kind in ("float32", "float16"):
        inputs, expected = litert(f"{kind}.tflite", x)
        assert_close(run(f"{kind}.tflite", inputs), expected)
    # LiteRT also rounds this one's activations, which Cloister leaves as they are.
    inputs, expected = litert("weights.tflite", x)
    assert_close(run("weights.tflite", inputs), expected, tolerance=0.1)
    # Only these two have an operator that is rounded otherwise than in the reference kernels.
    inputs, expected = litert("int8.tflite", levels)
    tolerance = 0.1 if name in ("mobilenet_v3", "segmenter") else 0
    assert_close(run("int8.tflite", inputs), expected, tolerance)
