#!/usr/bin/env python3
"""Builds cloister-enclave. The same source, Rust, C compiler and glibc give the same
bytes, in any folder and on any CPU."""

import argparse
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from artifacts import ARCHITECTURES, HERE, PLATFORMS, Refusal, features_of, main, run, writing

# Environment variables that would change the compiled code.
CODE_ENV = re.compile(r"RUSTFLAGS|CARGO_(PROFILE_.*|INCREMENTAL)|((TARGET|HOST)_)?CFLAGS(_.*)?")


def rust(tool: str, *arguments: str) -> str:
    return run(tool, *arguments, source="rustup.rs", folder=HERE.parent)


def path_remappings(metadata: dict[str, list[dict[str, str]]]) -> dict[str, str]:
    """Each folder whose path would be in the program, and what to write in its place."""
    packages = [package for package in metadata["packages"] if package["source"]]
    found = {str(Path(package["manifest_path"]).parents[1]): "/crates" for package in packages}
    commit = rust("rustc", "-vV").split("commit-hash: ")[1].split()[0]
    library = rust("rustc", "--print", "sysroot").strip() + "/lib/rustlib/src/rust"
    return {**found, library: f"/rustc/{commit}", str(metadata["target_directory"]): "/target"}


def build(arguments: argparse.Namespace) -> str:
    if arguments.quick and not arguments.simulated:
        raise Refusal("--quick is only for a test build; add --simulated")
    offered, target = ARCHITECTURES[arguments.arch], f"{arguments.arch}-unknown-linux-gnu"
    platforms = sorted(set(arguments.platform or (["sgx"] if arguments.gramine else offered)))
    if absent := [name for name in platforms if name not in offered]:
        raise Refusal(f"there is no {absent[0]} on {arguments.arch}; choose another --arch")
    listing = ["--locked", "--format-version=1", f"--filter-platform={target}"]
    metadata = json.loads(rust("cargo", "metadata", *listing))
    pairs = [f"{old}={new}" for old, new in sorted(path_remappings(metadata).items())]
    # Gramine has no libgcc_s, and the script in that folder links its static counterpart.
    linking = f"-L{HERE / 'static-libgcc'}" if arguments.gramine else "-Ctarget-feature=+crt-static"
    flags = [linking, *(f"--remap-path-prefix={pair}" for pair in pairs)]
    environment = {name: it for name, it in os.environ.items() if not CODE_ENV.fullmatch(name)}
    environment |= {
        "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(flags),
        # One library would tune itself to this CPU.
        "CFLAGS": shlex.join(["-mtune=generic", *(f"-ffile-prefix-map={pair}" for pair in pairs)]),
        "CC_SHELL_ESCAPED_FLAGS": "1",
    }
    if arguments.arch != platform.machine():
        linker = f"CARGO_TARGET_{target.upper().replace('-', '_')}_LINKER"
        environment.setdefault(linker, f"{arguments.arch}-linux-gnu-gcc")
    more = [name for name in ("buckets", "simulated") if getattr(arguments, name)]
    features = ",".join(dict.fromkeys([*features_of(arguments.role, *platforms), *more]))
    profile, folder = ("dev", "debug") if arguments.quick else ("enclave", "enclave")
    line = ["cargo", "build", "--locked", f"--profile={profile}", f"--target={target}"]
    line += ["--package=cloister-enclave", "--no-default-features", f"--features={features}"]
    with writing(arguments.output) as new:
        if subprocess.run(line, cwd=HERE.parent, env=environment).returncode:
            raise Refusal("the build failed, and says why above")
        shutil.copy(Path(metadata["target_directory"], target, folder, "cloister-enclave"), new)
    return f"{hashlib.sha256(arguments.output.read_bytes()).hexdigest()}  {arguments.output}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["serve", "keys", "train", "job"])
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument(
        "--platform",
        action="append",
        choices=PLATFORMS,
        help="include only this TEE's driver; repeat it for several (default: all of --arch)",
    )
    parser.add_argument(
        "--arch",
        choices=ARCHITECTURES,
        default="aarch64" if platform.machine() == "aarch64" else "x86_64",
        help="the enclave's CPU; another than this machine's needs Rust's target and a cross GCC",
    )
    parser.add_argument(
        "--gramine",
        action="store_true",
        help="for SGX: use Gramine's glibc, whose system calls raise no exception in the enclave",
    )
    parser.add_argument(
        "--buckets",
        action="store_true",
        help="for a server with an audit log: reach buckets, as one for a cloud always does",
    )
    parser.add_argument("--simulated", action="store_true", help="for tests; it protects nothing")
    parser.add_argument("--quick", action="store_true", help="optimise a test build only in part")
    parser.set_defaults(action=build)
    main(parser)
