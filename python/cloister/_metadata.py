"""What a model says about itself."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A length that may vary is None."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Metadata:
    """A model's inputs and outputs in graph order, and what was sealed with it."""

    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    labels: tuple[str, ...]
    preprocess: dict[str, Any] | None


def parse_metadata(text: str) -> Metadata:
    fields = json.loads(text)
    return Metadata(
        name=fields["name"],
        inputs=tuple(map(_tensor_info, fields["inputs"])),
        outputs=tuple(map(_tensor_info, fields["outputs"])),
        labels=tuple(fields["parameters"].get("labels", ())),
        preprocess=fields["parameters"].get("preprocess"),
    )


def _tensor_info(fields: dict[str, Any]) -> TensorInfo:
    dtype = fields["datatype"].replace("FP", "float").replace("BF", "bfloat").lower()
    shape = tuple(None if length < 0 else length for length in fields["shape"])
    return TensorInfo(fields["name"], dtype, shape)
