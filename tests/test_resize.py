"""Nearest resizing takes the pixel that each format's own engine takes, at every size up to 64."""

import models
import numpy as np
import onnxruntime
import pytest
from models import assert_close, judge, node
from product import cli
from tflite_files import Graph, litert

import cloister

SIZES = range(1, 65)
COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
]


def assert_same_pixels(path, expected):
    """`expected` gives the inputs and the right outputs for a length."""
    model, wrong = cloister.Model(cloister.seal(path)), []
    for size in SIZES:
        inputs, outputs = expected(size)
        found = model.run(inputs)
        wrong += [
            (size, name) for name in outputs if not np.array_equal(found[name], outputs[name])
        ]
    assert wrong == []


def assert_same_as_onnx_runtime(nodes, weights, opset):
    outputs = [each.output[0] for each in nodes]
    path = models.save("m.onnx", nodes, {"x": ["n"]}, weights, outputs, opset)
    session = onnxruntime.InferenceSession(path)

    def expected(size):
        inputs = {"x": np.arange(size, dtype=np.float32)}
        return inputs, dict(zip(outputs, session.run(None, inputs), strict=True))

    assert_same_pixels("m.onnx", expected)


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", COORDINATES)
def test_onnx_by_sizes_and_by_scales(coordinates, rounding):
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    sizes = {f"size {size}": np.int64([size]) for size in SIZES}
    scales = {f"scale {n}": np.float32([n / 20]) for n in range(1, 65)}
    nodes = [node("Resize", ["x", "", "", name], [f"to {name}"], **options) for name in sizes]
    nodes += [node("Resize", ["x", "", name], [f"by {name}"], **options) for name in scales]
    assert_same_as_onnx_runtime(nodes, sizes | scales, 19)


@pytest.mark.parametrize(("operator", "opset", "least"), [("Upsample", 9, 20), ("Resize", 10, 1)])
def test_onnx_before_it_had_modes(operator, opset, least):
    scales = {f"scale {n}": np.float32([n / 20]) for n in range(least, 65)}
    nodes = [node(operator, ["x", name], [f"by {name}"]) for name in scales]
    assert_same_as_onnx_runtime(nodes, scales, opset)


def resizing(shape, sizes, dtype=np.float32, scale=None, **options):
    """Its height and width may vary."""
    graph = Graph(shape, dtype, scale)
    graph.graph.tensors[graph.x].shapeSignature = [shape[0], -1, -1, shape[3]]
    for size in sizes:
        inputs = [graph.x, graph.constant(np.int32(size))]
        y = graph.tensor([shape[0], *size, shape[3]], dtype, scale)
        graph.operator("RESIZE_NEAREST_NEIGHBOR", inputs, y, "ResizeNearestNeighbor", **options)
    return graph.save()


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("halves", [False, True])
def test_tflite(corners, halves):
    sizes = [(size, 65 - size) for size in SIZES]
    path = resizing([1, 1, 1, 1], sizes, alignCorners=corners, halfPixelCenters=halves)
    numbers = np.arange(64 * 64, dtype=np.float32).reshape(1, 64, 64, 1)
    assert_same_pixels(path, lambda size: litert(path, numbers[:, :size, :size]))


def test_tflite_in_8_bits_at_large_sizes_and_unsealed():
    sizes = [(4, 94), (41, 1100), (2, 47)]
    path = resizing([2, 2, 47, 3], sizes, np.int8, 0.1, halfPixelCenters=True)
    x = np.random.default_rng(0).integers(-128, 128, (2, 2, 47, 3), np.int8)
    inputs, expected = litert(path, x)
    assert_close(cloister.Model(cloister.seal(path)).run(inputs), expected, tolerance=0)
    cli("unseal", "m.sealed", "-o", "m.onnx")
    assert_close(judge("m.onnx", inputs), expected, tolerance=0)
