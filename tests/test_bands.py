"""Bands through resizing, padding, concatenation and upsampling layers, against ONNX Runtime."""

import numpy as np
import pytest
from models import assert_close, judge, node, noise, save
from product import cli

import cloister

CHANNELS = 32
IMAGE, VOLUME = (400, 12), (200, 4, 5)


def resize(mode, scales, coordinates="half_pixel", **options):
    options |= {"mode": mode, "coordinate_transformation_mode": coordinates}
    nodes = [node("Resize", ["a", "", "scales"], ["b"], **options)]
    return nodes, {"scales": np.float32([1, 1, *scales])}, CHANNELS


def pad(mode, before, after):
    nodes = [node("Pad", ["a", "pads", "value"], ["b"], mode=mode)]
    weights = {"pads": np.int64([0, 0, *before, 0, 0, *after]), "value": np.float32(-1.5)}
    return nodes, weights, CHANNELS


def concat(*widths):
    names = [f"part{at}" for at in range(len(widths))]
    weights = {
        f"w{name}": noise(width, CHANNELS, 3, 1, seed=at) / 8
        for at, (name, width) in enumerate(zip(names, widths, strict=True))
    }
    nodes = [node("Conv", ["a", f"w{name}"], [name], pads=[1, 0, 1, 0]) for name in names]
    return [*nodes, node("Concat", names, ["b"], axis=1)], weights, sum(widths)


def transposed(size, channels=24, group=1, **options):
    nodes = [node("ConvTranspose", ["a", "w", "bias"], ["b"], group=group, **options)]
    weights = {"w": noise(CHANNELS, channels // group, *size) / 8, "bias": noise(channels)}
    return nodes, weights, channels


def shuffle(mode):
    return [node("DepthToSpace", ["a"], ["b"], blocksize=2, mode=mode)], {}, CHANNELS // 4


CASES = {
    "linear": (IMAGE, resize("linear", [2, 2])),
    "linear with aligned corners": (IMAGE, resize("linear", [2.5, 1.5], "align_corners")),
    "linear, asymmetric": (IMAGE, resize("linear", [2, 3], "asymmetric")),
    "cubic": (IMAGE, resize("cubic", [1.5, 2])),
    "antialiased": (IMAGE, resize("linear", [0.25, 0.5], antialias=1)),
    "nearest": (IMAGE, resize("nearest", [1.5, 2.5])),
    "trilinear": (VOLUME, resize("linear", [2, 2, 2])),
    "nearest in a volume": (VOLUME, resize("nearest", [2, 2, 2])),
    "reflection": (IMAGE, pad("reflect", [3, 2], [4, 1])),
    "edge": (IMAGE, pad("edge", [0, 2], [5, 1])),
    "constant": (IMAGE, pad("constant", [9, 0], [9, 1])),
    "reflection in a volume": (VOLUME, pad("reflect", [1, 2, 1], [1, 1, 3])),
    "three whole blocks": (IMAGE, concat(16, 32, 16)),
    "eight uneven parts": (IMAGE, concat(5, 16, 9, 20, 1, 16, 7, 3)),
    "transposed": (IMAGE, transposed([4, 4], strides=[2, 2], pads=[1] * 4)),
    "transposed in groups": (IMAGE, transposed([3, 3], group=2, strides=[2, 1])),
    "transposed in a volume": (VOLUME, transposed([2, 2, 2], strides=[2, 2, 2])),
    "pixel shuffle": (IMAGE, shuffle("CRD")),
    "depth to space": (IMAGE, shuffle("DCR")),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_between_two_convolutions_runs_in_bands(name):
    extents, (nodes, weights, channels) = CASES[name]
    window, pads = [3] * len(extents), [1] * 2 * len(extents)
    first = node("Conv", ["x", "first"], ["a"], pads=pads)
    last = node("Conv", ["b", "last"], ["y"], pads=pads)
    ends = {"first": noise(CHANNELS, 1, *window), "last": noise(1, channels, *window) / 8}
    inputs = {"x": noise(2, 1, *extents)}
    save("m.onnx", [first, *nodes, last], {"x": [2, 1, *extents]}, weights | ends, opset=19)
    cli("seal", "m.onnx")
    ample, expected = cli("plan", "m.sealed", "--memory", "1GiB"), judge("m.onnx", inputs)
    least = ample["minimum_bytes"]
    assert least < ample["working_bytes"] / 2
    assert all(layer["bands"] > 2 for layer in cli("plan", "m.sealed", "--memory", least)["layers"])
    for budget in least, 2 * least, "1GiB":
        found = cloister.Model("m.sealed", budget).run(inputs)
        assert_close(found, expected)
        assert_close(cloister.Model("m.sealed", budget, threads=2).run(inputs), found, tolerance=0)
