"""The pictures of docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# Text stays text, and the same figures give the same file.
matplotlib.rcParams["svg.fonttype"] = "none"
matplotlib.rcParams["svg.hashsalt"] = "cloister"


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def bars(
    path: Path, groups: dict[str, list[float]], kinds: list[str], label: str, line: float = 0
) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(kinds)
    for nth, kind in enumerate(kinds):
        places = [group - 0.4 + (nth + 0.5) * width for group in range(len(groups))]
        axes.bar(places, [values[nth] for values in groups.values()], width, label=kind)
    axes.axhline(line, color="black", linewidth=0.8)
    axes.set_xticks(range(len(groups)), list(groups), fontsize=9)
    axes.set_ylabel(label)
    axes.legend()
    save(figure, path)


def curves(path: Path, lines: dict[str, dict[int, float]], labels: tuple[str, str]) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        axes.plot(list(points), list(points.values()), marker="o", label=name)
    ticks = sorted({x for points in lines.values() for x in points})
    axes.set(xscale="log", xlabel=labels[0], ylabel=labels[1])
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.legend()
    save(figure, path)
