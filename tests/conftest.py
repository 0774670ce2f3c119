import socket
import subprocess
from pathlib import Path

import models
import numpy as np
import pytest
import resnet
from product import CACHE, Site, cli, eventually, free_port, tool, unavailable


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small():
    """m.onnx, m.sealed, m.key and x.npy in the current folder. Gives ONNX Runtime's answer."""
    Path("labels.txt").write_text("".join(f"secret label {n}\n" for n in range(10)))
    cli("seal", models.small("m.onnx"), "--labels", "labels.txt")
    np.save("x.npy", models.noise(1, 3, 16, 16))
    return models.judge("m.onnx", {"x": np.load("x.npy")})


@pytest.fixture
def site():
    with Site() as site:
        yield site.start()


@pytest.fixture(scope="session")
def trained():
    """Gives the path of a trained ResNet, with its labels, preprocessing and a cat beside it."""

    def fetch(name):
        try:
            return resnet.fetch(CACHE / "models", name)
        except OSError as error:
            return unavailable(f"the model hub cannot be reached: {error}")

    return fetch


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def minio(monkeypatch):
    """Its port. The environment has its address and credentials."""
    port = free_port()
    settings = {
        "MINIO_ROOT_USER": "tester",
        "AWS_ACCESS_KEY_ID": "tester",
        "MINIO_ROOT_PASSWORD": "not a secret",
        "AWS_SECRET_ACCESS_KEY": "not a secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    Path("minio/keys").mkdir(parents=True)
    line = [
        tool("minio"),
        "server",
        "--quiet",
        "--certs-dir",
        "certs",
        "--address",
        f"127.0.0.1:{port}",
        "minio",
    ]
    with subprocess.Popen(line) as process:
        try:
            eventually(lambda: listens(port))
            yield port
        finally:
            process.kill()
