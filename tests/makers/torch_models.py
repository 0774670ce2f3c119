"""Networks for other tasks than classifying, each with the shapes of two inputs."""

import timm
import torch
import torchvision
from torch import nn
from torch.nn import functional

UNTRAINED = {"weights": None, "weights_backbone": None, "num_classes": 5}


class Calling(nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, x):
        return self.call(self.network, x)


def segmenter(name):
    return Calling(torchvision.models.get_model(name, **UNTRAINED), lambda net, x: net(x)["out"])


def detector(name):
    """Up to its best candidates: what follows has a size that depends on the photo."""

    def call(network, x):
        heads = network.head(list(network.backbone(x).values()))
        scores, places = heads["cls_logits"].amax(-1).topk(10)
        return scores, heads["bbox_regression"].gather(1, places[..., None].expand(-1, -1, 4))

    return Calling(torchvision.models.get_model(name, **UNTRAINED), call)


def unet():
    parts = nn.ModuleList(
        [
            nn.Sequential(
                nn.Conv2d(3, 20, 3, padding=1, padding_mode="reflect"),
                nn.InstanceNorm2d(20),
                nn.PReLU(20),
            ),
            nn.Sequential(
                nn.MaxPool2d(2), nn.Conv2d(20, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.GELU()
            ),
            nn.Sequential(
                nn.ConvTranspose2d(32, 24, 2, 2), nn.ConvTranspose2d(24, 12, 3, 2, 1, 1, groups=3)
            ),
            nn.Sequential(nn.ConvTranspose2d(32, 8, 4, 2, 1), nn.PixelShuffle(2)),
        ]
    )

    def call(parts, x):
        skip = parts[0](x)
        y = parts[3](torch.cat([skip, parts[2](parts[1](skip))], 1))
        y[:, 0, ::2] = y[:, 1, 1::2] * 2
        return functional.interpolate(y, scale_factor=0.75, mode="bicubic"), y.softmax(1)

    return Calling(parts, call)


def audio():
    parts = nn.Sequential(
        nn.Conv1d(2, 24, 9, 4, 4),
        nn.Mish(),
        nn.Conv1d(24, 24, 3, dilation=2, groups=24),
        nn.AvgPool1d(2),
        nn.ConvTranspose1d(24, 6, 5, 2),
    )
    return Calling(
        parts,
        lambda parts, x: torch.einsum(
            "bct,bdt->bcd", parts(x).cumsum(-1), x[..., :1].expand(-1, -1, parts(x).shape[-1])
        ),
    )


IMAGES = [(2, 3, 64, 64), (1, 3, 96, 72)]
FIXED = [(2, 3, 224, 224), (1, 3, 224, 224)]

NETWORKS = {
    "deeplabv3": (lambda: segmenter("deeplabv3_mobilenet_v3_large"), IMAGES),
    "lraspp": (lambda: segmenter("lraspp_mobilenet_v3_large"), IMAGES),
    "unet": (unet, IMAGES),
    "ssdlite": (lambda: detector("ssdlite320_mobilenet_v3_large"), FIXED),
    "retinanet": (lambda: detector("retinanet_resnet50_fpn"), IMAGES),
    "vit": (lambda: timm.create_model("vit_tiny_patch16_224", depth=2), FIXED),
    "swin": (lambda: timm.create_model("swin_tiny_patch4_window7_224", depths=(2, 2, 1, 1)), FIXED),
    "audio": (audio, [(2, 2, 400), (1, 2, 1001)]),
}


def export(name, path, dynamo):
    """Returns the shapes of inputs to try."""
    torch.manual_seed(0)
    make, shapes = NETWORKS[name]
    network = make()
    # With their first statistics, the outputs would vanish and compare as equal.
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum, module.eps = 1.0, 0.1
    with torch.no_grad():
        network.train()(torch.randn(4, *shapes[0][1:]))
    axes = {
        axis: f"n{axis}"
        for axis, lens in enumerate(zip(*shapes, strict=True))
        if len(set(lens)) > 1
    }
    dynamic = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(
        network.eval(), (torch.randn(shapes[0]),), path, input_names=["x"], dynamo=dynamo, **dynamic
    )
    return shapes
