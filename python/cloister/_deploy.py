"""Handing sealed models to the key service."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cloister import _native
from cloister._arguments import check_finite, check_whole, naming_options, texts
from cloister._errors import SimulationWarning

if TYPE_CHECKING:
    from collections.abc import Sequence

    from cloister._arrays import StrPath


@dataclass(frozen=True)
class Deployment:
    """The service and the version that `deploy` has created."""

    service: str
    """The ID that servers are started with."""
    version: int


def deploy(
    service: str,
    *models: StrPath,
    trust: StrPath = "trust.toml",
    identity: StrPath | None = None,
    key: StrPath | None = None,
    public: bool = False,
    names: Sequence[str] | None = None,
    measurements: Sequence[str] = (),
    certificate_age: float | None = None,
    keep: int = 0,
    overlap: bool = False,
    drop: Sequence[str] = (),
    recover: bool = False,
    clients: Sequence[str] = (),
    audit: bool | None = None,
    wait: float | None = 30.0,
    forget_earlier: bool = False,
) -> Deployment:
    """Does what `cloister deploy` does. A model is a path, or `"NAME=PATH"`.

    `certificate_age` and `wait` are in seconds. With `wait=None`, running servers are not asked
    whether they have the files. `audit=None` leaves the audit log as it is.
    """
    check_whole(0, keep=keep)
    check_finite(certificate_age=certificate_age, wait=wait)
    names = None if names is None else texts(names)
    files: dict[str, object] = {"trust": trust, "identity": identity, "key": key}
    terms = {"public": public, "names": names, "certificate_age": certificate_age, "keep": keep}
    options = {**files, **terms, "measurements": texts(measurements), "overlap": overlap}
    options |= {"drop": texts(drop), "recover": recover, "clients": texts(clients)}
    options |= {"audit": audit, "wait": wait, "forget_earlier": forget_earlier}
    with naming_options():
        name, version, is_simulated, remarks = _native.deploy(service, list(models), options)
    if is_simulated:
        warnings.warn(_native.SIMULATION_WARNING, SimulationWarning, stacklevel=2)
    for remark in remarks:
        warnings.warn(remark, stacklevel=2)
    return Deployment(name, version)
