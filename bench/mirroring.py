"""The mirror alone: saving and restoring a state, and small transactions."""

import subprocess
from pathlib import Path

from measure import Setting, Tables, milliseconds, ratio


def main(setting: Setting) -> Tables:
    line = ["cargo", "run", "--quiet", "--locked", "--package=cloister-mirror", "--example=measure"]
    line += [*["--release"] * (not setting.short), str(setting.folder), str(setting.rounds(15))]
    text = subprocess.check_output(line, cwd=Path(__file__).parent.parent, text=True)
    found: dict[tuple[str, str], list[list[float]]] = {}
    for kind, size, *numbers in map(str.split, text.splitlines()):
        found.setdefault((kind, size), []).append(list(map(float, numbers)))
    heads = ["save", "checkpoint", "ratio", "restore", "reading the checkpoint", "ratio"]
    tables = {
        "saving": [["MB of state; times in ms", *heads]],
        "swaps": [["swaps in a transaction", "a second, with `fsync`", "with flushes alone"]],
    }
    for (kind, size), rounds in found.items():
        columns, row = [list(column) for column in zip(*rounds, strict=True)], [size]
        if kind == "swaps":
            row += [f"{rate:,.0f}" for rate in rounds[0]]
        else:
            for own, other in (columns[:2], columns[2:]):
                row += [milliseconds(own), milliseconds(other), f"{ratio(own, other):.2f}"]
        tables[kind].append(row)
    return tables
