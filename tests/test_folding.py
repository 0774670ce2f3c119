"""Weights that a graph computes from other weights, and that sealing computes once."""

import numpy as np
import onnx
from models import assert_close, judge, node, noise, save
from product import cli

import cloister


def operators_after_sealing(inputs):
    """Checks m.onnx, sealed and unsealed again, against ONNX Runtime. Gives what is left of it."""
    expected = judge("m.onnx", inputs)
    cli("seal", "m.onnx")
    assert_close(cloister.Model("m.sealed").run(inputs), expected)
    cli("unseal", "m.sealed", "-o", "back.onnx")
    assert_close(judge("back.onnx", inputs), expected)
    return [it.op_type for it in onnx.load("back.onnx").graph.node]


def test_a_normalised_weight_is_streamed_like_any_other():
    nodes = [
        node("ReduceL2", ["direction"], ["norm"], axes=[0, 1]),
        node("Div", ["direction", "norm"], ["unit"]),
        node("Mul", ["unit", "gain"], ["w"]),
        node("Conv", ["x", "w"], ["y"], group=4, pads=[16, 16]),
    ]
    weights = {"direction": noise(512, 32, 32), "gain": noise(1, 1, 32, seed=1)}
    save("m.onnx", nodes, {"x": [1, 128, 10]}, weights)
    assert operators_after_sealing({"x": noise(1, 128, 10)}) == ["Conv"]
    assert cli("plan", "m.sealed")["minimum_bytes"] < weights["direction"].nbytes / 4


def test_a_folded_weight_may_have_other_readers():
    nodes = [
        node("Mul", ["v", "gain"], ["w"]),
        node("MatMul", ["x", "w"], ["y"]),
        node("Add", ["w", "v"], ["sum"]),
    ]
    weights = {"v": noise(40, 24), "gain": noise(24, seed=1)}
    save("m.onnx", nodes, {"x": [3, 40]}, weights, outputs=["y", "sum"])
    assert sorted(operators_after_sealing({"x": noise(3, 40)})) == ["Add", "MatMul"]


def test_a_weight_that_depends_on_an_input_is_computed_in_each_run():
    nodes = [node("Mul", ["v", "gain"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    save("m.onnx", nodes, {"x": [3, 40], "gain": [24]}, {"v": noise(40, 24)})
    inputs = {"x": noise(3, 40), "gain": noise(24, seed=1)}
    assert operators_after_sealing(inputs) == ["Mul", "MatMul"]


def test_folding_never_enlarges_a_weight():
    nodes = [node("Mul", ["column", "row"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    weights = {"column": noise(300, 1), "row": noise(1, 200, seed=1)}
    save("m.onnx", nodes, {"x": [3, 300]}, weights)
    assert operators_after_sealing({"x": np.abs(noise(3, 300))}) == ["Mul", "MatMul"]
