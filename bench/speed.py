"""Time beside the unprotected engines."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peers
import plots
import zoo
from measure import Setting, Tables, alternate, kernels, milliseconds, peak_of_command, ratio
from peers import LITERT, OPENVINO, RUNTIME

import cloister

OTHERS = [
    "YOLOv3",
    "ResNet-50",
    "MobileNetV1",
    "EfficientNet-Lite0",
    "MiniLM",
    "ViT-base",
    "DistilGPT-2",
    "int8 MiniLM",
    "int8 MobileNetV1",
]
RESIDENT = "1GiB"
# Rounds go on for about this long, within these counts.
SECONDS, ROUNDS = 15, (11, 100)


def race(
    name: str,
    sealed: Path,
    budgets: list[str],
    setting: Setting,
    batch: int = 1,
    span: float = SECONDS,
) -> tuple[dict[str, list[float]], list[float], float | None]:
    """Gives all times, the ratio to the faster peer in each budget, and the largest error."""
    ours = {budget: cloister.Model(sealed, budget) for budget in budgets}
    source, inputs = zoo.path(name), zoo.inputs(ours[budgets[0]], batch)
    if source.suffix == ".tflite":
        theirs, judge = {LITERT: peers.litert(source, inputs)}, peers.litert(source, inputs, True)
    else:
        theirs = {RUNTIME: (judge := peers.runtime(source, inputs))}
        if "int8" not in name:
            theirs[OPENVINO] = peers.openvino(source, inputs)
    runs: dict[str, Callable[[], object]] = {**theirs}
    runs |= {budget: partial(model.run, inputs) for budget, model in ours.items()}
    # This one's agreement has a table of its own.
    error = None
    if name != "int8 MiniLM":
        expected = judge()
        error = max(zoo.check(name, model.run(inputs), expected) for model in ours.values())
    once = sum(seconds[-1] for seconds in alternate(runs, 2).values())
    seconds = alternate(runs, setting.rounds(min(max(int(span / once), ROUNDS[0]), ROUNDS[1])))
    best = min((seconds[peer] for peer in theirs), key=statistics.median)
    return seconds, [ratio(seconds[budget], best) for budget in budgets], error


def row(name: str, setting: Setting, *more: str) -> tuple[list[str], list[float]]:
    """After the model's own budget, each of `more` adds a ratio and a peak."""
    sealed, budgets = zoo.seal(name, setting), [zoo.budget(name), *more]
    seconds, ratios, error = race(name, sealed, [RESIDENT, *budgets], setting)
    flags = zoo.flags(zoo.inputs(cloister.Model(sealed, budgets[0])), setting)
    cells = [
        name,
        *(milliseconds(seconds[key]) if key in seconds else "" for key in (RUNTIME, OPENVINO)),
    ]
    if LITERT in seconds:
        cells[1] = f"{milliseconds(seconds[LITERT])} ({LITERT})"
    cells += [f"{ratios[0]:.2f}", budgets[0][:-3]]
    for budget, own in zip(budgets, ratios[1:], strict=True):
        peak = peak_of_command("run", sealed, *flags, "--memory", budget)
        cells += [f"{own:.2f}", f"{peak:.1f}"]
    cells.append("" if error is None else f"{error:.0e}" if error else "0")
    print(" | ".join(cells), file=sys.stderr)
    return cells, ratios


HEAD = [
    "model",
    f"{RUNTIME} ms",
    f"{OPENVINO} ms",
    "resident",
    "budget in MiB",
    "in the budget",
    "peak RSS in MiB",
    "largest error",
]


def eight(setting: Setting) -> Tables:
    rows, ratios = [], {}
    for name in zoo.EIGHT[:1] if setting.short else zoo.EIGHT:
        cells, single = row(name, setting, "8MiB")
        _, batched, _ = race(name, zoo.seal(name, setting), ["93MiB"], setting, batch=4)
        rows.append([*cells[:4], *cells[5:], f"{batched[0]:.2f}"])
        ratios[name] = single + batched
    means = [
        f"**{statistics.geometric_mean(own):.2f}**" for own in zip(*ratios.values(), strict=True)
    ]
    kinds = ["resident", "in 16 MiB", "in 8 MiB", "batches of 4 in 93 MiB"]
    plots.bars(setting.plots / "time.svg", ratios, kinds, "time over the faster peer's", line=1)
    head = [*HEAD[:4], kinds[1], HEAD[6], kinds[2], *HEAD[6:], kinds[3]]
    last = ["geometric mean", "", "", *means[:2], "", means[2], "", "", means[3]]
    return {"eight": [head, *rows, last]}


def others(setting: Setting) -> Tables:
    names = [name for name in OTHERS if name != "YOLOv3" or not setting.short]
    return {"others": [HEAD, *(row(name, setting)[0] for name in names)]}


def cores(setting: Setting) -> Tables:
    sealed, rounds, rows = zoo.seal("ResNet-50", setting), setting.rounds(100), []
    for budget, label in [(RESIDENT, "resident"), ("32MiB", "in 32 MiB")]:
        one, two = (cloister.Model(sealed, budget, threads) for threads in (1, 2))
        inputs = zoo.inputs(one)
        if one.run(inputs)["logits"].tobytes() != two.run(inputs)["logits"].tobytes():
            sys.exit("two threads changed the answer")
        seconds = alternate({"1": partial(one.run, inputs), "2": partial(two.run, inputs)}, rounds)
        speed = ratio(seconds["1"], seconds["2"])
        rows.append([f"speed of two threads over one, {label}", f"{speed:.2f}"])
    share = beside_two_runs(sealed, rounds // 2)
    rows.append(["throughput of two threads over two independent runs, resident", f"{share:.2f}"])
    if "avx2" in kernels():
        # OpenVINO reads its limit when it is loaded.
        limits = {"CLOISTER_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
        line = [sys.executable, __file__, str(sealed), str(rounds)]
        held = subprocess.check_output(line, env={**os.environ, **limits}, text=True).strip()
        rows.append(["time over OpenVINO's, both held to AVX2, resident", held])
    return {"cores": [["ResNet-50", "ratio"], *rows]}


def beside_two_runs(sealed: Path, rounds: int) -> float:
    """Two requests in turn on two threads, against the same two at once on a thread each."""
    first, second, both = (cloister.Model(sealed, RESIDENT, threads) for threads in (1, 1, 2))
    inputs = zoo.inputs(both)
    with ThreadPoolExecutor(1) as other:

        def at_once() -> None:
            pending = other.submit(first.run, inputs)
            second.run(inputs)
            pending.result()

        runs = {"at once": at_once, "in turn": lambda: [both.run(inputs) for _ in range(2)]}
        alternate(runs, 1)
        seconds = alternate(runs, rounds)
    return ratio(seconds["at once"], seconds["in turn"])


def beside_openvino(sealed: str, rounds: str) -> None:
    inputs = zoo.inputs(model := cloister.Model(sealed))
    peer = peers.openvino(zoo.path("ResNet-50"), inputs)
    zoo.check("ResNet-50", model.run(inputs), peer())
    seconds = alternate({"ours": partial(model.run, inputs), "peer": peer}, int(rounds))
    print(f"{ratio(seconds['ours'], seconds['peer']):.2f}")


if __name__ == "__main__":
    beside_openvino(*sys.argv[1:])
