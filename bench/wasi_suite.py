"""Runs a folder of the wasi-testsuite's built preview 1 modules, each as a job."""

import argparse
import json
import sys
import warnings
from pathlib import Path

import solo

import cloister


def failure(module: Path) -> str | None:
    described = module.with_suffix(".json")
    wanted = json.loads(described.read_text()) if described.exists() else {}
    files = {"/": module.with_name(wanted["root"])} if "root" in wanted else {}
    with solo.job(module, *wanted.get("args", []), files=files, env=wanted.get("env", {})) as job:
        (done,) = job.party.run(check=False)
        if done.code == wanted.get("exit_code", 0) and wanted.get("stdout") in (
            None,
            job.printed().decode(),
        ):
            return None
        return f"{done.outcome} {done.code}: {job.party.get('/run/solo/stderr').decode().strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    warnings.simplefilter("ignore", cloister.SimulationWarning)
    modules = sorted(parser.parse_args().folder.rglob("*.wasm"))
    modules = [module for module in modules if module.read_bytes()[4:8] == b"\1\0\0\0"]
    failures = {module: why for module in modules if (why := failure(module))}
    for module, why in failures.items():
        print(f"{module.name}: {why}")
    print(f"{len(modules) - len(failures)} of {len(modules)} passed")
    sys.exit(bool(failures) or not modules)


if __name__ == "__main__":
    main()
