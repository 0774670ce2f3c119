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
    """The result of `cloister job check`. `str()` gives the explanation as text."""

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
    """How far a job has come, as one party sees it."""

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
    """How one of a job's programs ended."""

    program: str
    outcome: str
    """exited, trapped, out-of-time or unrunnable."""
    code: int | None
    detail: str
    seconds: float
    compile_seconds: float


class Party:
    """A party's session with one attested instance. `connect` creates it."""

    def __init__(self, native: _native.Party) -> None:
        self._native = native
        self.name, self.instance, self.simulated = native.facts()

    def put(
        self, path: str, source: bytes | bytearray | memoryview | StrPath, *, partial: bool = False
    ) -> None:
        """Uploads bytes, a file or a folder. Repeating a call that was cut off resumes it.

        A folder is declared complete at the end, unless it is `partial`.
        """
        if isinstance(source, (str, os.PathLike)):
            self._native.put_files([(path, source)], not partial)
        elif isinstance(source, (bytes, bytearray, memoryview)):
            self._native.put(path, bytes(source))
        else:
            raise InputError(f"give bytes or the path of a file, not {type(source).__name__}")

    def complete(self, folder: str = "/") -> None:
        """Declares that this party has uploaded all of its files at or below `folder`."""
        self._native.complete(folder)

    def get(self, path: str) -> bytes:
        """Returns the content of a file in the job."""
        return self._native.get(path)

    def save(self, path: str, to: StrPath) -> None:
        """Downloads a file, or all readable files below `path` if it ends in a slash."""
        self._native.save(path, to)

    def files(self, folder: str = "/") -> dict[str, int]:
        """Returns the size in bytes of each file below `folder` that this party may read."""
        entries = json.loads(self._native.entries(folder.removesuffix("/") + "/"))
        return {entry["path"]: entry["bytes"] for entry in entries}

    def start(self, name: str | None = None) -> None:
        """Starts a program or a pipeline. It needs no name if this party may run only one."""
        self._native.start(name)

    def run(self, name: str | None = None, *, check: bool = True) -> list[Exit]:
        """Starts a program or a pipeline, waits, and returns the exits that this party may read.

        With `check`, a program that has failed raises `ProgramError`.
        """
        name = self._native.start(name)
        self.wait()
        return _exits(self._native.reports(name), check)

    def wait(self, timeout: float | None = None) -> Status:
        """Waits until the job has run, whoever starts it. `timeout` is in seconds."""
        check_finite(timeout=timeout)
        if (status := self._native.wait(timeout)) is None:
            raise NetworkError(f"the job has not run within {timeout} s")
        return Status(**json.loads(status))

    def status(self) -> Status:
        """Returns whether the job has run, and which inputs are missing."""
        return Status(**json.loads(self._native.status()))

    def stop(self) -> None:
        """Stops the instance for everyone, if the policy allows this party to."""
        self._native.stop()


def connect(
    url: str,
    policy: StrPath = "policy.toml",
    identity: StrPath = "owner.identity",
    *,
    trust: StrPath | None = None,
    instance: str | None = None,
) -> Party:
    """Attests the instance against your copy of the policy, and returns only if it passes."""
    party = Party(_native.Party(url, policy, identity, trust, instance))
    if party.simulated:
        warnings.warn(_native.SIMULATION_WARNING, SimulationWarning, stacklevel=2)
    return party


def identity(path: StrPath = "owner.identity") -> str:
    """Returns the public key that names you in a policy. Creates the file if there is none."""
    return _native.job_identity(path)


def check(policy: StrPath = "policy.toml") -> Check:
    """Validates a policy, and explains who can learn what under it."""
    fields, text = _native.job_check(policy)
    return Check(**json.loads(fields), text=text)


def run_local(
    folder: StrPath, name: str | None = None, *, policy: StrPath = "policy.toml", check: bool = True
) -> list[Exit]:
    """Does what `cloister job run --local` does."""
    return _exits(_native.job_rehearse(policy, folder, name), check)


def seal(file: StrPath, output: StrPath | None = None, *, key: StrPath | None = None) -> Path:
    """Encrypts any file, and returns the sealed file's path. Creates its key if there is none."""
    return Path(_native.job_seal(file, output, key))


def unseal(sealed: StrPath, output: StrPath, *, key: StrPath | None = None) -> None:
    """Decrypts a file that `seal` wrote."""
    _native.job_unseal(sealed, output, key)


@contextmanager
def dev(policy: StrPath = "policy.toml") -> Iterator[str]:
    """Runs a simulated instance on loopback for the `with` block, and yields its URL."""
    with serving("job", "serve", *SIMULATED, "--", policy) as found:
        yield found["url"]


def _exits(text: str, check: bool) -> list[Exit]:
    exits = [Exit(**fields) for fields in json.loads(text)]
    for failed in (each for each in exits if check and each.code != 0):
        how = failed.outcome if failed.code is None else f"exit code {failed.code}"
        words = f"Its standard error is in /run/{failed.program}/stderr"
        raise ProgramError(
            "\n".join(filter(None, [f"{failed.program} has failed ({how})", failed.detail, words]))
        )
    return exits
