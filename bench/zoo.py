"""The models that are measured, each built or fetched once, and their inputs."""

import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import hub
import numpy as np
import resnet
from huggingface_hub import hf_hub_download
from measure import MODELS, Setting, command
from numpy.typing import NDArray
from peers import Arrays
from tokenizers import Tokenizer

import cloister

EIGHT = [
    "AlexNet",
    "ResNet-101",
    "ResNet-152",
    "DenseNet-201",
    "ResNeXt-152",
    "Darknet-53",
    "InceptionV3",
    "VGG16",
]
FROM_HUB = {
    "MiniLM": "minilm",
    "int8 MiniLM": "minilm-int8",
    "ViT-base": "vit-base",
    "DistilGPT-2": "distilgpt2",
}
TOKENS = 128


def path(name: str) -> Path:
    if name in FROM_HUB:
        return hub.fetch(MODELS, FROM_HUB[name])
    if name == "ResNet-50":
        return resnet.fetch(MODELS, "resnet50")
    # Programs of their own, since TensorFlow and PyTorch do not share a process well.
    file, maker = f"{name}.onnx", ["networks.py", name]
    if name == "int8 MobileNetV1":
        file, maker = "MobileNetV1-int8.tflite", ["quantized_mobilenet.py"]
    if not (MODELS / file).exists():
        MODELS.mkdir(parents=True, exist_ok=True)
        unfinished = MODELS / f"{file}.partial"
        line = [sys.executable, *maker, str(unfinished)]
        subprocess.run(line, check=True, cwd=Path(__file__).parent, stdout=sys.stderr)
        unfinished.rename(MODELS / file)
    return MODELS / file


def seal(name: str, setting: Setting) -> Path:
    return cloister.seal(path(name), setting.folder / "model.sealed")


def seal_nine(setting: Setting) -> dict[str, Path]:
    """The models of Vessels, each under its own name. A short run has two small ones."""
    names = ["AlexNet", "MobileNetV1"] if setting.short else [*EIGHT, "YOLOv3"]
    return {name: cloister.seal(path(name), setting.folder / f"{name}.sealed") for name in names}


def budget(name: str) -> str:
    return "32MiB" if name in ("ResNet-50", *FROM_HUB) else "16MiB"


def inputs(model: cloister.Model, batch: int = 1, part: int = 0) -> Arrays:
    """Noise, or a part of the licence's text in MiniLM's tokens, which are valid for any model."""
    first, random = model.metadata.inputs[0], np.random.default_rng(0)
    if first.name == "input_ids":
        tokenizer = Tokenizer.from_file(hf_hub_download(hub.MINILM, "tokenizer.json"))
        tokenizer.enable_truncation(4096)
        text = (Path(__file__).parent.parent / "LICENSE").read_text()
        ids = np.array([tokenizer.encode(text).ids[part * TOKENS :][:TOKENS]])
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.arange(TOKENS)[None],
        }
        return {info.name: known[info.name] for info in model.metadata.inputs}
    if len(first.shape) != 4:
        fixed = [own or batch for own in first.shape]
        if first.dtype == "int64":
            return {first.name: random.integers(1000, size=fixed)}
        return {first.name: random.standard_normal(fixed, np.float32)}
    lens = zip(first.shape[1:], (3, 224, 224), strict=True)
    shape = (batch, *(own or usual for own, usual in lens))
    if first.dtype == "int8":
        return {first.name: random.integers(-128, 128, shape, np.int8)}
    return {first.name: random.standard_normal(shape, np.float32)}


def flags(arrays: Arrays, setting: Setting) -> list[object]:
    """For `cloister run`."""
    np.savez(setting.folder / "x.npz", allow_pickle=False, **arrays)
    return ["--input", setting.folder / "x.npz", "--output", setting.folder / "y.npz"]


def plan(sealed: Path, memory: object = "1GiB") -> Any:
    return json.loads(command("plan", sealed, "--memory", memory))


def check(name: str, found: Arrays, expected: Iterable[NDArray[Any]]) -> float:
    """The largest error, relative to each output's largest value. Over 1e-4, the run ends."""
    pairs = zip(found.values(), (array.astype(float) for array in expected), strict=True)
    error = float(
        np.max([np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in pairs])
    )
    if not error <= 1e-4:
        sys.exit(f"{name}: the answer is wrong by {error:.1e}")
    return error
