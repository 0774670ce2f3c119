"""A simulated service on loopback, for tests."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cloister._errors import BudgetError, Error, InputError, IntegrityError
from cloister._service import Service, connect

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from cloister._arrays import StrPath

_BY_EXIT_CODE = {2: InputError, 3: IntegrityError, 4: BudgetError}


@dataclass(frozen=True)
class Dev:
    """A running `cloister dev`."""

    url: str
    grpc: str
    """As host:port."""
    certificate: Path
    """For stock clients."""
    trust: Path
    metrics: str

    def connect(self) -> Service:
        """Attests it, as `cloister.connect` does."""
        return connect(self.url, self.trust)


@contextmanager
def dev(
    *models: StrPath,
    memory: str | int | None = None,
    threads: int = 1,
    labels: StrPath | None = None,
    preprocess: StrPath | None = None,
    dims: Mapping[str, int] | None = None,
) -> Iterator[Dev]:
    """Seals and serves `models` in a process of its own, and ends that with the block."""
    given = {"memory": memory, "threads": threads, "labels": labels, "preprocess": preprocess}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    flags += [f"--dim={name}={most}" for name, most in (dims or {}).items()]
    # Without this, a file in the current folder could stand in for the package.
    start = "import sys; sys.path = [*filter(None, sys.path)]; "
    start += "from cloister.__main__ import main; main()"
    line = [sys.executable, "-c", start, "dev", "--json", *flags, "--", *models]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            assert process.stdout is not None
            if not (first := process.stdout.readline()):
                failure = _BY_EXIT_CODE.get(process.wait(), Error)
                log.seek(0)
                raise failure(log.read().split("error: ", 1)[-1].strip())
            found = json.loads(first)
            yield Dev(
                found["url"],
                found["grpc"],
                Path(found["certificate"]),
                Path(found["trust"]),
                found["metrics"],
            )
        finally:
            process.terminate()
