"""The ways in which ONNX files are laid out."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import assert_close, judge, node, noise, save
from onnx import helper
from product import cli, refused

import cloister


def with_external_data(location):
    """model/m.onnx, whose weights are said to be at `location`."""
    path = save(
        "model/m.onnx", [node("MatMul", ["x", "w"], ["y"])], {"x": [1, 40]}, {"w": noise(40, 9)}
    )
    model = onnx.load(path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    Path(path).write_bytes(model.SerializeToString())
    return path


@pytest.fixture
def weights():
    Path("model/data").mkdir(parents=True)
    for place in "model/data/w.bin", "w.bin":
        noise(40, 9).tofile(place)


def test_external_data_in_the_models_folder(weights):
    found = cloister.Model(cloister.seal(with_external_data("data/w.bin"))).run({"x": noise(1, 40)})
    assert_close(found, {"y": noise(1, 40) @ noise(40, 9)})
    refused(2, "overwritten", "seal", "model/m.onnx", "-o", "model/data/w.bin")


@pytest.mark.parametrize("way", ["up", "absolute", "link"])
def test_external_data_outside_it(weights, way):
    os.symlink("../w.bin", "model/link.bin")
    location = {
        "up": "data/../../w.bin",
        "absolute": str(Path("w.bin").absolute()),
        "link": "link.bin",
    }
    refused(2, "outside the model's folder", "seal", with_external_data(location[way]))


def test_a_local_function_and_several_inputs_and_outputs_of_other_types():
    body = [node("Mul", ["a", "a"], ["square"]), node("LeakyRelu", ["a"], ["leaky"])]
    body[1].attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    function = helper.make_function(
        "own", "Both", ["a"], ["square", "leaky"], body, opsets[:1], ["alpha"]
    )
    nodes = [
        node("Conv", ["x", "filters"], ["c"]),
        node("Both", ["c"], ["square", "leaky"], domain="own", alpha=0.25),
        node("Where", ["flags", "wide", "wide"], ["chosen"]),
        node("Mod", ["whole", "seven"], ["rest"]),
        node("Not", ["flags"], ["others"]),
    ]
    inputs = {
        "x": np.float16(noise(1, 2, 9)),
        "filters": np.float16(noise(3, 2, 4)),
        "flags": np.array([True, False]),
        "wide": np.array([1 + 2**-40, -1e300]),
        "whole": np.array([2**62 + 1, -9]),
    }
    ports = {name: (value.dtype, value.shape) for name, value in inputs.items()}
    outputs = ["rest", "square", "others", "leaky", "chosen"]
    save("m.onnx", nodes, ports, {"seven": 7}, outputs, functions=[function], opset_imports=opsets)
    found, expected = cloister.Model(cloister.seal("m.onnx")).run(inputs), judge("m.onnx", inputs)
    assert_close(found, expected, tolerance=2e-3)
    assert all(np.array_equal(found[name], expected[name]) for name in ("rest", "chosen"))


def test_a_shape_that_depends_on_values_is_refused():
    save(
        "m.onnx",
        [node("Reshape", ["x", "shape"], ["y"], "flat")],
        {"x": [4], "shape": (np.int64, [2])},
    )
    refused(2, ['"flat"', "depend on the values"], "seal", "m.onnx")


def test_float16_weights_stay_that_small():
    weights, x = np.float16(noise(512, 1024) / 20), np.float16(noise(3, 512))
    save(
        "m.onnx", [node("MatMul", ["x", "w"], ["y"])], {"x": (np.float16, x.shape)}, {"w": weights}
    )
    assert cli("seal", "m.onnx")["weight_bytes"] == weights.nbytes
    found = cloister.Model("m.sealed", memory="256KiB").run({"x": x})
    assert_close(found, {"y": np.float16(np.float32(x) @ np.float32(weights))}, tolerance=1e-3)


def choice(condition, output, first, second):
    graphs = [
        helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name=nodes[-1].output[0])])
        for nodes in (first, second)
    ]
    return node("If", [condition], [output], then_branch=graphs[0], else_branch=graphs[1])


def test_branches_on_a_shape_and_on_a_value():
    """PyTorch writes the first kind for a squeeze of a dynamic axis."""
    squeeze = [node("Constant", [], ["c"], value_ints=[1]), node("Squeeze", ["x", "c"], ["thin"])]
    scale = [node("Constant", [], ["c"], value_float=3.0), node("Mul", ["x", "c"], ["large"])]
    nested = choice("flag", "either", scale, [node("Neg", ["x"], ["negative"])])
    nodes = [
        node("Shape", ["x"], ["n"], start=1),
        node("Equal", ["n", "one"], ["single"]),
        choice("single", "y", squeeze, [nested]),
    ]
    save("m.onnx", nodes, {"x": [2, "n"], "flag": (np.bool_, [])}, {"one": [1]})
    model = cloister.Model(cloister.seal("m.onnx"))
    cli("unseal", "m.sealed", "-o", "again.onnx")
    for width, flag in (1, True), (3, True), (3, False):
        inputs = {"x": noise(2, width), "flag": np.array(flag)}
        assert_close(model.run(inputs), judge("m.onnx", inputs))
        assert_close(model.run(inputs), judge("again.onnx", inputs))
