"""Prints the tables of docs/performance.md."""

import argparse
import re
import tempfile
import warnings
from pathlib import Path

import large
import onnxruntime
import resnet50
import trained

import cloister

SUITES = {"resnet50": resnet50.main, "transformers": trained.main, "large": large.main}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"some of {', '.join(SUITES)}")
    parser.add_argument("--short", action="store_true", help="only check that they work")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    warnings.simplefilter("ignore", cloister.SimulationWarning)
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{''.join(processor[:1])}, ONNX Runtime {onnxruntime.__version__}")
    for name in arguments.suites or SUITES:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            SUITES[name](Path(folder), arguments.short)


if __name__ == "__main__":
    main()
