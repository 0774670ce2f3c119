"""The files that every guide may name.

| file       | content                                                                         |
|------------|---------------------------------------------------------------------------------|
| net.onnx   | a trainable classifier: `input` [batch, 3, 224, 224] to `logits` [batch, 3].    |
|            | Its layers are `conv1`, `layer4` and `fc`                                       |
| labels.txt | its labels: bird, cat and dog                                                   |
| photo.jpg  | a photo                                                                         |
| photos/    | a folder of eight photos for each label                                         |
| houses.csv | a table with the columns area, rooms and price                                  |
"""

from pathlib import Path

import models
import numpy as np
from models import node, noise
from PIL import Image

LABELS = ["bird", "cat", "dog"]


def classifier(path, seed=0):
    shapes = {
        "conv1.weight": (8, 3, 8, 8),
        "layer4.weight": (16, 8, 3, 3),
        "fc.weight": (len(LABELS), 16),
        "fc.bias": (len(LABELS),),
    }
    nodes = [
        node("Conv", ["input", "conv1.weight"], ["a"], "conv1", strides=[8, 8]),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "layer4.weight"], ["c"], "layer4", strides=[2, 2]),
        node("Relu", ["c"], ["d"]),
        node("GlobalAveragePool", ["d"], ["e"]),
        node("Flatten", ["e"], ["f"]),
        node("Gemm", ["f", "fc.weight", "fc.bias"], ["logits"], "fc", transB=1),
    ]
    weights = {name: noise(*shape, seed=seed) / 8 for name, shape in shapes.items()}
    return models.save(path, nodes, {"input": ["batch", 3, 224, 224]}, weights, ["logits"])


def photo(path, colour=0, seed=0):
    """Noise in which one of red, green and blue is the brightest."""
    pixels = np.random.default_rng(seed).integers(0, 128, (48, 64, 3), np.uint8)
    pixels[..., colour] += 127
    Image.fromarray(pixels).save(path)


def write():
    classifier("net.onnx")
    Path("labels.txt").write_text("".join(f"{label}\n" for label in LABELS))
    photo("photo.jpg")
    for colour, label in enumerate(LABELS):
        Path("photos", label).mkdir(parents=True)
        for n in range(8):
            photo(f"photos/{label}/{n}.jpg", colour, seed=n + 1)
    rows = [f"{40 + 7 * n},{1 + n % 5},{100.5 + 20 * n}\n" for n in range(20)]
    Path("houses.csv").write_text("".join(["area,rooms,price\n", *rows]))
