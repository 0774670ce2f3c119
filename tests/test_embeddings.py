"""What the host sees of a look-up does not depend on the tokens."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from models import node, noise, save
from product import BINARY, cli, unavailable

ROWS = 20_000


def host_reads(tokens, memory):
    """Each system call on the sealed file, without its buffers, and the exit code."""
    if not shutil.which("strace"):
        unavailable("strace is not installed")
    np.save("x.npy", tokens)
    trace = ["strace", "-f", "-qq", "-s0", "-o", "trace", "-P", Path("m.sealed").absolute()]
    run = [BINARY, "run", "m.sealed", "--input", "x.npy", "--memory", memory, "-o", "y.npz"]
    code = subprocess.run([*trace, *run], capture_output=True).returncode
    lines = Path("trace").read_text().splitlines()
    return [re.sub(r"^\d+ +|0x[0-9a-f]+", "", line) for line in lines], code


@pytest.mark.parametrize("memory", ["512KiB", "3MiB"], ids=["streamed", "partly resident"])
@pytest.mark.parametrize("operator", ["Gather", "GatherND", "quantized"])
def test_the_host_sees_the_same_reads_for_any_tokens(operator, memory):
    weights, nodes = {"table": noise(ROWS, 64)}, [node(operator, ["table", "x"], ["y"])]
    table = weights["table"]
    if operator == "quantized":
        weights = {"levels": np.int8(np.tile(table, 4) * 20), "scale": np.float32(0.5)}
        table = weights["levels"] * weights["scale"]
        nodes = [
            node("DequantizeLinear", ["levels", "scale"], ["table"]),
            node("Gather", ["table", "x"], ["y"]),
        ]
    cli("seal", save("m.onnx", nodes, {"x": (np.int64, [16, 1])}, weights))

    seen = []
    for tokens in [0] * 16, [ROWS - 1] * 16, range(0, ROWS, ROWS // 16):
        reads, code = host_reads(np.reshape(tokens, (16, 1)), memory)
        assert code == 0
        assert np.array_equal(np.load("y.npz")["y"].reshape(16, -1), table[list(tokens)])
        seen.append(reads)
    assert sum("pread" in line for line in seen[0]) > 80
    assert seen[0] == seen[1] == seen[2]

    # A token that is out of range stops the run in the same place, wherever it stands.
    early, late = (
        host_reads(np.where(np.arange(16) == at, ROWS, 5)[:, None], memory) for at in (0, 15)
    )
    assert early == late and early[1] == 2
