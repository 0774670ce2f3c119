"""Samples for the pages on models and services."""

import onnx
from models import node, save
from product import self_signed

from manual.samples import classifier


def services():
    for seed, name in enumerate(["risk", "risk-v2", "scan"], start=1):
        classifier(f"{name}.onnx", seed)
    self_signed("bob.pem")


def models():
    """A detector that ends in non-maximum suppression."""
    nodes = [
        node("Relu", ["corners"], ["boxes"]),
        node("Sigmoid", ["logits"], ["scores"]),
        node("NonMaxSuppression", ["boxes", "scores"], ["y"]),
    ]
    save("detector.onnx", nodes, {"corners": [1, 5, 4], "logits": [1, 1, 5]})
    onnx.shape_inference.infer_shapes_path("detector.onnx")
