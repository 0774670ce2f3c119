"""Very small, very large and undefined values, against exact arithmetic."""

from decimal import Decimal

import models
import numpy as np
import pytest
from models import node
from onnx import ValueInfoProto, helper

import cloister

MAGNITUDES = {
    np.float16: [0, 1e-7, 1e-4, 1, 300, 1e4],
    np.float32: [0, 1e-44, 1e-38, 1e-25, 1e-19, 1e-12, 1, 1e12, 1e20, 1e30, 5e37],
    np.float64: [0, 1e-320, 1e-200, 1e-50, 1, 1e50, 1e200, 3e307],
}


def run(operator, x, weights=None, opset=17, **attributes):
    nodes = [node(operator, ["x", *(weights or ())], ["y"], **attributes)]
    path = models.save("m.onnx", nodes, {"x": (x.dtype, x.shape)}, weights, opset=opset)
    return cloister.Model(cloister.seal(path)).run({"x": x})["y"]


def lines(dtype):
    """One for each magnitude, and the same as exact numbers."""
    x = np.outer(MAGNITUDES[dtype], [3, -4, 0, 1, 2]).astype(dtype)
    return x, [[Decimal(float(value)) for value in line] for line in x]


def assert_right(found, expected):
    kind = np.finfo(found.dtype)
    expected = np.array(expected, float).reshape(found.shape)
    np.testing.assert_allclose(found, expected, 4 * kind.eps, float(kind.smallest_subnormal))


@pytest.mark.parametrize("dtype", MAGNITUDES)
@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization(dtype, p):
    x, exact = lines(dtype)
    norms = [sum(abs(value) ** p for value in line) ** (1 / Decimal(p)) for line in exact]
    expected = [[v / (norm or 1) for v in line] for line, norm in zip(exact, norms, strict=True)]
    assert_right(run("LpNormalization", x, p=p), expected)
    assert_right(run("LpNormalization", x.T.copy(), p=p, axis=0).T, expected)


@pytest.mark.parametrize("dtype", MAGNITUDES)
def test_the_euclidean_norm(dtype):
    x, exact = lines(dtype)
    expected = [sum(value * value for value in line).sqrt() for line in exact]
    assert_right(run("ReduceL2", x, axes=[1]), expected)


def test_the_euclidean_norm_of_ordinary_values_is_exact():
    assert run("ReduceL2", np.float32([[5, 12], [20, 21]]), axes=[1]).tolist() == [[13], [29]]
    assert run("ReduceL2", np.int32([[50_000, 120_000]]), axes=[1]).tolist() == [[130_000]]


@pytest.mark.parametrize(
    ("operator", "epsilon"),
    [
        ("LayerNormalization", 1e-5),
        ("LayerNormalization", 0.0),
        ("RMSNormalization", 1e-5),
        ("InstanceNormalization", 1e-5),
        ("GroupNormalization", 1e-5),
        ("MeanVarianceNormalization", None),
    ],
)
def test_standardizing(operator, epsilon):
    x, one = lines(np.float32)[0][2:, None], np.ones(1, np.float32)
    weights, options = {
        "InstanceNormalization": ({"scale": one, "shift": 0 * one}, {}),
        "GroupNormalization": ({"scale": one, "shift": 0 * one}, {"num_groups": 1}),
        "MeanVarianceNormalization": ({}, {"axes": [2]}),
    }.get(operator, ({"scale": one.repeat(5)}, {}))
    wide = np.float64(x)
    centred = wide - (operator != "RMSNormalization") * wide.mean(2, keepdims=True)
    variance = (centred**2).mean(2, keepdims=True)
    expected = centred / (variance**0.5 + 1e-9 if epsilon is None else (variance + epsilon) ** 0.5)
    found = run(operator, x, weights, opset=23, epsilon=epsilon, **options)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-44)


@pytest.mark.parametrize(
    ("operator", "options"), [("Swish", {}), ("Gelu", {"approximate": "tanh"})]
)
def test_a_gate_is_shut_for_a_huge_negative_value(operator, options):
    x = np.float32([-3e38, -1e35, 3e38])
    assert run(operator, x, opset=24, **options).tolist() == [0, 0, x[2]]


@pytest.mark.parametrize("operator", ["Div", "Mod", "Gather", "GatherElements"])
def test_only_the_branch_that_is_taken_can_be_refused(operator):
    def branch(name, operator, *inputs):
        outputs = [ValueInfoProto(name=name)]
        return helper.make_graph([node(operator, inputs, [name])], name, [], outputs)

    branches = {
        "then_branch": branch("risky", operator, "table", "x"),
        "else_branch": branch("safe", "Identity", "x"),
    }
    inputs = {"x": (np.int64, [2]), "is_good": (np.bool_, [])}
    nodes = [node("If", ["is_good"], ["y"], **branches)]
    path = models.save("m.onnx", nodes, inputs, {"table": np.int64([7, 9])})
    model, bad = cloister.Model(cloister.seal(path)), np.int64([0, 5])
    for x, is_good in (np.int64([1, -1]), True), (bad, False):
        given = {"x": x, "is_good": np.array(is_good)}
        models.assert_close(model.run(given), models.judge(path, given), tolerance=0)
    with pytest.raises(cloister.InputError, match=r"by zero|out of range"):
        model.run({"x": bad, "is_good": np.array(True)})
