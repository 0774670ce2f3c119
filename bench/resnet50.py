"""Time and memory of trained ResNet-50 beside ONNX Runtime, on one thread.

A machine's speed drifts, so each round runs every contender once, in rotating order, and the
figure is the median over the rounds of that round's ratio.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import cloister

CACHE = Path(os.environ["CLOISTER_CACHE"])
CLOISTER = os.environ["CLOISTER_BIN"]
PEER = "ONNX Runtime"
MIB = 1 << 20


def peer(model: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def alternate(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    names = list(runs)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            start = time.perf_counter()
            runs[name]()
            seconds[name].append(time.perf_counter() - start)
    return seconds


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


def command(*arguments: object, wrapper: tuple[str, ...] = ()) -> str:
    line = [*wrapper, CLOISTER, *map(str, arguments), "--json"]
    return subprocess.run(line, check=True, capture_output=True, text=True).stdout


@contextmanager
def role(*arguments: object) -> Iterator[tuple[str, int]]:
    line = [CLOISTER, *map(str, arguments), "--platform=simulated", "--listen=127.0.0.1:0"]
    with subprocess.Popen(
        [*line, "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as p:
        try:
            assert p.stdout is not None
            yield json.loads(p.stdout.readline())["url"], p.pid
        finally:
            p.terminate()


def peak_kib(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def memory(sealed: Path, photo: Path, requests: int) -> None:
    # A child's peak starts at its parent's, so a bare interpreter starts the command.
    measure = (
        "import resource, subprocess, sys; "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    wrapper = (sys.executable, "-S", "-c", measure)
    trust = sealed.with_name("trust.toml")
    print("\n| peak RSS in MiB | `run` | `serve` |\n|---|---|---|")
    with role("keys", "--store", sealed.with_name("store")) as (keys, _):
        command("init", "--keys", keys, "--simulated", "--trust", trust)
        service = json.loads(command("deploy", "bench", sealed, "--trust", trust))["service"]
        for budget in ("8MiB", "32MiB"):
            run = int(command("run", sealed, "--input", photo, "--memory", budget, wrapper=wrapper))
            flags = ["--models", sealed.parent, "--keys", keys, "--service", service]
            with role("serve", *flags, "--memory", budget) as (url, pid):
                for _ in range(requests):
                    command("infer", url, "--input", photo, "--trust", trust)
                print(f"| `--memory {budget}` | {run / 1024:.1f} | {peak_kib(pid) / 1024:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Benchmarks ResNet-50 beside ONNX Runtime.")
    parser.add_argument("--short", action="store_true", help="only check that the benchmark works")
    rounds = 4 if parser.parse_args().short else 100

    models = CACHE / "models"
    subprocess.run([sys.executable, "examples/resnet.py", models], check=True)
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{''.join(processor[:1])}, ONNX Runtime {onnxruntime.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        model, preprocess = models / "resnet50.onnx", models / "resnet50-preprocess.json"
        sealed = cloister.seal(model, Path(folder, "resnet50.sealed"), preprocess=preprocess)
        speed(model, sealed, rounds)
        memory(sealed, models / "cat.png", rounds // 4)


if __name__ == "__main__":
    main()
