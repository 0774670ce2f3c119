"""What a model says about itself."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A length that may vary is None.

    If it is quantized, an element stands for `(element - zero_point) * scale`.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    scale: float | None = None
    zero_point: int | None = None


@dataclass(frozen=True)
class Metadata:
    """A model's inputs and outputs in graph order, and what was sealed with it.

    `context` is the most tokens in a prompt and its answer, if it is a language model.
    `columns` names the columns that it takes from a table, if they were sealed with it.
    `identity` is the digest of the files that it was sealed from.
    """

    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    labels: tuple[str, ...]
    preprocess: dict[str, Any] | None
    context: int | None = None
    columns: tuple[str, ...] = ()
    identity: str | None = field(default=None, compare=False)


def parse_metadata(text: str) -> Metadata:
    fields = json.loads(text)
    quantization = fields["parameters"].get("quantization", {})
    table = fields["parameters"].get("table", {})
    texts = table.get("text_tensors", ())
    return Metadata(
        name=fields["name"],
        inputs=tuple(_tensor_info(port, quantization, texts) for port in fields["inputs"]),
        outputs=tuple(_tensor_info(port, quantization, texts) for port in fields["outputs"]),
        labels=tuple(fields["parameters"].get("labels", ())),
        preprocess=fields["parameters"].get("preprocess"),
        context=fields["parameters"].get("language", {}).get("context"),
        columns=tuple(column["name"] for column in table.get("columns", ())),
        identity=fields["parameters"].get("origin", {}).get("identity"),
    )


def _tensor_info(
    fields: dict[str, Any], quantization: dict[str, Any], texts: list[str]
) -> TensorInfo:
    dtype = fields["datatype"].replace("FP", "float").replace("BF", "bfloat").lower()
    dtype = "str" if fields["name"] in texts else dtype
    shape = tuple(None if length < 0 else length for length in fields["shape"])
    return TensorInfo(fields["name"], dtype, shape, **quantization.get(fields["name"], {}))
