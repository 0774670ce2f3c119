"""Trained transformers from the model hub as ONNX files."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

MINILM = "Xenova/all-MiniLM-L6-v2"
PUBLISHED = {"minilm": "onnx/model.onnx", "minilm-int8": "onnx/model_quantized.onnx"}
# These have only PyTorch weights on the hub, and Optimum exports them for a task.
EXPORTED = {
    "vit-base": ("google/vit-base-patch16-224", "image-classification"),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation"),
    "detr": ("facebook/detr-resnet-50", "object-detection"),
}


def fetch(folder: Path, name: str) -> Path:
    if name in PUBLISHED:
        return Path(hf_hub_download(MINILM, PUBLISHED[name]))
    if not (folder / name).exists():
        (repository, task), unfinished = EXPORTED[name], folder / f"{name}.partial"
        export = [sys.executable, "-m", "optimum.exporters.onnx", "--model", repository]
        subprocess.run([*export, "--task", task, unfinished], check=True, stdout=sys.stderr)
        unfinished.rename(folder / name)
    return folder / name / "model.onnx"
