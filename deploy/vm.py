#!/usr/bin/env python3
"""Makes the initramfs of a confidential VM, and the lines that trust it on SEV-SNP or TDX."""

import argparse
import json
import tempfile
from pathlib import Path

import initramfs
from artifacts import KERNEL_COMMAND_LINE, main, run, trust_lines, writing


def build(arguments: argparse.Namespace) -> str:
    with writing(arguments.output) as new:
        new.write_bytes(initramfs.make(arguments.binary, arguments.modules))
    return str(arguments.output)


def snp(arguments: argparse.Namespace) -> str:
    """The tool refuses firmware that would not check the kernel and the initramfs."""
    content = arguments.initramfs.read_bytes()
    digest = run(
        "sev-snp-measure",
        "--mode=snp",
        f"--vcpus={arguments.vcpus}",
        f"--vcpu-type={arguments.vcpu_type}",
        f"--ovmf={arguments.firmware}",
        f"--kernel={arguments.kernel}",
        f"--initrd={arguments.initramfs}",
        f"--append={KERNEL_COMMAND_LINE}",
        *arguments.more,
        source="PyPI",
    )
    return trust_lines("snp", [digest.strip()], content)


def tdx(arguments: argparse.Namespace) -> str:
    content = arguments.initramfs.read_bytes()
    files = {"bios": arguments.firmware, "kernel": arguments.kernel, "initrd": arguments.initramfs}
    image = {name: str(path.resolve(strict=True)) for name, path in files.items()}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as metadata:
        json.dump({**image, "cmdline": KERNEL_COMMAND_LINE}, metadata)
        metadata.flush()
        shape = [f"--cpu={arguments.vcpus}", f"--memory={arguments.memory}", *arguments.more]
        source = "github.com/Dstack-TEE/dstack"
        found = json.loads(
            run("dstack-mr", "measure", "--json", *shape, metadata.name, source=source)
        )
    return trust_lines(
        "tdx", [found[name] for name in ("mrtd", "rtmr0", "rtmr1", "rtmr2")], content
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("build", help="make the initramfs")
    command.add_argument("binary", type=Path)
    command.add_argument("--modules", type=Path, help="the guest kernel's /lib/modules/VERSION")
    command.add_argument("-o", "--output", type=Path, required=True)
    command.set_defaults(action=build)
    for action in snp, tdx:
        command = commands.add_parser(action.__name__, help="print its measurement there")
        command.add_argument("initramfs", type=Path)
        command.add_argument("--firmware", type=Path, required=True)
        command.add_argument("--kernel", type=Path, required=True)
        command.add_argument("--vcpus", type=int, required=True)
        if action is snp:
            command.add_argument("--vcpu-type", required=True, help="QEMU's -cpu, such as EPYC-v4")
        else:
            command.add_argument("--memory", required=True, help="the VM's, such as 2G")
        about = "a flag for the measuring tool, written --pass=--FLAG=VALUE"
        command.add_argument("--pass", dest="more", action="append", default=[], help=about)
        command.set_defaults(action=action)
    main(parser)
