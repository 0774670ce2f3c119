"""What llvm-mca's models of Neoverse cores predict for the NEON kernels' hot loops.

It is a model, not a measurement: every load hits the cache, and every branch is predicted.
`make test-arm` runs it, and `--publish` writes its table into docs/performance.md.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from publishing import publish, table

ROOT = Path(__file__).parent.parent
CORES = {"neoverse-n1": "N1", "neoverse-v1": "V1", "neoverse-v2": "V2"}
ITERATIONS = 100
# The share of peak that a float product must reach on each core, with no spill.
LEAST_SHARE = 0.8
# For each instruction that does a kernel's work, one that depends on no other.
WORK = {
    "fmla": "fmla v{}.4s, v30.4s, v31.4s",
    "smlal": "smlal v{}.4s, v30.4h, v31.4h",
    "sdot": "sdot v{}.4s, v30.16b, v31.16b",
    "smmla": "smmla v{}.4s, v30.16b, v31.16b",
}


@dataclass(frozen=True)
class HotLoop:
    title: str
    function: str
    """A pattern for the name of the function that has it."""
    work: str = "fmla"
    is_float_product: bool = False


LOOPS = [
    HotLoop("1×1 convolution, matrix product", r"TileLoop<f32, 6, 1, true>", is_float_product=True),
    HotLoop("other convolutions", r"TileLoop<f32, 6, 1, false>", is_float_product=True),
    HotLoop("Winograd's and attention's products", r"SizedTiles<6, 1>", is_float_product=True),
    HotLoop("a convolution's gradient", r"SizedGradientTile<6, 1>"),
    HotLoop("attention to cached keys", r"KeyProduct, 6, 1>"),
    HotLoop("attention to cached values", r"ValueProduct, 6, 1>"),
    HotLoop("float16 blocks", r"FloatPanel<2, false>"),
    HotLoop("8-bit product in 16 bits", r"enter::.*TileLoop<\S*I16Pair, 6, 1, true>", "smlal"),
    HotLoop("8-bit product", r"enter_dotprod.*ByteTileLoop<6, 1>", "sdot"),
    HotLoop("8-bit product", r"enter_i8mm.*ByteTileLoop<6, 1>", "smmla"),
    HotLoop("q4_0 blocks", r"enter_dotprod.*QuantizedPanel<4, false, false>", "sdot"),
    HotLoop("q4_0 blocks", r"enter_i8mm.*QuantizedPanel<4, false, false>", "smmla"),
    HotLoop("q8_0 blocks", r"enter_dotprod.*QuantizedPanel<8, false, false>", "sdot"),
    HotLoop("q8_0 blocks", r"enter_i8mm.*QuantizedPanel<8, false, false>", "smmla"),
]


def functions() -> dict[str, list[str]]:
    """The lines of each NEON function, as a release compiles it."""
    output = Path(os.environ["CARGO_TARGET_DIR"], "neon.s").absolute()
    line = ["cargo", "rustc", "--locked", "--quiet", "--release", "-p", "cloister-kernels"]
    line += ["--target=aarch64-unknown-linux-gnu", "--", "-Csymbol-mangling-version=v0"]
    subprocess.run([*line, f"--emit=asm={output}"], cwd=ROOT, check=True)
    text = output.read_text()
    found = re.findall(r"^(_R\w*neon\w*):$(.*?)^\.Lfunc_end", text, re.MULTILINE | re.DOTALL)
    symbols = "\n".join(symbol for symbol, _ in found)
    names = subprocess.check_output(["llvm-cxxfilt-19"], input=symbols, text=True).splitlines()
    return {name: body.splitlines() for name, (_, body) in zip(names, found, strict=True)}


def innermost_loops(lines: list[str]) -> Iterator[list[str]]:
    labels = {line[:-1]: at for at, line in enumerate(lines) if line.startswith(".LBB")}
    branches = [(labels.get(line.split()[-1], at), at) for at, line in enumerate(lines) if line]
    loops = [(start, end) for start, end in branches if start < end]
    for start, end in loops:
        if not any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops):
            yield [line.strip() for line in lines[start : end + 1] if re.match(r"\t[a-z]", line)]


def count(loop: list[str], work: str) -> int:
    return sum(line.startswith(work) for line in loop)


def cycles(loop: list[str], core: str) -> float | None:
    """For one iteration. `None` if the core lacks an instruction."""
    line = ["llvm-mca-19", "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    done = subprocess.run(line, input="\n".join(loop), capture_output=True, text=True)
    if "instruction requires" in done.stderr:
        return None
    return int(re.findall(r"Total Cycles: +(\d+)", done.stdout)[0]) / ITERATIONS


def share(loop: list[str], work: str, core: str) -> float | None:
    ideal = [WORK[work].format(number % 24) for number in range(96)]
    own, least = cycles(loop, core), cycles(ideal, core)
    return own and least and least / len(ideal) * count(loop, work) / own


def main() -> None:
    compiled, missed = functions(), []
    rows = [["hot loop", "instruction", *CORES.values(), "vector accesses to the stack"]]
    for hot in LOOPS:
        [lines] = (lines for name, lines in compiled.items() if re.search(hot.function, name))
        loop = max(innermost_loops(lines), key=lambda loop: count(loop, hot.work))
        shares = [share(loop, hot.work, core) for core in CORES]
        spills = sum(bool(re.match(r"(ld|st)\w+\s+[qds]\d.*\[(sp|x29)", line)) for line in loop)
        cells = [f"{share:.0%}" if share else "" for share in shares]
        rows.append([hot.title, f"`{hot.work}`", *cells, str(spills)])
        if hot.is_float_product and (spills or min(filter(None, shares)) < LEAST_SHARE):
            missed.append(hot.title)
    publish("neoverse", table(rows), short="--publish" not in sys.argv)
    if missed:
        sys.exit(f"these spill, or are below {LEAST_SHARE:.0%} of peak: {', '.join(missed)}")


if __name__ == "__main__":
    main()
