"""Timing and peak memory.

A machine's speed drifts, so each round runs every contender once, in rotating order, and a figure
is the median over the rounds of that round's ratio.
"""

import http.client
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

MODELS = Path(os.environ["CLOISTER_CACHE"]) / "models"
CLOISTER = os.environ["CLOISTER_BIN"]
MIB = 1 << 20
T = TypeVar("T")


# A table's rows, of which the first is its head, under the name that it has in the manual.
Tables = dict[str, list[list[str]]]


@dataclass(frozen=True)
class Setting:
    folder: Path
    """For temporary files."""
    plots: Path
    short: bool

    def rounds(self, full: int) -> int:
        return 2 if self.short else full


def rotate(runs: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """What each run gives in each round."""
    names = list(runs)
    found: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            found[name].append(runs[name]())
    return found


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def alternate(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    return rotate({name: partial(timed, run) for name, run in runs.items()}, rounds)


def ratio(own: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(own, theirs, strict=True))


def milliseconds(seconds: list[float]) -> str:
    return f"{1000 * statistics.median(seconds):.1f}"


def command(*arguments: object, wrapper: tuple[str, ...] = ()) -> str:
    line = [*wrapper, CLOISTER, *map(str, arguments), "--json"]
    return subprocess.run(line, check=True, capture_output=True, text=True).stdout


def kernels() -> list[str]:
    """The instruction sets that this CPU runs, the fastest first."""
    return list(json.loads(command("doctor"))["kernels"])


@dataclass(frozen=True)
class Process:
    url: str
    pid: int
    metrics: str | None

    def counts(self) -> dict[str, float]:
        """Each metric, summed over its labels."""
        with closing(http.client.HTTPConnection(str(self.metrics).split("/")[2])) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        found: dict[str, float] = defaultdict(float)
        for name, value in re.findall(r"^cloister_(\w+).* (\S+)$", text, re.MULTILINE):
            found[name] += float(value)
        return found


@contextmanager
def started(*arguments: object) -> Iterator[tuple[Any, int]]:
    """A long-running command's first line, and its process."""
    line = [CLOISTER, *map(str, arguments), "--listen=127.0.0.1:0", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as p:
        try:
            assert p.stdout is not None
            yield json.loads(p.stdout.readline()), p.pid
        finally:
            p.terminate()


@contextmanager
def role(*arguments: object) -> Iterator[Process]:
    with started(*arguments, "--platform=simulated") as (first, pid):
        yield Process(first["url"], pid, first.get("metrics"))


def cpu_seconds(pid: int) -> float:
    """So far, of the threads that it has now."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def peak_of_process(pid: int) -> float:
    """In MiB, so far."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def peak_of_command(*arguments: object) -> float:
    """In MiB. A child's peak starts at its parent's, so a bare interpreter starts the command."""
    measure = (
        "import resource, subprocess, sys; "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(command(*arguments, wrapper=(sys.executable, "-S", "-c", measure))) / 1024


@dataclass(frozen=True)
class Site:
    """A public service."""

    trust: Path
    flags: list[object]
    keys: Process

    def server(self, budget: str, *more: object) -> AbstractContextManager[Process]:
        return role("serve", *self.flags, "--metrics=127.0.0.1:0", "--memory", budget, *more)

    def load(self, server: Process, *flags: object) -> Any:
        return json.loads(
            command("load", server.url, "--trust", self.trust, "--timeout=10min", *flags)
        )


@contextmanager
def site(*sealed: Path, audit: bool = False) -> Iterator[Site]:
    """The files are in one folder."""
    with tempfile.TemporaryDirectory() as folder, role("keys", "--store", folder) as keys:
        trust = Path(folder, "trust.toml")
        command("init", "--keys", keys.url, "--simulated", "--trust", trust)
        flags = ["--public", "--trust", trust, *["--audit"] * audit]
        deployed = json.loads(command("deploy", "bench", *sealed, *flags))
        yield Site(
            trust,
            ["--models", sealed[0].parent, "--keys", keys.url, "--service", deployed["service"]],
            keys,
        )
