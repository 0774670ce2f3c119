"""Argument checks, whose errors name the argument."""

from __future__ import annotations

import math
import numbers
import re
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cloister._errors import InputError

if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


def texts(given: str | int | Sequence[str | int]) -> list[str]:
    return [str(each) for each in ([given] if isinstance(given, (str, int)) else given)]


def check_whole(least: int, **given: object) -> None:
    for name, value in given.items():
        if value is not None and not (
            isinstance(value, numbers.Integral) and least <= int(value) < 1 << 64
        ):
            raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")


def check_finite(**given: object) -> None:
    for name, value in given.items():
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise InputError(f"{name} must be a finite number, not {value!r}")


@contextmanager
def naming_options() -> Iterator[None]:
    """Names the keyword whose value the bindings could not convert."""
    try:
        yield
    except TypeError as error:
        if not (found := re.search(r"failed to extract field \w+\.(\w+)", str(error))):
            raise
        raise InputError(f"{found[1]} is of the wrong type: {error.__cause__}") from None
