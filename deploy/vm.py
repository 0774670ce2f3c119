#!/usr/bin/env python3
"""Makes the initramfs of a confidential VM, and the lines that trust it on SEV-SNP, TDX or CCA."""

import argparse
import json
import re
import tempfile
from pathlib import Path

import initramfs
from artifacts import (
    KERNEL_COMMAND_LINE,
    Refusal,
    check_runs_on,
    kernel_version,
    main,
    run,
    trust_lines,
    writing,
)

# The devices in the command line of docs/images.md. Any other changes the measurement.
TDX_MACHINE = {
    "machine": "q35,kernel_irqchip=split,hpet=off,smm=off,pic=off",
    "devices": ["vhost-vsock-pci,guest-cid=3"],
}

# Likewise for a realm. It has no debug registers or counters beyond the least, and no SVE, so that
# the measurement is the same on any CPU.
REALM_MACHINE = [
    *("-M", "virt,gic-version=3,its=on,acpi=off,confidential-guest-support=rme"),
    # QEMU says `measurement-algorithm`. The tool's release knows only this older name for it.
    *("-object", "rme-guest,id=rme,measurement-algo=sha256"),
    *("-cpu", "host,sve=off,pmu=off,num-breakpoints=2,num-watchpoints=2"),
]
REALM_HOST = ["--ipa-bits=48", "--num-bps=2", "--num-wps=2", "--sve-vl=0", "--pmu=false"]
REALM_HOST += ["--pmu-num-ctrs=0", "--lpa2=false"]


def build(arguments: argparse.Namespace) -> str:
    with writing(arguments.output) as new:
        new.write_bytes(initramfs.make(arguments.binary, arguments.modules))
    return str(arguments.output)


def snp(arguments: argparse.Namespace) -> str:
    """The tool refuses firmware that would not check the kernel and the initramfs."""
    check_runs_on("snp", content := arguments.initramfs.read_bytes())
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
    """RTMR0 covers the ACPI tables, so the tool has QEMU make those of the manual's VM."""
    check_runs_on("tdx", content := arguments.initramfs.read_bytes())
    bios, kernel, initrd = (
        str(path.resolve(strict=True))
        for path in (arguments.firmware, arguments.kernel, arguments.initramfs)
    )
    with tempfile.TemporaryDirectory() as folder:
        metadata, tables = Path(folder, "metadata.json"), str(Path(folder, "acpi_tables.bin"))
        shape = {"cpus": arguments.vcpus, "memory": arguments.memory, "qemu": TDX_MACHINE}
        description = {
            "boot_config": {**shape, "bios": bios, "acpi_tables": tables},
            "direct": {"kernel": kernel, "initrd": initrd, "cmdline": KERNEL_COMMAND_LINE},
        }
        metadata.write_text(json.dumps(description))
        flags = ["--json-file", result := Path(folder, "result.json"), *arguments.more]
        flags += ["--create-acpi-tables", arguments.host]
        run("tdx-measure", metadata, *flags, source="github.com/virtee/tdx-measure")
        found = json.loads(result.read_text())
    registers = [found[name] for name in ("mrtd", "rtmr0", "rtmr1", "rtmr2")]
    return trust_lines("tdx", registers, content)


def cca(arguments: argparse.Namespace) -> str:
    """The device tree has the command line, and is measured. So the host must use the tool's."""
    check_runs_on("cca", content := arguments.initramfs.read_bytes())
    if kernel_version(arguments.kernel, "aarch64") < (6, 13):
        raise Refusal(f"{arguments.kernel} cannot run in a realm; use Linux 6.13 or later")
    kernel, initrd = arguments.kernel.resolve(), arguments.initramfs.resolve()
    with writing(arguments.dtb) as dtb:
        said = run(
            "realm-measurements",
            *(*REALM_HOST, *arguments.more),
            *("--kernel", kernel, "--initrd", initrd, "--output-dtb", dtb),
            *("qemu", *REALM_MACHINE, "-smp", arguments.vcpus, "-m", arguments.memory),
            *("-kernel", kernel, "-initrd", initrd, "-append", KERNEL_COMMAND_LINE),
            source="the crate cca-realm-measurements",
        )
        # The tool pads a SHA-256 digest to the 64 bytes of a register.
        registers = re.findall(r"^(?:RIM|REM\d): ([0-9a-f]{64})(?:0{64})?$", said, re.MULTILINE)
        if len(registers) != 5:
            raise Refusal("this realm-measurements prints in a way that is not known; use 0.1")
        return trust_lines("cca", registers, content)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("build", help="make the initramfs")
    command.add_argument("binary", type=Path)
    command.add_argument("--modules", type=Path, help="the guest kernel's /lib/modules/VERSION")
    command.add_argument("-o", "--output", type=Path, required=True)
    command.set_defaults(action=build)
    for action in snp, tdx, cca:
        command = commands.add_parser(action.__name__, help="print its measurement there")
        command.add_argument("initramfs", type=Path)
        if action is cca:
            about = "where to write the device tree, which the host must boot with"
            command.add_argument("--dtb", type=Path, required=True, help=about)
        else:
            command.add_argument("--firmware", type=Path, required=True)
        command.add_argument("--kernel", type=Path, required=True)
        command.add_argument("--vcpus", type=int, required=True)
        if action is snp:
            command.add_argument("--vcpu-type", required=True, help="QEMU's -cpu, such as EPYC-v4")
        else:
            command.add_argument("--memory", required=True, help="the VM's, such as 2G")
        if action is tdx:
            about = "the host's distribution, whose QEMU makes the ACPI tables"
            command.add_argument("--host", default="ubuntu:26.04", help=about)
        about = "a flag for the measuring tool, written --pass=--FLAG=VALUE"
        command.add_argument("--pass", dest="more", action="append", default=[], help=about)
        command.set_defaults(action=action)
    main(parser)
