"""MobileNetV1 with seeded random weights, which cost what trained ones do."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The channels and the stride of each separable convolution.
BLOCKS = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5]
BLOCKS += [(1024, 2), (1024, 1)]


def write(path: Path, width: float = 1.0, size: int = 224) -> Path:
    chance = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights = [numpy_helper.from_array(np.array(n, np.float32), f"limit{n}") for n in (0, 6)]

    def convolve(x: str, shape: tuple[int, int, int], stride: int = 1, group: int = 1) -> str:
        y, (outputs, inputs, side) = f"c{len(nodes)}", shape
        values = chance.normal(0, (2 / inputs) ** 0.5 / side, (outputs, inputs, side, side))
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"{y}w"))
        steps, pads = [stride] * 2, [side // 2] * 4
        nodes.append(
            helper.make_node("Conv", [x, f"{y}w"], [y], strides=steps, pads=pads, group=group)
        )
        return y

    def clip(x: str) -> str:
        nodes.append(helper.make_node("Clip", [x, "limit0", "limit6"], [f"{x}r"]))
        return f"{x}r"

    x = clip(convolve("image", (channels := int(32 * width), 3, 3), 2))
    for outputs, stride in BLOCKS:
        x = clip(convolve(x, (channels, 1, 3), stride, channels))
        x, channels = clip(convolve(x, (int(outputs * width), channels, 1))), int(outputs * width)
    nodes.append(helper.make_node("GlobalAveragePool", [x], ["pooled"]))
    nodes.append(helper.make_node("Flatten", [convolve("pooled", (1000, channels, 1))], ["scores"]))
    image, scores = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in [("image", [1, 3, size, size]), ("scores", [1, 1000])]
    )
    graph = helper.make_graph(nodes, "mobilenet", [image], [scores], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path
