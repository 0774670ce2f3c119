#!/usr/bin/env python3
"""Makes an OCI image with no base image and no container engine, and the lines that trust it."""

import argparse
import hashlib
import io
import json
import platform
import re
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

import sgx
from artifacts import Refusal, architecture, check_real, main, program, run, writing

HOME = "/cloister"
MEDIA = "application/vnd.oci.image"
OCI_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def build(arguments: argparse.Namespace) -> str:
    if arguments.source.is_dir():
        files, command = with_gramine(arguments.source)
    else:
        files = {f"{HOME}/{sgx.FILES[0]}": program(arguments.source)}
        command = [*files, "settings.toml"]
    folder = HOME if arguments.source.is_dir() else f"{HOME}/host"
    return write(arguments, files, command, folder)


def tools(arguments: argparse.Namespace) -> str:
    content = arguments.source.read_bytes()
    if not content.startswith(b"\x7fELF") or b"cloister/in-rotation" not in content:
        raise Refusal(f"{arguments.source} is not the native `cloister`; `make binary` builds it")
    files = {f"{HOME}/cloister": content, **libraries(arguments.source)}
    return write(arguments, files, [f"{HOME}/cloister"], f"{HOME}/host")


def libraries(path: Path) -> dict[str, bytes]:
    if (arch := architecture(path.read_bytes())) == platform.machine():
        names = re.findall(r"(/\S+) \(0x", run("ldd", path, source="glibc"))
        return {name: Path(name).read_bytes() for name in names}
    # A foreign program gets those of the cross compiler that has linked it.
    headers = run(
        "readelf",
        "--program-headers",
        "--dynamic",
        path,
        source="binutils",
        variables={"LC_ALL": "C"},
    )
    names = re.findall(r"interpreter: (\S+)]", headers)
    names += [f"/lib/{name}" for name in re.findall(r"Shared library: \[(.*)]", headers)]

    def content(name: str) -> bytes:
        flag = f"-print-file-name={PurePosixPath(name).name}"
        return Path(run(f"{arch}-linux-gnu-gcc", flag, source="Debian").strip()).read_bytes()

    return {name: content(name) for name in names}


def write(
    arguments: argparse.Namespace, files: dict[str, bytes], command: list[str], folder: str
) -> str:
    blobs: dict[str, bytes] = {}
    layer = add_blob(blobs, "layer.v1.tar", archive(files, f"{HOME}/host"))
    system = {"architecture": OCI_ARCHITECTURES[architecture(files[command[0]])], "os": "linux"}
    config = {
        **system,
        "config": {"Entrypoint": command, "WorkingDir": folder, "User": "65532:65532"},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA}.manifest.v1+json",
        "config": add_blob(blobs, "config.v1+json", encoded(config)),
        "layers": [layer],
    }
    entry = add_blob(blobs, "manifest.v1+json", encoded(manifest))
    return save(arguments, blobs, {**entry, "platform": system})


def join(arguments: argparse.Namespace) -> str:
    """One name for several images, of which each node takes that of its architecture."""
    blobs: dict[str, bytes] = {}
    entries = {}
    for image in arguments.images:
        try:
            files = contents(image.read_bytes())
            [entry] = json.loads(files["index.json"])["manifests"]
            arch = entry["platform"]["architecture"]
        except (tarfile.TarError, KeyError, ValueError):
            raise Refusal(f"{image} is not from `container.py build` or `tools`") from None
        if arch in entries:
            raise Refusal(f"two of the images are for {arch}; name one for each architecture")
        entries[arch] = {name: value for name, value in entry.items() if name != "annotations"}
        blobs |= {name: data for name, data in files.items() if name.startswith("blobs/")}
    index = {
        "schemaVersion": 2,
        "mediaType": f"{MEDIA}.index.v1+json",
        "manifests": [entries[arch] for arch in sorted(entries)],
    }
    return save(arguments, blobs, add_blob(blobs, "index.v1+json", encoded(index)))


def add_blob(blobs: dict[str, bytes], kind: str, data: bytes) -> dict[str, object]:
    digest = hashlib.sha256(data).hexdigest()
    blobs[f"blobs/sha256/{digest}"] = data
    return {"mediaType": f"{MEDIA}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}


def save(arguments: argparse.Namespace, blobs: dict[str, bytes], entry: dict[str, object]) -> str:
    tag = arguments.name.rpartition(":")[2]
    names = {"io.containerd.image.name": arguments.name, "org.opencontainers.image.ref.name": tag}
    index = encoded({"schemaVersion": 2, "manifests": [{**entry, "annotations": names}]})
    layout = encoded({"imageLayoutVersion": "1.0.0"})
    with writing(arguments.output) as new:
        new.write_bytes(archive(blobs | {"index.json": index, "oci-layout": layout}))
    return str(arguments.output)


def with_gramine(folder: Path) -> tuple[dict[str, bytes], list[str]]:
    """The files of `sgx.py build`, and as much of this machine's Gramine as runs them."""
    libos = libos_of(folder)
    loader, libpal = libos.parent / "sgx/loader", libos.parent / "sgx/libpal.so"
    files = {str(path): path.read_bytes() for path in (libos, loader, libpal)} | libraries(loader)
    files |= {f"{HOME}/{name}": (folder / name).read_bytes() for name in sgx.FILES}
    return files, [str(loader), str(libpal), "init", "cloister"]


def libos_of(folder: Path) -> Path:
    manifest = sgx.read_manifest(folder / sgx.FILES[1])
    return Path(manifest["loader"]["entrypoint"]["uri"].removeprefix("file:"))


def measure(arguments: argparse.Namespace) -> str:
    try:
        outer = contents(arguments.image.read_bytes())

        def blob(descriptor: dict[str, str]) -> bytes:
            return outer["blobs/" + descriptor["digest"].replace(":", "/")]

        [entry] = json.loads(outer["index.json"])["manifests"]
        [layer] = json.loads(blob(entry))["layers"]
        files = contents(blob(layer))
        bundle = {name: files.get(f"{HOME[1:]}/{name}", b"") for name in sgx.FILES}
    except (tarfile.TarError, KeyError, ValueError):
        raise Refusal(f"{arguments.image} is not from `container.py build`") from None
    libpals = [data for name, data in files.items() if name.endswith("/sgx/libpal.so")]
    if not libpals:
        check_real(bundle[sgx.FILES[0]])
        raise Refusal("no TEE measures a plain container; use sgx.py, or pin it with coco.py")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lib").mkdir()
        for name, data in {**bundle, "libpal.so": libpals[0]}.items():
            Path(folder, name).write_bytes(data)
        return sgx.measure(Path(folder), Path(folder, "libpal.so"))


def encoded(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def archive(files: dict[str, bytes], *empty: str) -> bytes:
    """A tar without times or owners, so that the same files give the same bytes."""
    folders = {str(up) for name in (*files, *empty) for up in PurePosixPath(name).parents}
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name in sorted({*folders, *empty, *files} - {".", "/"}):
            info, data = tarfile.TarInfo(name.lstrip("/")), files.get(name, b"")
            info.type = tarfile.REGTYPE if name in files else tarfile.DIRTYPE
            info.mode, info.size = 0o755, len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def contents(data: bytes) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {info.name: file.read() for info in tar if (file := tar.extractfile(info))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("build", help="make the image")
    command.add_argument("source", type=Path, help="a folder of sgx.py; or the program alone")
    command.add_argument("--name", default="localhost/cloister-enclave:latest", help="NAME:TAG")
    command.add_argument("-o", "--output", type=Path, required=True)
    command.set_defaults(action=build)
    command = commands.add_parser("tools", help="make the image of the `cloister` command")
    command.add_argument("source", type=Path, help="the native program")
    command.add_argument("--name", default="localhost/cloister:latest", help="NAME:TAG")
    command.add_argument("-o", "--output", type=Path, required=True)
    command.set_defaults(action=tools)
    command = commands.add_parser("join", help="make one image for several architectures")
    command.add_argument("images", type=Path, nargs="+")
    command.add_argument("--name", default="localhost/cloister:latest", help="NAME:TAG")
    command.add_argument("-o", "--output", type=Path, required=True)
    command.set_defaults(action=join)
    command = commands.add_parser("measure", help="print its measurement")
    command.add_argument("image", type=Path)
    command.set_defaults(action=measure)
    main(parser)
