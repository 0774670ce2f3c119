#!/usr/bin/env python3
"""Makes a folder that `gramine-sgx cloister` runs in, and the lines that trust it."""

import argparse
import hashlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomllib
from artifacts import (
    HERE,
    Refusal,
    check_runs_on,
    main,
    program,
    role_of,
    run,
    trust_lines,
    writing,
)

# Copies of Gramine's glibc, which calls the library OS directly.
LIBRARIES = ["lib/ld-linux-x86-64.so.2", "lib/libc.so.6", "lib/libm.so.6"]
FILES = ["cloister-enclave", "cloister.manifest.sgx", "cloister.sig", *LIBRARIES]
# A server's manifest mounts this folder, and Gramine does not start without it.
MODELS = "host/models"
TEMPLATE = HERE / "cloister.manifest.template"
# What may differ from the template. `measure` checks the files; the rest gives the host no say.
FREE = re.compile(
    r"loader\.entrypoint\.(uri|sha256)|sys\.(fds\.limit|stack\.size)"
    r"|sgx\.(enclave_size|max_threads|isvprodid|isvsvn|edmm_enable|trusted_files|cpu_features\..*)"
)
# Where SIGSTRUCT has MRENCLAVE.
ENCLAVE_HASH = slice(960, 992)


def gramine(tool: str, *arguments: object, folder: Path) -> None:
    run(f"gramine-{tool}", *arguments, source="gramineproject.io", folder=folder)


def build(arguments: argparse.Namespace) -> str:
    if not re.fullmatch(r"(64|128|256|512)M|(1|2|4|8|16|32|64|128|256)G", arguments.size):
        raise Refusal("--size must be a power of two from 64M up, such as 256M or 2G")
    with writing(arguments.output) as folder:
        (folder / "host").mkdir(parents=True)
        (folder / FILES[0]).write_bytes(content := program(arguments.binary, must_be_static=False))
        check_runs_on("sgx", content)
        if (role := role_of(content)) == "serve":
            (folder / MODELS).mkdir()
        (folder / "lib").mkdir()
        for name, data in libraries(entry_point()).items():
            (folder / name).write_bytes(data)
        for name in FILES[0], *LIBRARIES:
            (folder / name).chmod(0o755)
        values = [f"-Dsize={arguments.size}", f"-Dthreads={arguments.threads}", f"-Drole={role}"]
        gramine(
            "manifest",
            *values,
            TEMPLATE,
            "cloister.manifest",
            folder=folder,
        )
        check(read_manifest(folder / "cloister.manifest"), role)
        sign(folder / "cloister.manifest", folder)
    return str(arguments.output)


def entry_point() -> dict[str, str]:
    """The library OS of this machine's Gramine, as a manifest names it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty").write_text('libos.entrypoint = "/none"\nfs.mounts = []\n')
        gramine("manifest", "empty", "usual", folder=Path(folder))
        return dict(read_manifest(Path(folder, "usual"))["loader"]["entrypoint"])


def libraries(libos: dict[str, str]) -> dict[str, bytes]:
    runtime = Path(libos["uri"].removeprefix("file:")).parent / "runtime/glibc"
    return {name: (runtime / Path(name).name).read_bytes() for name in LIBRARIES}


def sign(manifest: Path, into: Path, *more: object) -> None:
    """Trust files pin the code and never its signer, so the key is thrown away."""
    with tempfile.TemporaryDirectory() as secret:
        key = Path(secret, "key.pem")
        gramine("sgx-gen-private-key", key, folder=into)
        outputs = [f"--output={FILES[1]}", f"--sigfile={FILES[2]}"]
        gramine(
            "sgx-sign",
            "--quiet",
            f"--key={key}",
            f"--manifest={manifest}",
            *outputs,
            *more,
            folder=into,
        )


def measure(folder: Path, libpal: Path | None = None) -> str:
    """Computes MRENCLAVE afresh, since the signature's own word on it proves nothing."""
    manifest = read_manifest(folder / FILES[1])
    content = program(folder / FILES[0], must_be_static=False)
    check(manifest, role_of(content))
    if manifest["loader"].get("entrypoint") != (libos := entry_point()):
        raise Refusal("its library OS is not this Gramine's; build the folder again")
    files = {FILES[0]: content, **libraries(libos)}
    pinned = [
        {"uri": f"file:{name}", "sha256": hashlib.sha256(files[name]).hexdigest()} for name in files
    ]
    if manifest["sgx"].get("trusted_files") != pinned:
        raise Refusal(
            f"the manifest is not that of this {FILES[0]} and glibc; build the folder again"
        )
    with tempfile.TemporaryDirectory() as again:
        sign(
            (folder / FILES[1]).resolve(), Path(again), *([f"--libpal={libpal}"] if libpal else [])
        )
        found = Path(again, FILES[2]).read_bytes()[ENCLAVE_HASH]
    if found != (folder / FILES[2]).read_bytes()[ENCLAVE_HASH]:
        raise Refusal("it was changed, or was signed with another Gramine; build the folder again")
    return trust_lines("sgx", [found.hex()], content)


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text())
    except ValueError as error:
        raise Refusal(f"{path} is not a manifest: {error}") from None


def check(manifest: dict[str, Any], role: str) -> None:
    """Gramine's signer accepts keys that let the host steer or watch the enclave."""
    found, wanted = dict(settings(manifest)), dict(settings(tomllib.loads(template(role))))
    wrong = [
        name
        for name in sorted(found | wanted)
        if not FREE.fullmatch(name) and found.get(name, False) != wanted.get(name, False)
    ]
    if wrong:
        raise Refusal(f"the manifest is not safe; put back the template's {', '.join(wrong)}")


def template(role: str) -> str:
    """The template's text for `role`, with 0 for each size."""
    section = re.compile(r'\{% if role == "(\w+)" %}(.*?)\{% endif %}', re.DOTALL)
    text = section.sub(lambda it: it[2] if it[1] == role else "", TEMPLATE.read_text())
    return re.sub(r"\{\{.*?}}", "0", text)


def settings(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("build", help="make and sign the folder")
    command.add_argument("binary", type=Path)
    command.add_argument(
        "--size", default="256M", help="of the enclave: twice `memory`, and 64M more"
    )
    command.add_argument("--threads", type=int, default=4, help="the most that `threads` may be")
    command.add_argument("-o", "--output", type=Path, required=True)
    command.set_defaults(action=build)
    command = commands.add_parser("measure", help="print its measurement")
    command.add_argument("folder", type=Path)
    command.set_defaults(action=lambda arguments: measure(arguments.folder))
    main(parser)
