"""Tiny stand-ins for the models that fine-tuning.md trains."""

from encoders import tiny_encoder
from language import tiny_llama


def fine_tuning():
    tiny_llama("SmolLM2-135M-Instruct")
    tiny_encoder("distilbert", ["LABEL_0", "LABEL_1"])
