"""What the scripts here share. They need Python 3.11, and nothing from PyPI."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parent
CLOUDS = ("azure", "gcp", "aws")
# Each is a feature of cloister-enclave.
PLATFORMS = ("sgx", "tdx", "snp", "nitro", "cca", *CLOUDS)
# The platforms of each architecture.
ARCHITECTURES = {
    "x86_64": tuple(it for it in PLATFORMS if it != "cca"),
    "aarch64": ("nitro", "cca"),
}
ELF_MACHINES = {0x3E: "x86_64", 0xB7: "aarch64"}
# With `loglevel=0` not even a crash prints registers, and the host's seed is not trusted.
KERNEL_COMMAND_LINE = (HERE / "kernel-cmdline").read_text().strip()
# Of HOST_DATA, of MRCONFIGID, and of a realm's personalization value.
LAUNCH_DATA_BYTES = {"snp": 32, "tdx": 48, "cca": 64}


class Refusal(Exception):
    """Its message names the cause and the fix."""


def features_of(role: str, *platforms: str) -> list[str]:
    """Those of cloister-enclave. A server reads buckets itself only where it may have no helper."""
    reads_buckets = role == "serve" and any(platform in CLOUDS for platform in platforms)
    return [role, *platforms, *["buckets"] * reads_buckets]


def main(parser: argparse.ArgumentParser) -> None:
    """Calls the `action` that the arguments choose, and prints what it returns."""
    arguments = parser.parse_args()
    try:
        print(arguments.action(arguments))
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal | FileNotFoundError | IsADirectoryError) else 1)


def run(
    tool: str,
    *arguments: object,
    source: str,
    folder: Path | None = None,
    variables: dict[str, str] | None = None,
) -> str:
    """Returns the tool's output. `source` says where to get it."""
    # Debian keeps the tools for disks off a user's PATH.
    if not (path := shutil.which(tool) or shutil.which(tool, path="/usr/sbin")):
        raise Refusal(f"{tool} is not on the PATH; get it from {source}")
    line, environment = [path, *map(str, arguments)], os.environ | (variables or {})
    done = subprocess.run(line, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise Refusal(f"{tool} failed, and says why above")
    return done.stdout


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yields a path to make a file or a folder at, which becomes `path` if all goes well."""
    if path.is_dir():
        raise Refusal(f"{path} exists; remove it, or name another output")
    if not path.absolute().parent.is_dir():
        raise Refusal(f"there is no folder {path.parent}; create it")
    with tempfile.TemporaryDirectory(dir=path.absolute().parent) as folder:
        yield Path(folder) / "new"
        os.replace(Path(folder) / "new", path)


def program(path: Path, must_be_static: bool = True) -> bytes:
    data = path.read_bytes()
    if not data.startswith(b"\x7fELF") or b"usage: cloister-enclave" not in data:
        raise Refusal(f"{path} is not a cloister-enclave; make one with deploy/build.py")
    count = int.from_bytes(data[56:58], "little")
    kinds = {data[64 + 56 * number :][:4] for number in range(count)}
    if must_be_static and b"\x03\0\0\0" in kinds:
        raise Refusal(
            f"{path} needs shared libraries; make one with deploy/build.py, without --gramine"
        )
    return data


def architecture(content: bytes) -> str:
    """Of a program, or of the first one in an archive."""
    header = re.search(rb"\x7fELF\x02\x01\x01.{11}(..)", content, re.DOTALL)
    if not header or not (found := ELF_MACHINES.get(int.from_bytes(header[1], "little"))):
        raise Refusal("this has no program for x86_64 or aarch64; make one with deploy/build.py")
    return found


def check_runs_on(platform: str, content: bytes) -> None:
    if platform not in ARCHITECTURES[found := architecture(content)]:
        raise Refusal(f"there is no {platform} on {found}; build the program with another --arch")


def kernel_version(path: Path, wanted: str = "x86_64") -> tuple[int, int]:
    """Of an x86 bzImage, or of Arm's uncompressed Image."""
    data, found = path.read_bytes(), None
    if wanted == "aarch64" and data[0x38:0x3C] == b"ARM\x64":
        found = re.search(rb"Linux version (\d+)\.(\d+)", data)
    elif wanted == "x86_64" and data[0x202:0x206] == b"HdrS":
        start = 0x200 + int.from_bytes(data[0x20E:0x210], "little")
        found = re.match(rb"(\d+)\.(\d+)", data[start:])
    if not found:
        form = "an uncompressed Image" if wanted == "aarch64" else "a vmlinuz or a bzImage"
        raise Refusal(f"{path} is not a Linux kernel for {wanted}; name {form}")
    return int(found[1]), int(found[2])


def check_real(content: bytes) -> None:
    if b"usage: cloister-enclave" not in content:
        raise Refusal("this image has no cloister-enclave, or is compressed")
    if b"this is a test build" in content:
        raise Refusal("a test build only pretends; trust it with `cloister init --simulated`")


def role_of(content: bytes) -> str:
    roles = set(re.findall(rb"cloister-enclave has the role (keys|serve|train|job)\.", content))
    if len(roles) != 1:
        raise Refusal("this image has not just one role; build its program with deploy/build.py")
    return bytes(roles.pop()).decode()


def trust_lines(platform: str, registers: list[str], content: bytes) -> str:
    """`content` is what was measured, uncompressed."""
    return trust_list([measurement(platform, registers)], content)


def measurement(platform: str, registers: list[str]) -> str:
    # The images here are launched without such data.
    suffix = f"+{'00' * LAUNCH_DATA_BYTES[platform]}" if platform in LAUNCH_DATA_BYTES else ""
    return f"{platform}:{'.'.join(registers)}{suffix}"


def trust_list(measurements: list[str], content: bytes) -> str:
    check_real(content)
    entries = "".join(f'    "{role_of(content)}={entry}",\n' for entry in measurements)
    return f"measurements = [\n{entries}]"
