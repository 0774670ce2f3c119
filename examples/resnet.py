"""Fetches a trained ResNet from the model hub and writes it as ONNX, without PyTorch.

    python examples/resnet.py FOLDER [resnet50|resnet18]

FOLDER gets NAME.onnx, labels.json, NAME-preprocess.json and cat.png.
"""

import argparse
import importlib.metadata
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

# Each model's repository, and the file in it that describes its preprocessing.
SOURCES = {
    "resnet50": ("microsoft/resnet-50", "preprocessor_config.json"),
    "resnet18": ("timm/resnet18.a1_in1k", "config.json"),
}

Weights = dict[str, NDArray[np.float32]]


class ResNet:
    """The graph of a ResNet v1.5, whose depth and width follow from its weights' names."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.transformers = "classifier.1.weight" in weights

    def node(self, operator: str, name: str, inputs: list[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def unit(self, stage: int, block: int, part: int | None) -> tuple[str, str]:
        """The names of a convolution and its batch norm. Part None is the shortcut."""
        if self.transformers:
            base = f"resnet.encoder.stages.{stage}.layers.{block}."
            base += "shortcut" if part is None else f"layer.{part}"
            return f"{base}.convolution", f"{base}.normalization"
        base = f"layer{stage + 1}.{block}"
        if part is None:
            return f"{base}.downsample.0", f"{base}.downsample.1"
        return f"{base}.conv{part + 1}", f"{base}.bn{part + 1}"

    def size(self, unit: tuple[str, str]) -> int:
        """The side of a unit's kernel, or 0 if there is no such unit."""
        weight = self.weights.get(f"{unit[0]}.weight")
        return 0 if weight is None else int(weight.shape[-1])

    def convolve(self, x: str, name: str, unit: tuple[str, str], stride: int) -> str:
        pads, strides = [self.size(unit) // 2] * 4, [stride] * 2
        x = self.node("Conv", name, [x, f"{unit[0]}.weight"], pads=pads, strides=strides)
        statistics = [f"{unit[1]}.{s}" for s in ("weight", "bias", "running_mean", "running_var")]
        return self.node("BatchNormalization", f"{name}.bn", [x, *statistics])

    def block(self, x: str, stage: int, block: int) -> str:
        name, stride = f"layer{stage + 1}.{block}", 2 if stage > 0 and block == 0 else 1
        units = [unit for part in range(3) if self.size(unit := self.unit(stage, block, part))]
        strided = [self.size(unit) for unit in units].index(3)
        y = x
        for part, unit in enumerate(units):
            y = self.convolve(y, f"{name}.conv{part + 1}", unit, stride if part == strided else 1)
            if unit != units[-1]:
                y = self.node("Relu", f"{name}.relu{part + 1}", [y])
        if self.size(shortcut := self.unit(stage, block, None)):
            x = self.convolve(x, f"{name}.shortcut", shortcut, stride)
        return self.node("Relu", f"{name}.out", [self.node("Add", f"{name}.add", [y, x])])

    def build(self) -> onnx.ModelProto:
        stem, head = ("conv1", "bn1"), "fc"
        if self.transformers:
            base, head = "resnet.embedder.embedder", "classifier.1"
            stem = (f"{base}.convolution", f"{base}.normalization")
        x = self.node("Relu", "relu", [self.convolve("input", "conv1", stem, 2)])
        x = self.node("MaxPool", "maxpool", [x], kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
        for stage in range(4):
            block = 0
            while self.size(self.unit(stage, block, 0)):
                x, block = self.block(x, stage, block), block + 1
        x = self.node("Flatten", "flatten", [self.node("GlobalAveragePool", "avgpool", [x])])
        self.node("Gemm", "logits", [x, f"{head}.weight", f"{head}.bias"], transB=1)

        used = sorted({name for node in self.nodes for name in node.input} & self.weights.keys())
        graph = helper.make_graph(
            self.nodes,
            "resnet",
            [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, [1, 3, 224, 224])],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [1, 1000])],
            [numpy_helper.from_array(self.weights[name], name) for name in used],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def photo(name: str) -> Path:
    """One of the freely licensed photos that come with scikit-image."""
    package = importlib.metadata.distribution("scikit-image")
    return Path(str(package.locate_file(f"skimage/data/{name}")))


def fetch(folder: Path, name: str) -> Path:
    """Fills `folder` unless that is done already, and returns the path of the model."""
    model = folder / f"{name}.onnx"
    if model.exists():
        return model
    repository, preprocess = SOURCES[name]
    folder.mkdir(parents=True, exist_ok=True)
    weights = hf_hub_download(repository, "model.safetensors")
    shutil.copyfile(hf_hub_download(repository, preprocess), folder / f"{name}-preprocess.json")
    shutil.copyfile(hf_hub_download(SOURCES["resnet50"][0], "config.json"), folder / "labels.json")
    shutil.copyfile(photo("chelsea.png"), folder / "cat.png")
    # The model comes last and whole, since its presence says that all is done.
    partial = folder / f".{name}.{os.getpid()}"
    partial.write_bytes(ResNet(load_file(weights)).build().SerializeToString())
    return partial.replace(model)


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a trained ResNet as ONNX.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("name", nargs="?", default="resnet50", choices=SOURCES)
    arguments = parser.parse_args()
    try:
        fetch(arguments.folder, arguments.name)
    except OSError as error:
        sys.exit(f"cannot fetch {SOURCES[arguments.name][0]} from huggingface.co: {error}")


if __name__ == "__main__":
    main()
