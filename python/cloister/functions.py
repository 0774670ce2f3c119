"""Jobs as functions that a service starts on demand."""

from __future__ import annotations

import json
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cloister import _native
from cloister._arguments import check_whole
from cloister._errors import SimulationWarning
from cloister._process import SIMULATED, serving

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence

    from cloister._arrays import StrPath

__all__ = ["Client", "Function", "Instance", "Started", "dev"]


@dataclass(frozen=True)
class Function:
    """A registered function."""

    function: str
    """NAME@DIGEST."""
    roles: list[str]
    publisher: str


@dataclass(frozen=True)
class Instance:
    """A running instance of a function."""

    id: str
    function: str
    url: str
    memory_bytes: int
    seconds_left: int


@dataclass(frozen=True)
class Started(Instance):
    """An instance that has been attested, under a policy that has been checked."""

    policy: Path
    digest: str
    instance: str
    simulated: bool


class Client:
    """A user of a function service, which it does not trust."""

    def __init__(self, url: str, identity: StrPath = "owner.identity") -> None:
        self._native = _native.Functions(url, identity)

    def register(self, function: StrPath, files: Mapping[str, StrPath] | None = None) -> str:
        """Registers a function, and returns its ID.

        A pinned file that is not in `files` is looked for beside the function.
        """
        return self._native.register(function, [*(files or {}).items()])

    def functions(self) -> list[Function]:
        """Lists the registered functions."""
        return [Function(**fields) for fields in json.loads(self._native.functions())]

    def remove(self, function: str) -> None:
        """Removes one of your functions. Its instances keep running."""
        self._native.remove(function)

    def start(
        self,
        function: StrPath,
        parties: Mapping[str, str],
        *,
        lifetime: int | None = None,
        trust: StrPath = "trust.toml",
        output: StrPath = "policy.toml",
    ) -> Started:
        """Starts an instance, checks its policy, attests it, and saves the policy to `output`.

        `function` is a file or an ID. `parties` maps each role to a public key or to "me".
        `lifetime` is in seconds.
        """
        check_whole(1, lifetime=lifetime)
        text = self._native.start(str(function), [*parties.items()], lifetime, trust, output)
        started = Started(**{**json.loads(text), "policy": Path(output)})
        if started.simulated:
            warnings.warn(_native.SIMULATION_WARNING, SimulationWarning, stacklevel=2)
        return started

    def instances(self) -> list[Instance]:
        """Lists the instances that this user has started, or is a party to."""
        return [Instance(**fields) for fields in json.loads(self._native.instances())]

    def stop(self, instance: Instance | str) -> None:
        """Stops an instance, given as an object or by its ID."""
        self._native.stop(instance if isinstance(instance, str) else instance.id)


@contextmanager
def dev(
    registry: StrPath, *, publishers: Sequence[str], users: Sequence[str] = ()
) -> Iterator[str]:
    """Runs a simulated function service on loopback for the `with` block, and yields its URL."""
    flags = [*(f"--publisher={key}" for key in publishers), *(f"--user={key}" for key in users)]
    with serving("functions", "serve", *SIMULATED, f"--registry={registry}", *flags) as found:
        yield found["url"]
