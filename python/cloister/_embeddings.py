"""A server's embeddings. This module imports NumPy, and so is itself imported on first use."""

from __future__ import annotations

from typing import Any

import numpy as np

from cloister._answers import Answer


class AnswerArray(np.ndarray[Any, np.dtype[Any]], Answer):
    """An array with the attributes of an answer. What is computed from it is a plain array."""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: Any = False, /) -> Any:
        plain = array.view(np.ndarray)
        return plain[()] if plain.ndim == 0 else plain
