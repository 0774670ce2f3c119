"""A large description comes out of the budget, and the least budget that is named works."""

import re
from pathlib import Path

import models
import numpy as np
from models import node, noise
from product import attempt, cli, refused

TRAIN = ["train", "--model=m.onnx", "--data=d.sealed", "--state=s", "--steps=1", "--batch=2"]
TRAIN += ["-o", "out.sealed"]


def least(*command):
    said = refused(4, "at least", *command, "--memory=1KiB")
    return int(re.search(r"at least .*?\((\d+) bytes\)", said)[1])


def works_in(budget, *command):
    refused(4, f"{budget} bytes", *command, f"--memory={budget - 1}")
    done = attempt(*command, f"--memory={budget}")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_labels_cost_about_their_text():
    count, weights = 100_000, noise(100_000, 2)
    models.save(
        "m.onnx", [node("Gemm", ["x", "w"], ["y"], transB=1)], {"x": [1, 2]}, {"w": weights}
    )
    np.save("x.npy", x := noise(1, 2))
    np.savez("d.npz", x=noise(2, 2), y=[0, count - 1])
    size = Path("labels.txt").write_text("".join(f"product {n:031}\n" for n in range(count)))
    run, budgets = ["run", "m.sealed", "--input", "x.npy"], []
    for flags in [], ["--labels=labels.txt"]:
        cli("seal", "m.onnx", *flags)
        cli("data", "seal", "d.npz", *flags)
        budgets.append(np.array([least(*run), least(*TRAIN)]))
    assert (size < budgets[1] - budgets[0]).all() and (budgets[1] - budgets[0] < 2.5 * size).all()
    best = works_in(budgets[1][0], *run).splitlines()[0]
    assert best.endswith(f"product {(weights @ x[0]).argmax():031}")
    works_in(budgets[1][1], *TRAIN)


def test_training_counts_the_graph():
    names = ["x", *(f"{'long/' * 1000}{n}" for n in range(199)), "y"]
    nodes = [node("Gemm", [names[n], f"w{n}"], [names[n + 1]], transB=1) for n in range(200)]
    models.save("m.onnx", nodes, {"x": [1, 2]}, {f"w{n}": np.eye(2, dtype="f") for n in range(200)})
    np.savez("d.npz", x=noise(2, 2), y=[0, 1])
    cli("data", "seal", "d.npz")
    budget = least(*TRAIN)
    assert budget > Path("m.onnx").stat().st_size
    works_in(budget, *TRAIN)
