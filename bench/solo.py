"""A job of one party and one program, for measuring."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import guests
from measure import role

import cloister

GUESTS = Path(__file__).parent / "guests"
LIMITS = 'memory = "1GiB"\nnative_memory = "1GiB"\nstorage = "80MiB"\nclock = "1ns"\nruns = 1000\n'


def terms(module: Path, args: Sequence[str], env: Mapping[str, str], key: str = "") -> str:
    """Without a key, it is a function."""
    variables = ", ".join(f"{json.dumps(name)} = {json.dumps(text)}" for name, text in env.items())
    return f"""version = 1
name = "solo"
[parties.me]
{f'key = "{key}"' if key else ""}
write = ["{"/" if key else "/in/"}"]
read = ["/"]
run = ["solo"]
quota = "256MiB"
[programs.solo]
sha256 = "{guests.digest(module)}"
args = {json.dumps(args)}
env = {{{variables}}}
read = ["/"]
write = ["/"]
native = ["infer"]
"""


class Solo:
    def __init__(self, party: cloister.jobs.Party) -> None:
        self.party = party

    def seconds(self) -> float:
        """Of one run, without compiling."""
        return self.party.run()[0].seconds

    def printed(self) -> bytes:
        return self.party.get("/run/solo/stdout")

    def figures(self) -> list[float]:
        """Those that a run prints."""
        self.party.run()
        return [float(word) for word in self.printed().split()]


@contextmanager
def job(
    module: Path, *args: str, files: Mapping[str, Path] = {}, env: Mapping[str, str] = {}
) -> Iterator[Solo]:
    with tempfile.TemporaryDirectory() as folder:
        identity, policy = Path(folder, "me.identity"), Path(folder, "policy.toml")
        text = terms(module, args, env, cloister.jobs.identity(identity))
        policy.write_text(
            f"{text}[limits]\n{LIMITS}[enclave]\n{(guests.HERE / 'trust.toml').read_text()}"
        )
        with role("job", "serve", policy) as served:
            party = cloister.jobs.connect(served.url, policy, identity)
            for path, file in {"/programs/solo.wasm": module, **files}.items():
                party.put(path, file)
            yield Solo(party)
