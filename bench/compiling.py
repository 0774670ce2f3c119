"""What compiling each Wasm module takes, beside the bound that an instance works out for it."""

import argparse
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import guests
from measure import MIB, peak_of_process, role

import cloister

UNITS = {"KiB": 1 << 10, "MiB": MIB}


@contextmanager
def party(module: Path, limit: int) -> Iterator[tuple[cloister.jobs.Party, int]]:
    """Of an instance whose compiler has `limit` bytes and next to nothing else; and its process."""
    with tempfile.TemporaryDirectory() as folder:
        identity, policy = Path(folder, "me.identity"), Path(folder, "policy.toml")
        policy.write_text(f"""version = 1
name = "compiling"
limits = {{ memory = "64KiB", compile_memory = "{limit}", cpu = "1s", lifetime = "1day" }}
programs.it.sha256 = "{guests.digest(module)}"
[parties.me]
key = "{cloister.jobs.identity(identity)}"
write = ["/programs/"]
read = ["/run/"]
run = ["it"]
quota = "64MiB"
[enclave]
{(guests.HERE / "trust.toml").read_text()}""")
        with role("job", "serve", policy) as served:
            yield cloister.jobs.connect(served.url, policy, identity), served.pid


def measure(module: Path, limit: int = 0) -> tuple[float, float]:
    """In MiB: what the peak rose by, less the stored file; and the bound."""
    with party(module, limit) as (me, pid):
        before = peak_of_process(pid) + module.stat().st_size / MIB
        try:
            me.put("/programs/it.wasm", module)
        except cloister.BudgetError as refusal:
            ((number, unit),) = re.findall(r'at least "(\d+)(\w+)"', str(refusal))
        else:
            me.run(check=False)
            return peak_of_process(pid) - before, limit / MIB
    return measure(module, int(number) * UNITS[unit])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", type=Path, nargs="+", help="they need not be able to run")
    warnings.simplefilter("ignore", cloister.SimulationWarning)
    print("| MiB | module | compiling | bound |\n|---|---|---|---|")
    for module in parser.parse_args().modules:
        used, bound = measure(module)
        size = module.stat().st_size / MIB
        print(f"| {module.name} | {size:.1f} | {used:.0f} | {bound:.0f} |", flush=True)


if __name__ == "__main__":
    main()
