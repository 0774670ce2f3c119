"""Sealing models, and running them on this machine."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from cloister import _native
from cloister._arrays import pack, unpack
from cloister._boxes import OVERLAP, THRESHOLD, Box, parse_boxes, thresholds
from cloister._errors import InputError
from cloister._metadata import Metadata, parse_metadata

if TYPE_CHECKING:
    from cloister._arrays import Input, Inputs, Outputs, StrPath


def seal(
    model: StrPath,
    output: StrPath | None = None,
    *,
    key: StrPath | None = None,
    weights: StrPath | None = None,
    labels: StrPath | None = None,
    preprocess: StrPath | None = None,
    dims: Mapping[str, int] | None = None,
    cipher: str = "aegis-128l",
) -> Path:
    """Encrypts a model, and returns the path of the sealed file.

    The arguments are those of `cloister seal`; `dims` gives the maximum length of dynamic
    dimensions. The key is made beside the sealed file if there is none, and is never overwritten.
    """
    bounds = [(name, _count(f"dims[{name!r}]", most)) for name, most in (dims or {}).items()]
    return Path(_native.seal(model, (output, key, cipher), (weights, labels, preprocess), bounds))


class Model:
    """A sealed model that runs in this process, within a memory budget.

    `memory` is a number of bytes or a size such as "16MiB"; the default is 1 GiB, of which a model
    takes only what it can use. `threads` is the most threads to compute on, and changes no result.
    Calls from several threads take turns, and release the GIL while they wait and run.
    """

    def __init__(
        self,
        path: StrPath,
        memory: str | int | None = None,
        threads: int = 1,
        *,
        key: StrPath | None = None,
    ) -> None:
        budget = None if memory is None else str(memory)
        self._native = _native.Model(path, key, budget, _count("threads", threads))
        self.metadata: Metadata = parse_metadata(self._native.metadata())

    def run(self, inputs: Inputs, *, preprocess: StrPath | None = None) -> Outputs:
        """Returns the outputs by name, in graph order.

        Each input is an array, or the path of a .npy, .npz, JPEG or PNG file. `preprocess`
        is a preset or a file that says how to prepare photos, if the model does not.
        """
        return unpack(self._native.run(pack(inputs), (None, preprocess)))

    def detect(
        self,
        image: Input,
        threshold: float = THRESHOLD,
        overlap: float = OVERLAP,
        *,
        preprocess: StrPath | None = None,
    ) -> list[Box]:
        """Returns the boxes that a YOLO model finds in one photo or array, best first.

        A box is kept if its probability is above `threshold`, and its intersection over union
        with each better box of its class is at most `overlap`.
        """
        inputs = {info.name: image for info in self.metadata.inputs[:1]}
        return parse_boxes(
            self._native.run(pack(inputs), (thresholds(threshold, overlap), preprocess))
        )

    def __repr__(self) -> str:
        return f"<cloister.Model {self.metadata.name!r}>"


def _count(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or not 0 < value < 2**63:
        raise InputError(f"{name} must be a positive integer, not {value!r}")
    return value
