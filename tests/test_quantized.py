"""ONNX's quantized forms as ONNX Runtime's quantizer writes them, and other narrow weights."""

import numpy as np
import onnx
import pytest
from models import assert_close, cosine, judge, node, noise, save
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from product import cli

import cloister

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE = (2, 3, 12, 12)


def network():
    shapes = {
        "w1": (33, 3, 3, 3),
        "b1": (33,),
        "w2": (33, 1, 5, 5),
        "w3": (33, 11, 1, 1),
        "w4": (2376, 400),
        "w5": (10, 400),
        "b5": (10,),
    }
    weights = {name: noise(*shape, seed=len(shape)) / 5 for name, shape in shapes.items()}
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["a"], pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["c", "w2"], ["d"], pads=[2] * 4, group=33),
        node("Conv", ["d", "w3"], ["e"], group=3),
        node("Add", ["e", "c"], ["f"]),
        node("Sigmoid", ["f"], ["g"]),
        node("Mul", ["f", "g"], ["h"]),
        node("Concat", ["h", "d"], ["i"], axis=1),
        node("Flatten", ["i"], ["j"]),
        node("MatMul", ["j", "w4"], ["k"]),
        node("Gemm", ["k", "w5", "b5"], ["y"], transB=1),
    ]
    return typed(save("float.onnx", nodes, {"x": list(SHAPE)}, weights))


def typed(path):
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    return path


class Samples(quantization.CalibrationDataReader):
    def __init__(self, name, arrays):
        self.samples = iter([{name: array} for array in arrays])

    def get_next(self):
        return next(self.samples, None)


def streamed(path, inputs, most):
    """The answer in the least budget, which is at most `most`."""
    sealed = cloister.seal(path)
    least = cli("plan", sealed)["minimum_bytes"]
    assert least <= most
    found = cloister.Model(sealed, memory=least).run(inputs)
    assert_close(found, cloister.Model(sealed).run(inputs), tolerance=0)
    return found


@pytest.mark.parametrize("per_channel", [False, True], ids=["per-tensor", "per-channel"])
@pytest.mark.parametrize("types", ["QUInt8 QUInt8", "QUInt8 QInt8", "QInt8 QInt8"])
@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
def test_static_forms(form, types, per_channel):
    activations, weights = (QuantType[name] for name in types.split())
    # Seven-bit weights keep ONNX Runtime's own AVX2 kernels from saturating.
    options = {"per_channel": per_channel, "reduce_range": True, "quant_format": form}
    samples = Samples("x", [noise(*SHAPE, seed=seed) for seed in range(4)])
    quantization.quantize_static(
        network(), "m.onnx", samples, activation_type=activations, weight_type=weights, **options
    )
    inputs = {"x": noise(*SHAPE)}
    found = streamed("m.onnx", inputs, 400_000)
    assert_close(found, judge("m.onnx", inputs), tolerance=1.5 / 127)
    cli("unseal", "m.sealed", "-o", "again.onnx")
    assert_close(judge("again.onnx", inputs), found, tolerance=1.5 / 127)


@pytest.mark.parametrize("per_channel", [False, True], ids=["per-tensor", "per-channel"])
def test_the_dynamic_form(per_channel):
    quantization.quantize_dynamic(
        network(), "m.onnx", per_channel=per_channel, weight_type=QuantType.QUInt8
    )
    inputs = {"x": noise(*SHAPE)}
    assert_close(streamed("m.onnx", inputs, 400_000), judge("m.onnx", inputs), tolerance=1e-3)


def test_trained_resnet_18(trained):
    x = noise(1, 3, 224, 224)
    quantization.quantize_static(
        trained("resnet18"),
        "m.onnx",
        Samples("input", [x]),
        quant_format=QuantFormat.QOperator,
        activation_type=QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,
    )
    found = streamed("m.onnx", {"input": x}, 8 << 20)
    assert cosine(found["logits"], judge("m.onnx", {"input": x})["logits"]) > 0.999


@pytest.mark.parametrize("stack", [(), (3,)], ids=["matrix", "stack"])
def test_integer_products_are_exact_at_their_extremes(stack):
    a = np.random.default_rng(0).choice(np.uint8([0, 255, 255, 254]), (*stack, 5, 3001))
    b = np.random.default_rng(1).choice(np.int8([-128, -128, -127, 127]), (*stack, 3001, 20))
    weights = {"b": b, "az": np.uint8(1), "bz": np.int8(127)}
    save(
        "m.onnx",
        [node("MatMulInteger", ["a", "b", "az", "bz"], ["y"])],
        {"a": (np.uint8, a.shape)},
        weights,
    )
    expected = (a.astype(np.int32) - 1) @ (b.astype(np.int32) - 127)
    assert_close(streamed("m.onnx", {"a": a}, 2 << 20), {"y": expected}, tolerance=0)


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "int8"])
def test_narrow_weights_stay_narrow_in_a_table_and_in_a_tied_product(kind):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    table = np.clip(noise(5000, 200) * 30, -127, 127).astype(dtype)

    def widen(name):
        if kind == "int8":
            return node("DequantizeLinear", ["table", "scale"], [name])
        return node("Cast", ["table"], [name], to=onnx.TensorProto.FLOAT)

    nodes = [
        widen("wide"),
        node("Gather", ["wide", "x"], ["rows"]),
        node("Transpose", ["wide"], ["turned"]),
        node("MatMul", ["rows", "turned"], ["y"]),
    ]
    save("m.onnx", nodes, {"x": (np.int64, [3])}, {"table": table, "scale": np.float32(1)})
    assert cli("seal", "m.onnx")["weight_bytes"] < 2.01 * table.nbytes
    x, wide = np.array([4999, 0, -7]), table.astype(np.float32)
    assert_close(streamed("m.onnx", {"x": x}, 400_000), {"y": wide[x] @ wide.T})
