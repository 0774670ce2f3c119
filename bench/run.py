"""Measures, and writes the tables and plots of docs/performance.md."""

import argparse
import importlib
import os
import re
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import agreement
import auditing
import balancing
import confidential
import crowd
import descriptions
import interruptions
import large
import learning
import mirroring
import overload
import paging
import peers
import planning
import recurrent
import sandbox
import scaling
import serving
import speed
from measure import Setting, Tables, kernels
from publishing import DOCS, publish, table

import cloister


def later(module: str, function: str) -> Callable[[Setting], Tables]:
    return lambda setting: getattr(importlib.import_module(module), function)(setting)


# These need llama.cpp, which takes too long to build for a short run of everything.
LANGUAGE = {
    "generation": later("generation", "alone"),
    "conversations": later("generation", "together"),
    "language-memory": later("generation", "memory"),
    "perplexity": later("perplexity", "main"),
}
SERVING = {
    "overhead": serving.overhead,
    "saturation": serving.resnet,
    "paging": paging.main,
    "overload": overload.main,
    "crowd": crowd.main,
    "serving": serving.main,
}
TRAINING = {
    "step": learning.step,
    "lora": later("tuning", "main"),
    "accuracy": learning.accuracy,
    "kills": interruptions.main,
    "mirror": mirroring.main,
    "workers": later("sharing", "main"),
}
JOBS = {
    "start": confidential.start,
    "kernels": sandbox.kernels,
    "guest": sandbox.inference,
    "files": sandbox.files,
    "video": confidential.frames,
    "homomorphic": confidential.homomorphic,
}
FLEET = {"balancing": balancing.main, "replicas": scaling.throughput, "thousand": scaling.model}
PARTS: dict[str, Collection[str]] = {
    "serving ": SERVING,
    "training ": TRAINING,
    "jobs ": JOBS,
    "fleet ": FLEET,
}
PARTS |= {"language ": LANGUAGE, "other ": ["trees", "recurrent", "volumes"]}
PARTS |= {"auditing ": ["auditing"]}
SUITES = {
    "eight": speed.eight,
    "others": speed.others,
    "wide": later("wide", "main"),
    "trees": later("forests", "main"),
    "cores": speed.cores,
    "recurrent": recurrent.main,
    "volumes": later("volumes", "main"),
    "budgets": planning.budgets,
    "vessels": planning.vessels,
    "growth": planning.growth,
    "agreement": agreement.main,
    "large": large.main,
    "descriptions": descriptions.main,
    **LANGUAGE,
    **SERVING,
    "auditing": auditing.main,
    **TRAINING,
    **JOBS,
    **FLEET,
}


def machine(suite: str) -> str:
    # On Arm, /proc/cpuinfo has only a part number.
    info = subprocess.check_output(["lscpu"], env={**os.environ, "LC_ALL": "C"}, text=True)
    name = "".join(re.findall(r"^\s*Model name:\s*(.*)", info, re.MULTILINE)[:1])
    titles = {"avx512vnni": "AVX-512", "avx512": "AVX-512", "avx2": "AVX2"}
    vectors = titles.get(best := kernels()[0], best)
    if suite in LANGUAGE:
        return f"{name}; {importlib.import_module('llama_peer').version()}."
    return f"{name} ({vectors}); {peers.versions()}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}")
    parser.add_argument("--short", action="store_true", help="only check that they work")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    warnings.simplefilter("ignore", cloister.SimulationWarning)
    usual = [suite for suite in SUITES if not (arguments.short and suite in LANGUAGE)]
    for suite in arguments.suites or usual:
        part = "".join(name for name, suites in PARTS.items() if suite in suites)
        publish(f"{part}machine", machine(suite), arguments.short)
        with tempfile.TemporaryDirectory() as folder:
            plots = Path(folder) if arguments.short else DOCS / "plots"
            for name, rows in SUITES[suite](Setting(Path(folder), plots, arguments.short)).items():
                publish(name, table(rows), arguments.short)


if __name__ == "__main__":
    main()
