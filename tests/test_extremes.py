"""Norms of very small and very large values, against exact arithmetic."""

from decimal import Decimal

import models
import numpy as np
import pytest
from models import node

import cloister

MAGNITUDES = {
    np.float16: [0, 1e-7, 1e-4, 1, 300, 1e4],
    np.float32: [0, 1e-44, 1e-38, 1e-25, 1e-19, 1e-12, 1, 1e12, 1e20, 1e30, 5e37],
    np.float64: [0, 1e-320, 1e-200, 1e-50, 1, 1e50, 1e200, 3e307],
}


def run(operator, x, weights=None, **attributes):
    nodes = [node(operator, ["x", *(weights or ())], ["y"], **attributes)]
    path = models.save("m.onnx", nodes, {"x": (x.dtype, x.shape)}, weights)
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
