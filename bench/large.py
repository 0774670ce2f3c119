"""A generated model of 3 GB in external data: the memory to seal it and to run it."""

import sys
from pathlib import Path

import numpy as np
import onnx
from measure import Setting, Tables, peak_of_command
from numpy.typing import NDArray
from onnx import TensorProto, helper

WIDTH = 8192
LAYERS = 12


def generate(folder: Path, x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Writes large.onnx, and returns its answer to `x`."""
    random, nodes, weights = np.random.default_rng(0), [], []
    with (folder / "large.data").open("wb") as data:
        for layer in range(LAYERS):
            matrix = (random.random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5
            weight = TensorProto(
                name=f"w{layer}",
                data_type=TensorProto.FLOAT,
                dims=matrix.shape,
                data_location=TensorProto.EXTERNAL,
            )
            for key, value in {"location": "large.data", "offset": data.tell()}.items():
                weight.external_data.add(key=key, value=str(value))
            matrix.tofile(data)
            weights.append(weight)
            # Both orders in which a matrix may be stored.
            turned = layer % 2
            nodes.append(
                helper.make_node("Gemm", [f"x{layer}", weight.name], [f"p{layer}"], transB=turned)
            )
            nodes.append(helper.make_node("Tanh", [f"p{layer}"], [f"x{layer + 1}"]))
            x = np.tanh(x @ (matrix.T if turned else matrix))
    first, last = (
        [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, x.shape)] for n in (0, LAYERS)
    )
    graph = helper.make_graph(nodes, "large", first, last, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "large.onnx"
    )
    return x


def main(setting: Setting) -> Tables:
    folder = setting.folder
    x = np.random.default_rng(1).standard_normal((1, WIDTH), np.float32)
    np.save(folder / "x.npy", x)
    expected, sealed = generate(folder, x), folder / "large.sealed"
    peaks = {"`seal`": peak_of_command("seal", folder / "large.onnx")}
    (folder / "large.data").unlink()
    if not setting.short:
        peaks["`unseal`"] = peak_of_command("unseal", sealed, "-o", folder / "again.onnx")
        peaks["`seal` of what `unseal` wrote"] = peak_of_command(
            "seal", folder / "again.onnx", "-o", sealed
        )
    flags = ["--input", folder / "x.npy", "--output", folder / "y.npy", "--memory", "64MiB"]
    peaks["`run --memory 64MiB`"] = peak_of_command("run", sealed, *flags)
    error = np.abs(np.load(folder / "y.npy") - expected).max() / np.abs(expected).max()
    if not error <= 1e-4:
        sys.exit(f"the answer is wrong by {error:.1e}")
    head = [f"{sealed.stat().st_size / 1e9:.1f} GB", "peak RSS in MiB"]
    return {"large": [head, *([name, f"{peak:.1f}"] for name, peak in peaks.items())]}
