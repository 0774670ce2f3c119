"""What a server's answer says about itself."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from cloister import _native

_T = TypeVar("_T")
_A = TypeVar("_A", bound="Answer")


class Answer:
    """The attributes that a server's answer has, whether it is a dict, a list, an array or a token.

    `version` is that of the model that gave it. After `connect(receipts=True)`, `receipt` is the
    server's signed statement of that, which of a generation only the last token has.
    """

    version: int | None = None
    receipt: bytes | None = None
    _record: _native.Record | None = None

    @cached_property
    def transcript(self) -> str | None:
        """The receipt together with the tensors or tokens that it covers, as JSON."""
        return self._record.transcript() if self._record else None

    def __getstate__(self) -> dict[str, object]:
        return {"version": self.version, "receipt": self.receipt, "transcript": self.transcript}


class AnswerDict(dict[str, "NDArray[Any]"], Answer):
    """Arrays by name."""


class AnswerList(list[_T], Answer):
    """Classes, entities, ranks or boxes."""


def recorded(answer: _A, record: _native.Record) -> _A:
    answer.version, answer.receipt = record.version(), record.receipt()
    if answer.receipt:
        answer._record = record
    return answer
