"""Trained transformers beside ONNX Runtime: answers, time and memory."""

import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import hub
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from measure import MODELS, alternate, peak_of_command, peak_of_process, peer, server
from numpy.typing import NDArray
from tokenizers import Tokenizer

import cloister

TOKENS = 128


def inputs_for(
    model: cloister.Model, part: int = 0, length: int = TOKENS
) -> dict[str, NDArray[Any]]:
    """A part of the licence's text in MiniLM's tokens, which are valid for any model, or noise."""
    tokenizer = Tokenizer.from_file(hf_hub_download(hub.MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(4096)
    text = (Path(__file__).parent.parent / "LICENSE").read_text()
    ids = np.array([tokenizer.encode(text).ids[part * length :][:length]])
    known = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
        "position_ids": np.arange(length)[None],
        "pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32),
    }
    return {info.name: known[info.name] for info in model.metadata.inputs}


def row(name: str, folder: Path, rounds: int) -> None:
    path = hub.fetch(MODELS, name)
    sealed, session = cloister.seal(path, folder / f"{name}.sealed"), peer(path)
    small, resident = cloister.Model(sealed, "32MiB"), cloister.Model(sealed)
    inputs = inputs_for(small)
    [found], [expected] = small.run(inputs).values(), session.run(None, inputs)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    if "int8" not in name and not error <= 1e-4:
        sys.exit(f"{name}: the answer is wrong by {error:.1e}")
    resident.run(inputs)
    runs: dict[str, Any] = {"small": small.run, "resident": resident.run}
    runs["peer"] = partial(session.run, None)
    seconds = alternate({key: partial(run, inputs) for key, run in runs.items()}, rounds)
    ratios = [np.median(np.divide(seconds[key], seconds["peer"])) for key in ("resident", "small")]
    np.savez(folder / "x.npz", allow_pickle=False, **inputs)
    flags = ["--input", folder / "x.npz", "--output", folder / "y.npz", "--memory", "32MiB"]
    cells = [f"{1000 * statistics.median(seconds['peer']):.1f}", *(f"{r:.2f}" for r in ratios)]
    cells += [
        f"{peak_of_command('run', sealed, *flags):.1f}",
        "" if "int8" in name else f"{error:.0e}",
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def int8_agreement(folder: Path) -> None:
    path, options = hub.fetch(MODELS, "minilm-int8"), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model, usual = cloister.Model(folder / "minilm-int8.sealed"), peer(path)
    plain, exact = onnxruntime.InferenceSession(path, options), peer(hub.fetch(MODELS, "minilm"))
    cosines: dict[str, list[float]] = {}
    for part in range(15):
        inputs = inputs_for(model, part)
        [ours] = model.run(inputs).values()
        theirs, unoptimised, floats = (s.run(None, inputs)[0] for s in (usual, plain, exact))
        for name, pair in {
            "Cloister and ONNX Runtime": (ours, theirs),
            "ONNX Runtime with and without its graph optimisations": (theirs, unoptimised),
            "Cloister and the float model": (ours, floats),
            "ONNX Runtime and the float model": (theirs, floats),
        }.items():
            a, b = (side.astype(float).ravel() for side in pair)
            cosines.setdefault(name, []).append(a @ b / np.sqrt((a @ a) * (b @ b)))
    print("\n| cosine of int8 MiniLM's outputs | least | median |\n|---|---|---|")
    for name, values in cosines.items():
        print(f"| {name} | {min(values):.4f} | {statistics.median(values):.4f} |")


def many_shapes(sealed: Path, lengths: range) -> None:
    with server(sealed, "32MiB") as (url, trust, pid), cloister.connect(url, trust) as service:
        names = [info.name for info in service.metadata(sealed.stem).inputs]
        for length in lengths:
            service.infer(sealed.stem, dict.fromkeys(names, np.ones((1, length), np.int64)))
        print(f"\nA server's peak after {len(lengths)} lengths: {peak_of_process(pid):.1f} MiB")


def main(folder: Path, short: bool) -> None:
    print("| model | ONNX Runtime ms | resident | in 32 MiB | peak RSS in MiB | largest error |")
    print("|---|---|---|---|---|---|")
    for name in ("minilm", "minilm-int8", "vit-base", "distilgpt2"):
        row(name, folder, 2 if short else 30)
    int8_agreement(folder)
    many_shapes(folder / "minilm.sealed", range(1, 513, 100 if short else 2))
