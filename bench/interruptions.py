"""Runs that are killed: at random, and whenever a spot price passes a bid.

SPOT_TRACE names a CSV file with a price at the start of each line, and SPOT_BID is the bid.
"""

import json
import os
import random
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path

import plots
from learning import FIVE, fashion, fresh
from matplotlib.figure import Figure
from measure import CLOISTER, Setting, Tables

# Each step that was done: its time, counted in steps, its number and its loss.
Curve = list[tuple[int, int, float]]
# When a machine is given, and for how many steps. The last is not taken away.
Lives = list[tuple[int, int]]


def live(line: list[object], lives: Lives, chance: random.Random) -> tuple[Curve, str | None]:
    """Also gives the weights' digest, if the run has ended."""
    curve: Curve = []
    for start, length in lives:
        threads = f"--threads={chance.choice([1, 2])}" if len(lives) > 1 else "--threads=2"
        command = [CLOISTER, *map(str, line), threads, "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdout is not None
            began, found = time.perf_counter(), {}
            for tick, text in zip(range(start, start + length), run.stdout, strict=False):
                if "weights_sha256" in (found := json.loads(text)):
                    return curve, found["weights_sha256"]
                curve.append((tick, found["step"], found["loss"]))
            # Anywhere in the next step, its mirroring included.
            time.sleep(chance.random() * (time.perf_counter() - began) / length)
            run.kill()
            late = [found for found in map(json.loads, run.stdout) if "step" in found]
            curve += [(start + length - 1, found["step"], found["loss"]) for found in late]
        if run.returncode not in (0, -9):
            sys.exit(f"training ended with {run.returncode}")
    return curve, None


def at_random(steps: int, kills: int, chance: random.Random) -> Lives:
    # A step may end between its line and the kill, so the last ones are spared.
    ends = sorted(chance.sample(range(1, steps - kills // 2), kills))
    return [(start, end - start) for start, end in zip([0, *ends], [*ends, 2 * steps], strict=True)]


def on_spot(steps: int, chance: random.Random) -> tuple[Lives, str]:
    """One price lasts one step. Also says where the prices are from."""
    bid = float(os.environ.get("SPOT_BID", "0.0955"))
    if path := os.environ.get("SPOT_TRACE"):
        cells = [line.split(",")[0] for line in Path(path).read_text("utf-8-sig").split()]
        prices, source = [float(cell) for cell in cells if cell[0].isdigit()], Path(path).name
    else:
        prices = [bid * chance.uniform(0.8, 1.02) for _ in range(4 * steps)]
        source = "synthetic prices"
    lives, tick = [], 0
    for is_won, run in groupby(price <= bid for price in prices):
        length = len(list(run))
        lives += [(tick, length)] * is_won
        tick += length
    return [*lives, (tick, 2 * steps)], f"{source}, bid {bid}"


def main(setting: Setting) -> Tables:
    data, chance, steps = fashion(setting), random.Random(0), 8 if setting.short else 500
    sections = FIVE.read_text().split("\n\n")
    (twelve := setting.folder / "twelve.cfg").write_text(
        "\n\n".join([*sections[:4], *[sections[4]] * 7, *sections[4:]])
    )
    spot, source = on_spot(steps, chance)
    cases = {
        "five convolutions, killed at random": (FIVE, at_random(steps, setting.rounds(50), chance)),
        f"twelve convolutions, {source}": (twelve, spot),
    }
    rows = [["run", "kills", "steps done again", "weights, beside an unbroken run's"]]
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (name, (model, lives)) in zip(figure.subplots(2), cases.items(), strict=True):
        flags = ["--steps", steps, *["--batch=16"] * setting.short]
        whole, expected = live(fresh(setting, model, data, *flags), [(0, 2 * steps)], chance)
        broken, found = live(fresh(setting, model, data, *flags), lives, chance)
        if found is None or found != expected:
            sys.exit(f"{name}: the weights are not those of an unbroken run")
        end = broken[-1][0] + 1
        used = [(start, min(length, end - start)) for start, length in lives if start < end]
        lost, _ = live(fresh(setting, model, data, *flags, "--mirror-every=0"), used, chance)
        for label, curve in {
            "killed, without mirroring": lost,
            "killed": broken,
            "unbroken": whole,
        }.items():
            losses = {tick: loss for tick, _, loss in curve}
            axes.plot(
                [losses.get(tick, float("nan")) for tick in range(end)], label=label, linewidth=0.8
            )
        for start, _ in used[1:]:
            axes.axvline(start, color="grey", linewidth=0.3)
        axes.set(title=name, xlabel="time in steps; grey lines are restarts", ylabel="loss")
        axes.legend(loc="upper right")
        again = len(broken) - len({step for _, step, _ in broken})
        rows.append([name, str(len(used) - 1), str(again), "the same bits"])
    plots.save(figure, setting.plots / "kills.svg")
    return {"kills": rows}
