"""What the planner needs, beside Vessels (Kim et al., SoCC 2020), and how its costs grow."""

import json
import math
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import plots
import zoo
from measure import MIB, Setting, Tables, alternate, command, peak_of_command, ratio
from onnx import TensorProto, helper, numpy_helper

import cloister

# From the paper's tables 2 and 4: its pool and its peak in MB, and the seconds that it and plain
# Darknet took.
PUBLISHED = {
    "AlexNet": (8, 29, 1.29, 1.03),
    "ResNet-101": (23, 38, 7.34, 4.83),
    "ResNet-152": (23, 39, 10.77, 6.73),
    "DenseNet-201": (19, 42, 4.71, 2.54),
    "ResNeXt-152": (41, 59, 11.04, 6.88),
    "Darknet-53": (30, 53, 7.2, 4.43),
    "InceptionV3": (18, 49, 16.44, 8.34),
    "VGG16": (34, 156, 50.12, 7.43),
    "YOLOv3": (85, 225, 132.18, 53.05),
}
# Darknet has these inside the layer before them.
IN_PLACE = {"Relu", "LeakyRelu", "Flatten", "Identity"}
BUDGETS = [12, 16, 24, 32, 48, 64, 93, 128, 256, 1024]


def vessels_pool(path: Path, with_weights: bool) -> int:
    """The bytes that the paper's Algorithm 1 plans for a batch of one."""
    model = onnx.load(path)
    sizes = {tensor.name: 4 * math.prod(tensor.dims) for tensor in model.graph.initializer}
    weights = set(sizes)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    graph = onnx.shape_inference.infer_shapes(model).graph
    for value in [*graph.value_info, *graph.output]:
        sizes[value.name] = 4 * math.prod(d.dim_value for d in value.type.tensor_type.shape.dim)
    # Each is a size, a first layer and a last.
    buffers: list[list[int]] = []
    holding: dict[str, list[int]] = {}
    for layer, node in enumerate(graph.node):
        for name in set(node.input) & set(holding):
            holding[name][2] = layer
        if node.op_type in IN_PLACE and node.input[0] in holding:
            holding[node.output[0]] = holding[node.input[0]]
        elif node.op_type != "Constant":
            own = sum(sizes[name] for name in weights.intersection(node.input))
            holding[node.output[0]] = [sizes.get(node.output[0], 0), layer, layer]
            buffers += [[own * with_weights, layer, layer], holding[node.output[0]]]
    tops = np.zeros(len(graph.node), np.int64)
    for size, first, last in sorted(buffers, key=lambda buffer: buffer[2] - buffer[1]):
        tops[first : last + 1] = tops[first : last + 1].max() + size
    return int(tops.max())


def planning_ms(sealed: Path, flags: list[object], budget: str) -> float:
    profile = json.loads(command("run", sealed, *flags, "--memory", budget, "--profile"))["profile"]
    return float(1000 * profile["planning_seconds"])


def vessels(setting: Setting) -> Tables:
    theirs = ["model", "pool in MB", "peak in MB", "time over plain Darknet's"]
    theirs += ["Algorithm 1 here, MiB", "without any weights, MiB"]
    ours = ["model", "least budget in MiB", "pool over the live peak", "planning ms"]
    tables, peaks = {"vessels": [theirs], "plans": [ours]}, {}
    for name in list(PUBLISHED)[: 1 if setting.short else None]:
        (pool, peak, seconds, plain), sealed = PUBLISHED[name], zoo.seal(name, setting)
        pools = [f"{vessels_pool(zoo.path(name), both) / MIB:.0f}" for both in (True, False)]
        tables["vessels"].append([name, str(pool), str(peak), f"{seconds / plain:.2f}", *pools])
        budget, flags = zoo.budget(name), zoo.flags(zoo.inputs(cloister.Model(sealed)), setting)
        least = zoo.plan(sealed)["minimum_bytes"]
        tight = zoo.plan(sealed, least)
        time = statistics.median(planning_ms(sealed, flags, budget) for _ in range(3))
        packing = tight["working_bytes"] / tight["live_bytes"]
        tables["plans"].append([name, f"{least / MIB:.1f}", f"{packing:.3f}", f"{time:.0f}"])
        peaks[name] = [peak * 1e6 / MIB, peak_of_command("run", sealed, *flags, "--memory", budget)]
    kinds = ["Vessels, as published", "Cloister in 16 MiB"]
    plots.bars(setting.plots / "memory.svg", peaks, kinds, "peak memory in MiB")
    return tables


def budgets(setting: Setting) -> Tables:
    lines = {}
    for name in (
        ["ResNet-50"] if setting.short else ["ResNet-50", "DenseNet-201", "Darknet-53", "VGG16"]
    ):
        sealed = zoo.seal(name, setting)
        models = {size: cloister.Model(sealed, size * MIB) for size in BUDGETS}
        inputs = zoo.inputs(models[BUDGETS[-1]])
        for model in models.values():
            zoo.check(name, model.run(inputs), models[BUDGETS[-1]].run(inputs).values())
        runs = {str(size): partial(model.run, inputs) for size, model in models.items()}
        seconds = alternate({**runs}, setting.rounds(15))
        lines[name] = {
            size: ratio(seconds[str(size)], seconds[str(BUDGETS[-1])]) for size in BUDGETS
        }
    plots.curves(
        setting.plots / "budgets.svg", lines, ("budget in MiB", "time over that when resident")
    )
    rows = [[name, *(f"{value:.2f}" for value in line.values())] for name, line in lines.items()]
    return {"budgets": [["MiB", *map(str, BUDGETS)], *rows]}


def tower(path: Path, layers: int, side: int) -> Path:
    """Residual 3×3 layers of 64 channels."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(layers):
        filters = random.standard_normal((64, 64, 3, 3), np.float32) * np.float32(0.2 / layers)
        weights.append(numpy_helper.from_array(filters, f"w{n}"))
        nodes.append(helper.make_node("Conv", [f"x{n}", f"w{n}"], [f"c{n}"], pads=[1] * 4))
        nodes.append(helper.make_node("Add", [f"x{n}", f"c{n}"], [f"s{n}"]))
        nodes.append(helper.make_node("Relu", [f"s{n}"], [f"x{n + 1}"]))
    first, last = (
        [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, (1, 64, side, side))]
        for n in (0, layers)
    )
    graph = helper.make_graph(nodes, "tower", first, last, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return cloister.seal(path)


def growth(setting: Setting) -> Tables:
    sizes = {"50 layers of 48 × 48": (50, 48), "500 layers": (500, 48), "152 × 152": (50, 152)}
    runs, plannings = {}, {}
    for nth, (name, size) in enumerate(sizes.items()):
        sealed = tower(setting.folder / f"tower{nth}.onnx", *size)
        inputs = zoo.inputs(model := cloister.Model(sealed))
        runs[name] = partial(model.run, inputs)
        plannings[name] = planning_ms(sealed, zoo.flags(inputs, setting), "1GiB")
    seconds = alternate({**runs}, setting.rounds(15))
    base = next(iter(seconds.values()))
    rows = [[name, f"{ratio(seconds[name], base):.1f}", f"{plannings[name]:.1f}"] for name in sizes]
    return {"growth": [["residual 3×3 layers", "time over the first's", "planning ms"], *rows]}
