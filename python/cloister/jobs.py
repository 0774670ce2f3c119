"""Jobs among parties who distrust each other."""

from __future__ import annotations

import json
import os
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cloister import _native
from cloister._arguments import check_finite
from cloister._errors import InputError, NetworkError, ProgramError, SimulationWarning
from cloister._process import SIMULATED, serving

if TYPE_CHECKING:
    from collections.abc import Iterator

    from cloister._arrays import StrPath

__all__ = [
    "Check",
    "Exit",
    "Party",
    "Status",
    "check",
    "connect",
    "dev",
    "identity",
    "run_local",
    "seal",
    "unseal",
]


@dataclass(frozen=True)
class Check:
    """What `cloister job check` says. As a string, it is in plain words."""

    name: str
    digest: str
    simulated: bool
    memory_bytes: int
    learns: dict[str, Any]
    warnings: list[str]
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Status:
    job: str
    party: str
    running: bool
    runs_done: int
    runs_left: int
    missing: list[str]
    """Files that the policy names and that are not there yet, and incomplete folders."""
    seconds_left: int


@dataclass(frozen=True)
class Exit:
    program: str
    outcome: str
    """exited, trapped, out-of-time or unrunnable."""
    code: int | None
    detail: str
    seconds: float
    compile_seconds: float


class Party:
    """One party's way to one attested instance. `connect` makes it."""

    def __init__(self, native: _native.Party) -> None:
        self._native = native
        self.name, self.instance, self.simulated = native.facts()

    def put(
        self, path: str, source: bytes | bytearray | memoryview | StrPath, *, partial: bool = False
    ) -> None:
        """Puts in bytes, a file or a folder. The same call resumes one that was cut off.

        A folder is declared complete at the end, unless it is `partial`.
        """
        if isinstance(source, (str, os.PathLike)):
            self._native.put_files([(path, source)], not partial)
        elif isinstance(source, (bytes, bytearray, memoryview)):
            self._native.put(path, bytes(source))
        else:
            raise InputError(f"give bytes or the path of a file, not {type(source).__name__}")

    def complete(self, folder: str = "/") -> None:
        """Says that this party has put in all that it has at or below `folder`."""
        self._native.complete(folder)

    def get(self, path: str) -> bytes:
        return self._native.get(path)

    def save(self, path: str, to: StrPath) -> None:
        """Saves a file; or if `path` ends in a slash, all below it that this party may read."""
        self._native.save(path, to)

    def files(self, folder: str = "/") -> dict[str, int]:
        """The bytes of each file below `folder` that this party may read."""
        entries = json.loads(self._native.entries(folder.removesuffix("/") + "/"))
        return {entry["path"]: entry["bytes"] for entry in entries}

    def start(self, name: str | None = None) -> None:
        """Starts a program or a pipeline. It needs no name if this party may run only one."""
        self._native.start(name)

    def run(self, name: str | None = None, *, check: bool = True) -> list[Exit]:
        """Also waits, and gives the exits that this party may read. A failure among them raises."""
        name = self._native.start(name)
        self.wait()
        return _exits(self._native.reports(name), check)

    def wait(self, timeout: float | None = None) -> Status:
        """Until the job has run, whoever starts it."""
        check_finite(timeout=timeout)
        if (status := self._native.wait(timeout)) is None:
            raise NetworkError(f"the job has not run within {timeout} s")
        return Status(**json.loads(status))

    def status(self) -> Status:
        return Status(**json.loads(self._native.status()))

    def stop(self) -> None:
        """Ends the instance for everyone."""
        self._native.stop()


def connect(
    url: str,
    policy: StrPath = "policy.toml",
    identity: StrPath = "owner.identity",
    *,
    trust: StrPath | None = None,
    instance: str | None = None,
) -> Party:
    """Attests the instance against your copy of the policy before it returns."""
    party = Party(_native.Party(url, policy, identity, trust, instance))
    if party.simulated:
        warnings.warn(_native.SIMULATION_WARNING, SimulationWarning, stacklevel=2)
    return party


def identity(path: StrPath = "owner.identity") -> str:
    """The key that names its holder in a policy. It makes the file if there is none."""
    return _native.job_identity(path)


def check(policy: StrPath = "policy.toml") -> Check:
    fields, text = _native.job_check(policy)
    return Check(**json.loads(fields), text=text)


def run_local(
    folder: StrPath, name: str | None = None, *, policy: StrPath = "policy.toml", check: bool = True
) -> list[Exit]:
    """Does what `cloister job run --local` does."""
    return _exits(_native.job_rehearse(policy, folder, name), check)


def seal(file: StrPath, output: StrPath | None = None, *, key: StrPath | None = None) -> Path:
    """Encrypts any file, and makes its key if there is none."""
    return Path(_native.job_seal(file, output, key))


def unseal(sealed: StrPath, output: StrPath, *, key: StrPath | None = None) -> None:
    _native.job_unseal(sealed, output, key)


@contextmanager
def dev(policy: StrPath = "policy.toml") -> Iterator[str]:
    """Yields the URL of a simulated instance on loopback, and ends that with the block."""
    with serving("job", "serve", *SIMULATED, "--", policy) as found:
        yield found["url"]


def _exits(text: str, check: bool) -> list[Exit]:
    exits = [Exit(**fields) for fields in json.loads(text)]
    for failed in (each for each in exits if check and each.code != 0):
        how = failed.outcome if failed.code is None else f"exit code {failed.code}"
        words = f"Its own words are in /run/{failed.program}/stderr"
        raise ProgramError(
            "\n".join(filter(None, [f"{failed.program} has failed ({how})", failed.detail, words]))
        )
    return exits
