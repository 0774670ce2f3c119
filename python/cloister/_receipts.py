"""Checking a receipt offline."""

from __future__ import annotations

import json
import warnings
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from cloister import _native
from cloister._errors import InputError, SimulationWarning

if TYPE_CHECKING:
    from cloister._arrays import StrPath


@dataclass(frozen=True)
class Receipt:
    """What a server has signed about one request. The fields are those of `cloister receipt`."""

    id: str
    time: str
    service: str
    deployment: int
    model: str
    version: int
    identity: str | None
    quantized: str | None
    training: dict[str, Any] | None
    measurement: str
    simulated: bool
    caller: str
    role: str


def check_receipt(
    receipt: bytes | str, trust: StrPath = "trust.toml", *, service: str | None = None
) -> list[Receipt]:
    """Verifies an answer's `receipt`, or its `transcript`, whose content is then compared too.

    It returns an entry for each request that the answer took, and needs no network.
    """
    if not isinstance(receipt, bytes | str):
        raise InputError("give an answer's receipt or transcript, after connect(receipts=True)")
    data = receipt.encode() if isinstance(receipt, str) else receipt
    stated = json.loads(_native.check_receipt(data, trust, service))
    checked = [Receipt(*(each[field.name] for field in fields(Receipt))) for each in stated]
    if any(each.simulated for each in checked):
        warnings.warn(_native.SIMULATION_WARNING, SimulationWarning, stacklevel=2)
    return checked
