"""An output replaces only a file of its own kind, and sealing the same again changes nothing."""

import shutil
import zipfile
from pathlib import Path

import models
import numpy as np
import pytest
from models import node
from PIL import Image
from product import attempt, cli, refused, self_signed

TRAIN = "train --model=dense.onnx --data=d.sealed --state=state --steps=1"
# Each command, and the kind of file that it writes.
COMMANDS = {
    "seal m.onnx -o": "model",
    "unseal m.sealed -o": "onnx",
    "data seal d.npz -o": "data",
    "job seal labels.txt -o": "file",
    "run m.sealed --input x.npy --output": "arrays",
    "plan m.sealed --svg": "svg",
    f"{TRAIN} -o": "model",
    f"{TRAIN} -o trained.sealed --plot": "svg",
}


@pytest.fixture
def files(small):
    """A file of each kind."""
    np.savez("d.npz", x=models.noise(4, 2), y=[0, 1, 0, 1])
    weights = {"w": models.noise(2, 2)}
    models.save("dense.onnx", [node("Gemm", ["x", "w"], ["y"])], {"x": [1, 2]}, weights)
    cli("data", "seal", "d.npz")
    cli("job", "seal", "x.npy")
    Image.new("RGB", (4, 4)).save("a.png")
    Path("a.svg").write_text('<?xml version="1.0"?>\n<svg/>')
    Path("a.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(20))
    with zipfile.ZipFile("a.pt", "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02")
    kinds = {"model": "m.sealed", "data": "d.sealed", "file": "x.sealed", "onnx": "dense.onnx"}
    kinds |= {"arrays": "d.npz", "image": "a.png", "svg": "a.svg", "tflite": "a.tflite"}
    kinds |= {"checkpoint": "a.pt", "text": "labels.txt", "key": "m.key"}
    return kinds | {"private key": self_signed("a.pem")}


@pytest.mark.parametrize("command", COMMANDS)
def test_an_output_replaces_only_its_own_kind(files, command):
    # The name says nothing of what is in it.
    output, own = Path("out.svg"), files.pop(COMMANDS[command])
    shutil.copy("m.key", "out.key")
    for other in files.values():
        shutil.copy(other, output)
        refused(2, ["out.svg holds", "name another output"], *command.split(), output)
        assert output.read_bytes() == Path(other).read_bytes()
    for replaceable in b"", Path(own).read_bytes()[:-1]:
        output.write_bytes(replaceable)
        done = attempt(*command.split(), output)
        assert done.returncode == 0 and output.read_bytes() != replaceable, done.stderr
    assert attempt(*command.split(), output).returncode == 0


def test_a_link_does_not_lead_around_it(files):
    Path("link.sealed").symlink_to("dense.onnx")
    refused(2, "holds an ONNX model", "seal", "m.onnx", "-o", "link.sealed")


def test_an_exported_certificate_replaces_only_a_certificate(files, site):
    site.deploy("m.sealed")
    verify = ["verify", site.serve(), "--export"]
    for other in "dense.onnx", "m.sealed", "a.pem":
        refused(2, "overwritten", *verify, other)
    assert cli(*verify, "service.pem")["service"] == cli(*verify, "service.pem")["service"]


@pytest.mark.parametrize("command", ["seal m.onnx", "data seal d.npz", "job seal x.npy", TRAIN])
def test_sealing_the_same_again_keeps_the_file(files, command):
    def sealed():
        assert attempt(*command.split(), "-o", "out.sealed").returncode == 0
        return Path("out.sealed").read_bytes(), Path("out.sealed").stat().st_ino

    assert sealed() == sealed()


def test_any_change_seals_anew(small):
    def digest(*flags):
        return cli("seal", "m.onnx", *flags)["digest"]

    digests = [digest("--labels=labels.txt"), digest(), digest("--cipher=aes-256-gcm"), digest()]
    models.small("m.onnx", seed=2)
    digests += [digest(), digest("--key=other.key"), digest()]
    damaged = bytearray(Path("m.sealed").read_bytes())
    damaged[-1] ^= 1
    Path("m.sealed").write_bytes(damaged)
    digests += [digest()]
    assert len(set(digests)) == len(digests)
    cli("run", "m.sealed", "--input", "x.npy", "--output", "y.npz")
    models.assert_close(dict(np.load("y.npz")), models.judge("m.onnx", {"x": np.load("x.npy")}))


def test_a_job_file_is_unsealed_only_over_its_own_kind(files):
    for other in "d.sealed", "dense.onnx", "labels.txt", "a.pem", "m.key":
        before = Path(other).read_bytes()
        refused(2, f"{other} holds", "job", "unseal", "x.sealed", "-o", other)
        assert Path(other).read_bytes() == before
    cli("job", "unseal", "x.sealed", "-o", "d.npz")
    assert Path("d.npz").read_bytes() == Path("x.npy").read_bytes()


def test_an_exported_identity_replaces_only_itself(files):
    for _ in range(2):
        cli("job", "identity", "ann.identity", "--export", "ann.pem")
    cli("job", "identity", "bob.identity")
    for other in "ann.pem", "m.sealed", "dense.onnx":
        refused(2, f"{other} holds", "job", "identity", "bob.identity", "--export", other)
