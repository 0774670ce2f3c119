"""An initramfs that has cloister-enclave as /init, and the kernel modules that it needs."""

import gzip
import lzma
import re
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path

from artifacts import Refusal, architecture, program

# Those that a kernel has built in are not found, and not needed. SEV-SNP's driver asks for
# AES-GCM by name, so it does not list those modules itself.
MODULES = [
    *("virtio_pci", "virtio_mmio", "vmw_vsock_virtio_transport", "configfs"),
    *("crypto_null", "ghash_generic", "ctr", "gcm", "sev_guest", "tdx_guest", "nsm"),
    "arm_cca_guest",
]


def make(binary: Path, modules: Path | None, wanted: Sequence[str] = MODULES) -> bytes:
    """The same inputs give the same bytes. `wanted` names the modules to take."""
    entries = [entry(name, stat.S_IFDIR | 0o755) for name in ("dev", "modules", "proc", "sys")]
    entries.append(entry("dev/console", stat.S_IFCHR | 0o600, device=(5, 1)))
    entries.append(entry("dev/null", stat.S_IFCHR | 0o666, device=(1, 3)))
    entries.append(entry("init", stat.S_IFREG | 0o555, content := program(binary)))
    for number, (name, data) in enumerate(in_order(modules, wanted).items() if modules else []):
        if architecture(data) != architecture(content):
            raise Refusal(f"{modules} is for {architecture(data)}, and {binary} is not")
        entries.append(entry(f"modules/{number:02}-{name}.ko", stat.S_IFREG | 0o444, data))
    archive = b"".join([*entries, entry("TRAILER!!!", 0)])
    return archive + bytes(-len(archive) % 512)


def entry(name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    """In cpio's `newc` format. The `cpio` program would need root for the devices."""
    fields = [0, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(name) + 1, 0]
    head = ("070701" + "".join(f"{field:08x}" for field in fields) + name + "\0").encode()
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


def in_order(folder: Path, wanted: Sequence[str]) -> dict[str, bytes]:
    """Each module after those that it depends on."""
    paths = {plain(path.name): path for path in sorted(folder.rglob("*.ko*"))}
    if not paths:
        raise Refusal(f"{folder} has no kernel modules; name a folder like /lib/modules/VERSION")
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in paths:
            data = unpacked(paths.pop(name))
            for needed in re.findall(rb"\0depends=([^\0]*)", data)[:1]:
                for other in needed.decode().split(","):
                    add(plain(other))
            ordered[name] = data

    for name in wanted:
        add(name)
    return ordered


def plain(name: str) -> str:
    return name.split(".")[0].replace("-", "_")


def unpacked(path: Path) -> bytes:
    if path.suffix == ".zst":
        return subprocess.run(
            ["zstd", "-dc", "--", path], stdout=subprocess.PIPE, check=True
        ).stdout
    data = path.read_bytes()
    if path.suffix == ".xz":
        return lzma.decompress(data)
    return gzip.decompress(data) if path.suffix == ".gz" else data
