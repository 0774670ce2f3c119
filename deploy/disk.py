#!/usr/bin/env python3
"""Makes the disk image of a cloud's confidential VM, and prints the lines that trust it. The disk
has one file, a unified kernel image (UKI) with cloister-enclave as its init. The same inputs give
the same bytes, and nothing is downloaded."""

import argparse
import gzip
import os
import re
import shutil
import struct
import tarfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import initramfs
from artifacts import (
    KERNEL_COMMAND_LINE,
    Refusal,
    check_real,
    check_runs_on,
    kernel_version,
    main,
    measurement,
    program,
    run,
    trust_list,
    writing,
)
from measured_boot import SECTOR, Boot

MIB = 1 << 20
STUB = Path("/usr/lib/systemd/boot/efi/linuxx64.efi.stub")
# The disk's and the partition's, which the firmware measures.
DISK_ID, PARTITION_ID = (uuid.uuid5(uuid.NAMESPACE_OID, f"cloister {it}") for it in ("disk", "esp"))
# The digest of the key that signs the launch of Azure's paravisor on SEV-SNP.
MICROSOFTS_ID_KEY = (
    "942fd93ebde6ea7a96efadeafc60f1c6b3d10e703b1dafd7"
    "555b92f7f3d32d0e006767648cba5b102af3d65756af4177"
)
# The start of 1980, before which FAT has no dates.
FILE_TIME = 315_532_800


@dataclass(frozen=True)
class Cloud:
    """`mark` is text that only a program with this cloud's driver has."""

    mark: bytes
    modules: list[str]
    # The disk's size is a multiple of this.
    unit: int
    pack: Callable[[Path, Path], object]


def as_vhd(raw: Path, output: Path) -> None:
    """A fixed VHD, which is the raw disk and a footer."""
    size = raw.stat().st_size
    # 16 heads and 63 sectors. Azure goes by the size in bytes.
    geometry = size // SECTOR // (16 * 63), 16, 63
    head = b"conectix", 2, 1 << 16, (1 << 64) - 1, 0, b"win ", 1 << 16, b"Wi2k"
    footer = bytearray(struct.pack(">8sIIQI4sI4sQQHBBI", *head, size, size, *geometry, 2))
    footer += struct.pack(">I", ~(sum(footer) + sum(DISK_ID.bytes)) & 0xFFFF_FFFF) + DISK_ID.bytes
    with raw.open("ab") as file:
        file.write(footer.ljust(SECTOR, b"\0"))
    raw.rename(output)


def as_archive(raw: Path, output: Path) -> None:
    entry = tarfile.TarInfo("disk.raw")
    entry.size = raw.stat().st_size
    with (
        output.open("wb") as file,
        gzip.GzipFile("", "wb", 1, file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive,
        raw.open("rb") as disk,
    ):
        archive.addfile(entry, disk)


CLOUDS = {
    "azure": Cloud(b"/acc/tdquote", ["hv_netvsc"], MIB, as_vhd),
    "gcp": Cloud(b"attributes/cloister-settings", ["gve", "virtio_net"], 1024 * MIB, as_archive),
    "aws": Cloud(b"/latest/user-data", ["ena"], MIB, Path.rename),
}


def build(arguments: argparse.Namespace) -> str:
    name, is_tdx = arguments.cloud.removesuffix("-tdx"), arguments.cloud == "gcp-tdx"
    cloud, content = CLOUDS[name], program(arguments.binary)
    check_runs_on(name, content)
    if cloud.mark not in content or (is_tdx and b"tdx_guest" not in content):
        needed = f"--platform {name}" + " --platform tdx" * is_tdx
        raise Refusal(f"{arguments.binary} lacks the driver; build it with {needed}")
    firmware = firmware_of(arguments.cloud, arguments.firmware)
    check_real(content)
    modules = cloud.modules + ["configfs", "tdx_guest"] * is_tdx
    initrd = initramfs.make(arguments.binary, arguments.modules, modules)
    with writing(arguments.output) as new:
        raw, init_arguments = new.with_name("disk.raw"), [name, "tdx" if is_tdx else name]
        boot = make(raw, cloud.unit, (arguments.stub, arguments.kernel, initrd), init_arguments)
        cloud.pack(raw, new)
    if is_tdx and not firmware:
        rtmrs = ".".join(boot.rtmrs())
        return f"# RTMR1.RTMR2 = {rtmrs}\n# For the trust file's lines, add --firmware MRTD.RTMR0."
    return trust_list(
        [measurement("tdx", firmware + boot.rtmrs())]
        if is_tdx
        else predicted(name, boot, *firmware),
        content,
    )


def firmware_of(cloud: str, text: str | None) -> list[str]:
    """The registers that `--firmware` gives."""
    if not text:
        return []
    registers = text.strip().lower().removeprefix("tdx:").removeprefix("+").split(".")[:2]
    is_hex = all(re.fullmatch(r"[0-9a-f]{96}", register) for register in registers)
    if not is_hex or len(registers) != {"azure": 1, "gcp-tdx": 2}.get(cloud):
        raise Refusal(
            "--firmware is MRTD for azure, or MRTD.RTMR0 for gcp-tdx; each has 96 hex digits"
        )
    return registers


def predicted(cloud: str, boot: Boot, paravisor: str = MICROSOFTS_ID_KEY) -> list[str]:
    """Google Cloud has one measurement on SEV-SNP, and one on TDX."""
    layouts = [False, True] if cloud == "gcp" else [False]
    bank = "sha384" if cloud == "aws" else "sha256"
    suffix = f"+{paravisor}" if cloud == "azure" else ""
    return [
        measurement(cloud, boot.pcrs(bank, is_google_tdx)) + suffix for is_google_tdx in layouts
    ]


def make(raw: Path, unit: int, parts: tuple[Path, Path, bytes], init_arguments: list[str]) -> Boot:
    """Writes a raw disk, with its working files beside it. `parts` are the stub, the kernel and the
    initramfs."""
    stub, kernel, initrd = parts
    if not stub.exists() or b"LoaderInfo: systemd-stub 252" not in stub.read_bytes():
        raise Refusal(
            f"{stub} is not systemd-stub 252, and other versions measure differently; name the one "
            "from Debian 12's package systemd-boot-efi with --stub"
        )
    # Before that, the kernel did not measure its command line into an RTMR.
    if kernel_version(kernel) < (6, 9):
        raise Refusal(f"{kernel} is older than Linux 6.9; use a newer one")
    sections = {
        ".osrel": b"ID=cloister\n",
        ".cmdline": " ".join([KERNEL_COMMAND_LINE, "--", *init_arguments]).encode(),
        ".linux": kernel.read_bytes(),
        ".initrd": initrd,
    }
    uki = link(stub, sections, raw.parent)
    write_disk(uki, raw, unit)
    with raw.open("rb") as disk:
        return Boot.of(uki.read_bytes(), sections, disk.read(MIB))


def link(stub: Path, sections: dict[str, bytes], folder: Path) -> Path:
    """Adds `sections` to a copy of the stub, each at an address after the stub's own."""
    uki, address, flags = folder / "BOOTX64.EFI", MIB, []
    for name, data in sections.items():
        (folder / name).write_bytes(data)
        flags += [f"--add-section={name}={name}", f"--change-section-vma={name}={address:#x}"]
        address += rounded(len(data), MIB)
    shutil.copyfile(stub, uki)
    os.utime(uki, (FILE_TIME, FILE_TIME))
    # Without -p it stamps the time.
    run("objcopy", "-p", *flags, uki.name, source="the package binutils", folder=folder)
    return uki


def write_disk(uki: Path, raw: Path, unit: int) -> None:
    """A GUID partition table, and an EFI system partition that has only the UKI."""
    partition, size = raw.with_name("partition"), rounded(uki.stat().st_size, MIB) + 40 * MIB
    partition.unlink(missing_ok=True)
    format_flags = ["--invariant", "-F", 32, "-s", 1, "-C"]
    run("mkfs.vfat", *format_flags, partition, size // 1024, source="the package dosfstools")
    dated = {"SOURCE_DATE_EPOCH": str(FILE_TIME), "TZ": "UTC"}
    for tool, *names in ["mmd", "::EFI", "::EFI/BOOT"], ["mcopy", uki.name, "::EFI/BOOT"]:
        run(
            tool,
            "-i",
            partition.name,
            *names,
            source="the package mtools",
            folder=raw.parent,
            variables=dated,
        )
    with raw.open("wb") as disk:
        disk.truncate(rounded(size + 2 * MIB, unit))
        disk.seek(MIB)
        disk.write(partition.read_bytes())
    table = [
        f"--new=1:1M:+{size // MIB}M",
        "--typecode=1:ef00",
        f"--partition-guid=1:{PARTITION_ID}",
    ]
    run("sgdisk", *table, f"--disk-guid={DISK_ID}", raw, source="the package gdisk")


def rounded(size: int, unit: int) -> int:
    return size + -size % unit


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a program from deploy/build.py")
    parser.add_argument("--cloud", required=True, choices=[*CLOUDS, "gcp-tdx"])
    parser.add_argument(
        "--kernel", type=Path, required=True, help="a vmlinuz of Linux 6.9 or later"
    )
    parser.add_argument("--modules", type=Path, required=True, help="its /lib/modules/VERSION")
    parser.add_argument("--stub", type=Path, default=STUB, help="systemd-stub 252")
    parser.add_argument("--firmware", help="on TDX: MRTD for azure, or MRTD.RTMR0 for gcp-tdx")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.set_defaults(action=build)
    main(parser)
