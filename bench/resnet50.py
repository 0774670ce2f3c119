"""Time and memory of trained ResNet-50 beside ONNX Runtime, on one thread."""

import json
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import resnet
from measure import MIB, MODELS, alternate, command, peak_of_command, peak_of_process, peer, server

import cloister

PEER = "ONNX Runtime"


def speed(model: Path, sealed: Path, rounds: int) -> None:
    inputs = {"input": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    session = peer(model)
    expected = session.run(None, inputs)[0]
    minimum = json.loads(command("plan", sealed))["minimum_bytes"]
    budgets = {"resident": 1024 * MIB, "32 MiB": 32 * MIB, f"{minimum / MIB:.1f} MiB": minimum}
    runs: dict[str, Callable[[], object]] = {PEER: partial(session.run, None, inputs)}
    errors = {PEER: 0.0}
    for name, budget in budgets.items():
        ours = cloister.Model(sealed, memory=budget, threads=1)
        errors[name] = np.abs(ours.run(inputs)["logits"] - expected).max() / np.abs(expected).max()
        if not errors[name] <= 1e-4:
            sys.exit(f"{name}: the answer is wrong by {errors[name]:.1e}")
        runs[name] = partial(ours.run, inputs)

    seconds = alternate(runs, rounds)
    print(f"| {rounds} rounds | median ms | ratio | ratio's quartiles | largest error |")
    print("|---|---|---|---|---|")
    for name, times in seconds.items():
        ratios = [own / theirs for own, theirs in zip(times, seconds[PEER], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        median = 1000 * statistics.median(times)
        spread = f"{low:.2f} to {high:.2f}"
        print(f"| {name} | {median:.1f} | {middle:.2f} | {spread} | {errors[name]:.0e} |")


def memory(sealed: Path, photo: Path, requests: int) -> None:
    print("\n| peak RSS in MiB | `run` | `serve` |\n|---|---|---|")
    for budget in ("8MiB", "32MiB"):
        run = peak_of_command("run", sealed, "--input", photo, "--memory", budget)
        with server(sealed, budget) as (url, trust, pid):
            for _ in range(requests):
                command("infer", url, "--input", photo, "--trust", trust)
            print(f"| `--memory {budget}` | {run:.1f} | {peak_of_process(pid):.1f} |")


def main(folder: Path, short: bool) -> None:
    rounds, model = 4 if short else 100, resnet.fetch(MODELS, "resnet50")
    preprocess = MODELS / "resnet50-preprocess.json"
    sealed = cloister.seal(model, folder / "resnet50.sealed", preprocess=preprocess)
    speed(model, sealed, rounds)
    memory(sealed, MODELS / "cat.png", rounds // 4)
