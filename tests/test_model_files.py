"""How a server finds its models' files, and finds them again."""

import re
import shutil
from pathlib import Path

import models
import numpy as np
import pytest
from product import attempt, cli, eventually, flipped, gauges, refused

import cloister


@pytest.mark.parametrize("way", ["in place", "by a rename", "under another name"])
def test_a_model_is_ready_again_once_its_damaged_file_is_restored(site, small, way):
    site.deploy("m.sealed")
    server, good = site.serve_with_metrics(), Path("m.sealed").read_bytes()
    infer = ["infer", server["url"], "--input", "x.npy"]
    with Path("m.sealed").open("r+b") as file:
        file.write(flipped(good, len(good) // 2))
    refused(3, "integrity check", *infer)
    assert gauges(server["metrics"])["ready"] == 0

    Path("m.sealed" if way == "in place" else "z.sealed").write_bytes(good)
    if way == "by a rename":
        Path("z.sealed").rename("m.sealed")
    # Without any request, since a balancer sends none to a server that is not ready.
    eventually(lambda: gauges(server["metrics"])["ready"] == 1, 20)
    models.assert_close(cloister.connect(server["url"]).infer("m", {"x": "x.npy"}), small)


def test_a_damaged_copy_does_not_hide_a_whole_one(site, small):
    site.deploy("m.sealed")
    good = Path("m.sealed").read_bytes()
    Path("a.sealed").write_bytes(flipped(good, len(good) // 2))
    assert attempt("infer", site.serve(), "--input", "x.npy").returncode == 0


def test_the_reads_at_a_start_grow_in_step_with_the_models(site):
    def reads(count):
        (folder := Path(f"of{count}")).mkdir()
        for number in range(count):
            shutil.copy(f"m{number}.sealed", folder)
        site.deploy(*(f"m{number}.sealed" for number in range(count)), "--no-wait")
        server = site.role("serve", *site.flags(folder))
        return int(re.findall(r"syscr: (\d+)", Path(f"/proc/{server['pid']}/io").read_text())[0])

    for number in range(32):
        nodes, weights = [models.node("Add", ["x", "w"], ["y"])], {"w": np.float32([number])}
        cli("seal", models.save(f"m{number}.onnx", nodes, {"x": [1]}, weights))
    few, many = reads(8), reads(32)
    assert many < 5 * few
