"""Peak memory where a model's description is large: very many labels, or very many layers.

Each command runs in the least budget that it asks for.
"""

import re
import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from measure import MIB, Setting, Tables, command, peak_of_command, peak_of_process, site
from onnx import helper, numpy_helper
from overload import ALLOWANCE_MIB, UNOPTIMISED_MIB

WIDTH = 16
CLIENTS = 8


def save(path: Path, outputs: list[int]) -> None:
    """Dense layers with so many outputs each, and an input and a data set beside them."""
    random, weights = np.random.default_rng(0), []
    nodes: list[onnx.NodeProto] = []
    for number, count in enumerate(outputs):
        name, x = f"/model/layers.{number}/linear", nodes[-1].output[0] if nodes else "x"
        for part, shape in ("weight", (count, WIDTH)), ("bias", (count,)):
            values = random.standard_normal(shape, np.float32) / WIDTH
            weights.append(numpy_helper.from_array(values, f"{name}.{part}"))
        inputs = [x, f"{name}.weight", f"{name}.bias"]
        nodes.append(helper.make_node("Gemm", inputs, [f"{name}/output"], name, transB=1))
        nodes.append(helper.make_node("Relu", [f"{name}/output"], [f"{name}/relu"]))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, width])
        for name, width in (("x", WIDTH), (nodes[-1].output[0], outputs[-1]))
    )
    graph = helper.make_graph(nodes, path.stem, [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    examples = random.standard_normal((4, WIDTH), np.float32)
    np.save(path.with_name("x.npy"), examples[:1])
    np.savez(path.with_name("data.npz"), x=examples, y=np.arange(4))


def least(*arguments: object) -> int:
    """In bytes, from the refusal of a budget that nothing fits."""
    try:
        command(*arguments, "--memory=1KiB")
    except subprocess.CalledProcessError as refusal:
        if found := re.search(r"at least .*?\((\d+) bytes\)", refusal.stderr):
            return int(found[1])
        raise
    raise AssertionError("it was not refused")


def local(*arguments: object) -> tuple[int, float]:
    budget = least(*arguments)
    return budget, peak_of_command(*arguments, f"--memory={budget}")


def served(sealed: Path) -> tuple[int, float]:
    """Several clients at once fetch the labels and send a request."""
    with site(sealed) as service:
        budget = least("serve", *service.flags, "--platform=simulated", "--listen=127.0.0.1:0")
        with service.server(str(budget)) as server, ThreadPoolExecutor(CLIENTS) as pool:
            call = ["infer", server.url, "--trust", service.trust, "-i", sealed.with_name("x.npy")]
            list(pool.map(lambda _: command(*call), range(CLIENTS)))
            return budget, peak_of_process(server.pid)


def measure(folder: Path, outputs: list[int]) -> dict[str, tuple[int, float]]:
    folder.mkdir()
    model, sealed, labels = (folder / name for name in ("m.onnx", "m.sealed", "labels.txt"))
    save(model, outputs)
    labels.write_text("".join(f"product {number:07}\n" for number in range(outputs[-1])))
    command("seal", model, "--labels", labels)
    command("data", "seal", folder / "data.npz", "--labels", labels)
    train = ["train", "--data", folder / "data.sealed", "--validation", folder / "data.sealed"]
    train += ["--steps=2", "--batch=2", "--state", folder / "state", "-o", folder / "out.sealed"]
    runs: dict[str, Callable[[], tuple[int, float]]] = {
        "`run`": partial(local, "run", sealed, "--input", folder / "x.npy"),
        "`serve`": partial(served, sealed),
        "`train`": partial(local, *train, "--model", model, "--labels", labels),
        "`train`, from the sealed model": partial(local, *train, "--model", sealed),
    }
    found = {}
    for name, run in runs.items():
        found[name] = run()
        shutil.rmtree(folder / "state", ignore_errors=True)
    shutil.rmtree(folder)
    return found


def main(setting: Setting) -> Tables:
    labels, layers = (20_000, 120) if setting.short else (400_000, 2_400)
    cases = {f"{labels:,} labels": [labels], f"{layers:,} layers": [WIDTH] * layers}
    rows = [["model", "command", "least budget, MiB", "peak RSS, MiB", "over the budget, MiB"]]
    for case, outputs in cases.items():
        for name, (budget, peak) in measure(setting.folder / "case", outputs).items():
            figures = budget / MIB, peak, peak - budget / MIB
            rows.append([case, name, *(f"{figure:.1f}" for figure in figures)])
    allowance = ALLOWANCE_MIB + (UNOPTIMISED_MIB if setting.short else 0)
    if broken := [row for row in rows[1:] if float(row[-1]) > allowance]:
        raise AssertionError(f"over the budget by more than {allowance} MiB: {broken}")
    return {"descriptions": rows}
