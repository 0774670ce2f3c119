"""Writes networks of the wider set, with seeded random weights: FOLDER NAME..."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import transformers as hf
from networks import calibrate
from torch import Tensor, nn

TOKENS = 128
WHISPER_TINY = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6}


class Encoder(nn.Module):
    """A model of `transformers` with one input, and its last hidden state as the output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


def tokens() -> Tensor:
    return torch.randint(1000, (1, TOKENS))


# Each with an example of its input. The speech models get 30 and 2 seconds of sound.
ENCODERS: dict[str, Callable[[], tuple[Any, Tensor]]] = {
    "DistilBERT": lambda: (hf.DistilBertModel(hf.DistilBertConfig()), tokens()),
    "MobileBERT": lambda: (hf.MobileBertModel(hf.MobileBertConfig()), tokens()),
    "ELECTRA-small": lambda: (hf.ElectraModel(hf.ElectraConfig()), tokens()),
    "T5-small": lambda: (hf.T5EncoderModel(hf.T5Config()), tokens()),
    "Whisper-tiny": lambda: (
        hf.WhisperModel(hf.WhisperConfig(**WHISPER_TINY)).encoder,
        torch.randn(1, 80, 3000),
    ),
    "wav2vec2-base": lambda: (hf.Wav2Vec2Model(hf.Wav2Vec2Config()), torch.randn(1, 32000)),
}


def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    network: nn.Module
    if name in ENCODERS:
        model, x = ENCODERS[name]()
        network = Encoder(model)
    else:
        network = timm.create_model(name, exportable=True)
        x = torch.randn(1, *timm.data.resolve_model_data_config(network)["input_size"])
        calibrate(network, x.shape[-1])
    unfinished = path.with_suffix(".partial")
    with torch.no_grad():
        # Some heads and layer scales start at or near zero, which would hide wrong answers.
        for parameter in network.parameters():
            if parameter.min() == parameter.max():
                parameter += 0.05 * torch.randn_like(parameter)
        torch.onnx.export(network.eval(), (x,), unfinished, input_names=["input"], dynamo=False)
    unfinished.rename(path)


def main(folder: str, *names: str) -> None:
    warnings.simplefilter("ignore")
    for name in names:
        export(name, Path(folder, f"{name}.onnx"))


if __name__ == "__main__":
    main(*sys.argv[1:])
