"""Building `cloister-enclave`, and running the scripts that package it."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from product import ROOT, background, cli, eventually, running, tool

import cloister

# The machine and the CPU. QEMU 7.2 computes the upper half of a 256-bit AES round wrongly.
EMULATED = {"x86_64": ("q35", "max,-vaes"), "aarch64": ("virt", "neoverse-n1")}


def script(name, *arguments, code=0, root=ROOT, **options):
    line = [sys.executable, root / "deploy" / name, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    return done.stderr if code else done.stdout


def trusted(lines):
    """The one measurement of `lines`, which a trust file must take."""
    import tomllib

    [measurement] = tomllib.loads(lines)["measurements"]
    cli("init", "--keys", "127.0.0.1:1", "--measurement", measurement, "--force")
    return measurement


def answers(url):
    try:
        return cloister.connect(url)
    except cloister.NetworkError:
        return None


def settings(path="settings.toml", **values):
    Path(path).write_text(
        "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items())
    )
    return path


@contextmanager
def booted(binary, guest, name, path, arch="x86_64"):
    """Yields the relay's line, for a VM that has no disk and no network."""
    (kernel, modules), (board, cpu) = guest, EMULATED[arch]
    script("vm.py", "build", binary, "--modules", modules, "-o", f"{name}.cpio")
    device = f"guest-cid=3,socket={name}.vhost,uds-path={name}.vsock"
    machine = [
        *(tool(f"qemu-system-{arch}"), "-nodefaults", "-display", "none", "-no-reboot"),
        *("-accel", "tcg", "-cpu", cpu, "-m", "256M", "-serial", "stdio"),
        *("-object", "memory-backend-memfd,id=ram,size=256M,share=on"),
        *("-machine", f"{board},memory-backend=ram"),
        *("-chardev", f"socket,id=vsock,path={name}.vhost"),
        *("-device", "vhost-user-vsock-pci,chardev=vsock"),
        *("-kernel", kernel, "-initrd", f"{name}.cpio"),
        *("-append", (ROOT / "deploy/kernel-cmdline").read_text().strip()),
    ]
    with background(tool("vhost-device-vsock"), "--vm", device):
        eventually(Path(f"{name}.vhost").exists)
        with (
            running("relay", path, "--cid", 3, "--socket", f"{name}.vsock") as relay,
            background(*machine),
        ):
            yield relay
