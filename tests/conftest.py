from pathlib import Path

import images
import models
import numpy as np
import pytest
import resnet
import s3
from product import CACHE, Site, cli, unavailable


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


@pytest.fixture(scope="session")
def smollm():
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    try:
        return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    except OSError as error:
        return unavailable(f"the model hub cannot be reached: {error}")


@pytest.fixture
def minio(monkeypatch):
    """Its port. The environment has its address and credentials."""
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    with s3.server() as (port, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield port


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("enclaves")

    def build(*arguments):
        if not (path := folder / "".join(arguments)).exists():
            images.script(
                "build.py", *arguments, *["--quick"] * ("--simulated" in arguments), "-o", path
            )
        return path

    return build


@pytest.fixture
def guest():
    """A kernel, and the folder with its modules."""
    if not (folder := CACHE / "tools/guest").exists():
        unavailable("there is no guest kernel; `.ci/tools` installs it")
    return next(folder.glob("boot/vmlinuz-*")), next(folder.glob("**/lib/modules/*"))
