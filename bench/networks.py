"""Writes a network with seeded random weights as torchvision and timm export it: NAME FILE."""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet


def unit(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1))


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(unit(width, width // 2, 1), unit(width // 2, width, 3))

    def forward(self, x: Tensor) -> Any:
        return x + self[1](self[0](x))


class Yolo(nn.Module):
    """The 75 convolutions of YOLOv3, up to its three heads."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList([unit(3, 32, 3)])
        for width, blocks in [(64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)]:
            residuals = [Residual(width) for _ in range(blocks)]
            self.stages.append(nn.Sequential(unit(width // 2, width, 3, 2), *residuals))
        self.necks, self.heads, self.routes = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for inputs, n in [(1024, 512), (768, 256), (384, 128)]:
            pairs = [layer for _ in range(2) for layer in (unit(n, 2 * n, 3), unit(2 * n, n, 1))]
            self.necks.append(nn.Sequential(unit(inputs, n, 1), *pairs))
            self.heads.append(nn.Sequential(unit(n, 2 * n, 3), nn.Conv2d(2 * n, 255, 1)))
            self.routes.append(nn.Sequential(unit(n, n // 2, 1), nn.Upsample(scale_factor=2)))

    def forward(self, x: Tensor) -> list[Tensor]:
        features, outputs = [], []
        for stage in self.stages:
            features.append(x := stage(x))
        for scale in range(3):
            if scale > 0:
                x = torch.cat([self.routes[scale - 1](x), features[-1 - scale]], 1)
            x = self.necks[scale](x)
            outputs.append(self.heads[scale](x))
        return outputs


# Each with the side of its input.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "AlexNet": (torchvision.models.alexnet, 224),
    "ResNet-101": (torchvision.models.resnet101, 224),
    "ResNet-152": (torchvision.models.resnet152, 224),
    "DenseNet-201": (torchvision.models.densenet201, 224),
    "ResNeXt-152": (partial(ResNet, Bottleneck, [3, 8, 36, 3], groups=32, width_per_group=4), 224),
    "Darknet-53": (partial(timm.create_model, "darknet53"), 256),
    "InceptionV3": (partial(torchvision.models.inception_v3, init_weights=False), 299),
    "VGG16": (torchvision.models.vgg16, 224),
    "YOLOv3": (Yolo, 608),
    "MobileNetV1": (partial(timm.create_model, "mobilenetv1_100"), 224),
    "EfficientNet-Lite0": (partial(timm.create_model, "efficientnet_lite0"), 224),
}


def calibrate(network: nn.Module, side: int) -> None:
    """With their first statistics, activations would overflow or sink into slow subnormals."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            nn.init.uniform_(module.weight, 0.3, 0.8)
            nn.init.uniform_(module.bias, 0.2, 0.8)
    with torch.no_grad():
        network.train()(torch.randn(2, 3, side, side))


def main(name: str, path: str) -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    make, side = NETWORKS[name]
    calibrate(network := make(), side)
    x, axes = torch.randn(1, 3, side, side), {"input": {0: "batch"}}
    torch.onnx.export(
        network.eval(), (x,), path, input_names=["input"], dynamic_axes=axes, dynamo=False
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
