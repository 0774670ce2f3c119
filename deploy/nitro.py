#!/usr/bin/env python3
"""Makes the image of a Nitro enclave, and the lines that trust it."""

import argparse
import hashlib
import json
import struct
from pathlib import Path

import initramfs
from artifacts import (
    KERNEL_COMMAND_LINE,
    Refusal,
    architecture,
    kernel_version,
    main,
    program,
    run,
    trust_lines,
    writing,
)

COMMAND_LINES = {
    "x86_64": f"{KERNEL_COMMAND_LINE} reboot=k pci=off i8042.noaux i8042.nomux i8042.nopnp",
    "aarch64": f"{KERNEL_COMMAND_LINE} pci=off",
}
KERNEL, CMDLINE, RAMDISK = 1, 2, 3


def build(arguments: argparse.Namespace) -> str:
    arch = architecture(program(arguments.binary))
    if kernel_version(arguments.kernel, arch) < (6, 6):
        raise Refusal(
            f"{arguments.kernel} is older than Linux 6.6, and its vsock can deadlock; build the "
            "kernel of aws-nitro-enclaves-sdk-bootstrap, or use Linux 6.8 or later with its nsm.ko"
        )
    with writing(arguments.output) as new:
        ramdisk = new.with_name("initramfs")
        ramdisk.write_bytes(initramfs.make(arguments.binary, arguments.modules))
        said = run(
            "eif_build",
            f"--kernel={arguments.kernel.resolve(strict=True)}",
            f"--cmdline={COMMAND_LINES[arch]}",
            f"--arch={arch}",
            f"--ramdisk={ramdisk}",
            f"--output={new}",
            "--name=cloister",
            "--build-time=1970-01-01T00:00:00Z",
            source="crates.io",
        )
        if json.loads(said[said.index("{") :])["PCR0"] != pcr0(measured(new)):
            raise Refusal("this eif_build measures in a way that is not known here; use 0.2")
    return str(arguments.output)


def measure(arguments: argparse.Namespace) -> str:
    content = measured(arguments.image)
    return trust_lines("nitro", [pcr0(content)], content)


def measured(image: Path) -> bytes:
    """The sections are found by the header's table, as the hypervisor finds them."""
    data, sections = image.read_bytes(), []
    try:
        magic, count, *table = struct.unpack_from(">4s22xH64Q", data)
        for offset, size in list(zip(table[:32], table[32:], strict=True))[:count]:
            [kind] = struct.unpack_from(">H", data, offset)
            if kind in (KERNEL, CMDLINE, RAMDISK):
                sections.append((kind, data[offset + 12 :][:size], size))
    except (struct.error, OverflowError):
        magic = b""
    kinds = [kind for kind, content, size in sections if len(content) == size]
    if magic != b".eif" or kinds != [KERNEL, CMDLINE, RAMDISK]:
        raise Refusal(f"{image} is damaged, or is not from `nitro.py build`")
    return b"".join(content for _, content, _ in sections)


def pcr0(content: bytes) -> str:
    return hashlib.sha384(bytes(48) + hashlib.sha384(content).digest()).hexdigest()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("build", help="make the image")
    command.add_argument("binary", type=Path)
    command.add_argument(
        "--kernel",
        type=Path,
        required=True,
        help="a bzImage or an Image of Linux 6.6 or later",
    )
    command.add_argument("--modules", type=Path, help="the folder with that kernel's nsm.ko")
    command.add_argument("-o", "--output", type=Path, required=True)
    command.set_defaults(action=build)
    command = commands.add_parser("measure", help="print its measurement")
    command.add_argument("image", type=Path)
    command.set_defaults(action=measure)
    main(parser)
