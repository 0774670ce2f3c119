"""Training on two workers of one core each, beside one such worker."""

import json
import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from learning import FIVE, fashion
from measure import Setting, Tables, command, milliseconds, ratio, role, rotate
from tuning import BATCH, RANK, TOKENS, chat_model, texts

MODELLED = 4, 8


@dataclass(frozen=True)
class Workload:
    title: str
    flags: list[object]
    steps: int
    memory: str


def convolutions(setting: Setting) -> Workload:
    flags: list[object] = ["--model", FIVE.resolve(), "--data", fashion(setting)]
    return Workload("five convolutions, batches of 128", flags, setting.rounds(20), "256MiB")


def lora(setting: Setting) -> Workload:
    model, data = chat_model(setting), texts(setting)
    flags = ["--model", model, "--data", data, f"--lora={RANK}", "--batch", setting.rounds(BATCH)]
    title = f"SmolLM2-135M with `--lora {RANK}`, batches of {BATCH} × {TOKENS} tokens"
    return Workload(title, flags, setting.rounds(3), "2GiB")


def command_in(folder: Path, *arguments: object, wrapper: tuple[str, ...] = ()) -> Any:
    return json.loads(command(*arguments, wrapper=("env", f"--chdir={folder}", *wrapper)))


def free_addresses(count: int) -> list[str]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{it.getsockname()[1]}" for it in sockets]


def step_seconds(
    folder: Path, workload: Workload, hosting: list[object], cores: list[int]
) -> float:
    """Of the slowest worker of a new run, with its waiting and its checkpoints."""
    shutil.rmtree(folder / "state", ignore_errors=True)
    line = ["runs", "start", *hosting, "--platform=simulated", "--files=.", "--state=state"]
    line += ["--threads=1", "--memory", workload.memory]
    line += ["--peers", ",".join(free_addresses(len(cores)))]

    def work(rank: int) -> float:
        pinned = "taskset", "--cpu-list", str(cores[rank])
        return float(command_in(folder, *line, "--rank", rank, wrapper=pinned)["seconds"]["steps"])

    with ThreadPoolExecutor(len(cores)) as pool:
        return max(pool.map(work, range(len(cores)))) / workload.steps


def amdahl(speedup: float, workers: int) -> float:
    """The speed of `workers`, if what the second worker does not halve is never shared."""
    unshared = max(2 / speedup - 1, 0)
    return 1 / (unshared + (1 - unshared) / workers)


def main(setting: Setting) -> Tables:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("two workers need two cores")
    head = ["a step of", "ms: one worker", "ms: two", "two are faster by"]
    rows = [head + [f"{count}: modelled, not measured" for count in MODELLED]]
    folder = setting.folder
    with role("keys", "--store", folder / "store") as keys:
        command_in(folder, "init", "--keys", keys.url, "--simulated")
        for prepare in convolutions, lora:
            workload, runs = prepare(setting), {}
            for name, count in ("one", 1), ("two", 2):
                recipe = [*workload.flags, "--steps", workload.steps, "--workers", count]
                deployed = command_in(
                    folder, "runs", "deploy", f"{prepare.__name__}-{name}", *recipe
                )
                hosting = ["--keys", keys.url, "--service", deployed["service"]]
                runs[name] = partial(step_seconds, folder, workload, hosting, cores[:count])
            seconds = rotate(runs, setting.rounds(5))
            speedup = ratio(seconds["one"], seconds["two"])
            times = [milliseconds(seconds[name]) for name in runs]
            modelled = [f"{amdahl(speedup, count):.1f}" for count in MODELLED]
            rows.append([workload.title, *times, f"**{speedup:.2f}**", *modelled])
    return {"workers": rows}
