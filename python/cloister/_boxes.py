"""What a detector finds."""

from __future__ import annotations

import json
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

from cloister._errors import InputError

if TYPE_CHECKING:
    from cloister._native import Answer

THRESHOLD = 0.25
OVERLAP = 0.45


@dataclass(frozen=True)
class Box:
    """An object's class and place, in pixels of the photo, or of the array if one was given."""

    index: int
    label: str
    probability: float
    left: float
    top: float
    right: float
    bottom: float


def thresholds(threshold: float, overlap: float) -> tuple[float, float]:
    if not all(isinstance(share, Real) for share in (threshold, overlap)):
        raise InputError("the threshold and the overlap must be numbers from 0 to 1")
    return threshold, overlap


def parse_boxes(answer: Answer) -> list[Box]:
    batch = json.loads(answer[1])
    if len(batch) != 1:
        raise InputError(f"detect takes one image, not a batch of {len(batch)}")
    return [Box(**fields) for fields in batch[0]]
