"""The `cloister` command, in a process of its own."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cloister._errors import BudgetError, Error, InputError, IntegrityError

if TYPE_CHECKING:
    from collections.abc import Iterator

    from cloister._arrays import StrPath

_BY_EXIT_CODE = {2: InputError, 3: IntegrityError, 4: BudgetError}
# Without the first part, a file in the current folder could stand in for the package.
_START = (
    "import sys; sys.path = [*filter(None, sys.path)]; from cloister.__main__ import main; main()"
)
COMMAND = [sys.executable, "-c", _START]
SIMULATED = ["--platform=simulated", "--listen=127.0.0.1:0"]


@contextmanager
def serving(*arguments: StrPath) -> Iterator[Any]:
    """Runs a serving command for the `with` block, and yields its first line of JSON."""
    line = [*COMMAND, "--json", *arguments]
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
            yield json.loads(first)
        finally:
            process.terminate()
