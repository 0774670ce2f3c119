"""A job's program beside plain Wasmtime, native code, the engine itself and tmpfs."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import guests
import numpy as np
import resnet
import solo
import video
import wasmtime
from measure import MODELS, Setting, Tables, milliseconds, ratio, rotate, timed

import cloister

KERNELS = {
    "product": "matrix product",
    "stencil": "stencil",
    "paths": "shortest paths",
    "sorting": "merge sort",
    "training": "training a small network",
}


def both(folder: Path, name: str) -> tuple[Path, Path]:
    """A guest for Wasm, and by the same compiler for this CPU."""
    source, module, native = solo.GUESTS / f"{name}.c", folder / f"{name}.wasm", folder / name
    guests.build(module, source)
    line = [sys.executable, "-m", "ziglang", "cc", "-O2", "-ffp-contract=off", "-s"]
    subprocess.run([*line, source, "-o", native], check=True)
    return module, native


class Plain:
    """Wasmtime as it comes, which cannot stop a program."""

    def __init__(self, module: Path, output: Path) -> None:
        self.engine, self.output = wasmtime.Engine(), output
        self.module, self.linker = (
            wasmtime.Module.from_file(self.engine, module),
            wasmtime.Linker(self.engine),
        )
        self.linker.define_wasi()

    def run(self, *args: str) -> None:
        store, wasi = wasmtime.Store(self.engine), wasmtime.WasiConfig()
        wasi.argv, wasi.stdout_file = ["solo", *args], self.output
        store.set_wasi(wasi)
        start = self.linker.instantiate(store, self.module).exports(store)["_start"]
        assert isinstance(start, wasmtime.Func)
        start(store)


def kernels(setting: Setting) -> Tables:
    module, native = both(setting.folder, "kernels")
    plain = Plain(module, setting.folder / "printed")
    rows = [["ms", "job", "plain Wasmtime", "ratio", "native", "job over native"]]
    for name, title in KERNELS.items():
        natively = partial(subprocess.check_output, [native, name])
        with solo.job(module, name) as job:
            runs: dict[str, Callable[[], float]] = {
                "job": job.seconds,
                "plain": partial(timed, partial(plain.run, name)),
                "native": partial(timed, natively),
            }
            own, theirs, bare = rotate(runs, setting.rounds(21)).values()
            expected = subprocess.check_output([native, name])
            assert job.printed() == plain.output.read_bytes() == expected
        rows.append(
            [
                title,
                milliseconds(own),
                milliseconds(theirs),
                f"{ratio(own, theirs):.2f}",
                milliseconds(bare),
                f"{ratio(own, bare):.2f}",
            ]
        )
    if folder := os.environ.get("WASM_KERNELS"):
        foreign(Path(folder), setting)
    return {"kernels": rows}


def foreign(folder: Path, setting: Setting) -> None:
    """Prints the same for others' modules, such as PolyBench's. `NAME` is `NAME.wasm`, native."""
    ratios: dict[str, list[float]] = {"plain": [], "native": []}
    for module in sorted(folder.glob("*.wasm")):
        with solo.job(module) as job:
            runs: dict[str, Callable[[], float]] = {
                "job": job.seconds,
                "plain": partial(timed, Plain(module, setting.folder / "printed").run),
            }
            if (native := module.with_suffix("")).is_file():
                runs["native"] = partial(timed, partial(subprocess.check_output, [native]))
            seconds = rotate(runs, setting.rounds(7))
        own = seconds.pop("job")
        for peer, theirs in seconds.items():
            ratios[peer].append(ratio(own, theirs))
            print(f"{module.stem}, over {peer}: {ratios[peer][-1]:.3f}", flush=True)
    for peer, found in ratios.items():
        if found:
            print(f"geometric mean, over {peer}: {statistics.geometric_mean(found):.3f}")


def inference(setting: Setting) -> Tables:
    guests.build(module := setting.folder / "infer.wasm", solo.GUESTS / "infer.c")
    rows = [["ms for each inference", "from a program", "`Model.run`", "ratio"]]
    for title, path, count in [
        ("ResNet-50", resnet.fetch(MODELS, "resnet50"), 5),
        ("YOLO-Fastest", video.MODELS / "yolo-fastest-1.1.cfg", 40),
    ]:
        own, theirs = infer(
            module, cloister.seal(path, setting.folder / "m.sealed"), count, setting
        )
        rows.append([title, milliseconds(own), milliseconds(theirs), f"{ratio(own, theirs):.2f}"])
    return {"guest inference": rows}


def infer(module: Path, sealed: Path, count: int, setting: Setting) -> list[list[float]]:
    model = cloister.Model(sealed)
    port = model.metadata.inputs[0]
    x = np.full([1, *(length or 1 for length in port.shape[1:])], 0.5, np.float32)
    model.run({port.name: x})
    inputs = {"/m.sealed": sealed, "/m.key": sealed.with_suffix(".key")}
    with solo.job(module, "/m.sealed", str(count), *map(str, x.shape), files=inputs) as job:
        runs = {
            "job": lambda: job.figures()[0] / count,
            "direct": lambda: (
                timed(lambda: all(model.run({port.name: x}) for _ in range(count))) / count
            ),
        }
        return [*rotate(runs, setting.rounds(21)).values()]


def files(setting: Setting) -> Tables:
    module, native = both(setting.folder, "files")
    rows = [["GB/s", "job", "tmpfs", "job's time over tmpfs's"]]

    def in_a_job(order: str) -> list[float]:
        # A new instance, so that the first write gets memory that was never touched.
        with solo.job(module, "/file", order) as job:
            return job.figures()

    def on_tmpfs(order: str) -> list[float]:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            return [*map(float, subprocess.check_output([native, f"{folder}/file", order]).split())]

    for order in "in order", "random":
        found = rotate(
            {"job": partial(in_a_job, order), "tmpfs": partial(on_tmpfs, order)}, setting.rounds(21)
        )
        for position, name in enumerate(["write", "update", "read"]):
            own, theirs = ([each[position] for each in rounds] for rounds in found.values())
            rates = (
                f"{(64 << 20) / statistics.median(seconds) / 1e9:.1f}" for seconds in (own, theirs)
            )
            rows.append([f"{name}, {order}", *rates, f"{ratio(own, theirs):.2f}"])
    return {"files": rows}
