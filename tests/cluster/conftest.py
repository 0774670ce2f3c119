import os
from pathlib import Path

import mobilenet
import models
import node
import pytest
import s3
from node import ADDRESS, POD_ID, kubectl
from product import cli
from release import Release


@pytest.fixture(autouse=True)
def _own_folder():
    """The tests share the folder of `release`."""


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    os.chdir(tmp_path_factory.mktemp("owner"))
    with node.started() as folder:
        yield folder


@pytest.fixture(scope="session")
def release(home):
    """The chart, installed as the operator's guide says, and serving a MobileNet from MinIO."""
    with s3.server(ADDRESS) as (port, variables):
        for name in "epc", "registry":
            (home / name).mkdir()
            os.chown(home / name, POD_ID, POD_ID)
        literals = [f"--from-literal={name}={value}" for name, value in variables.items()]
        kubectl("create", "secret", "generic", "s3", *literals)
        it = Release(home)
        it.upgrade(
            platform="simulated",
            images={"tools": "localhost/cloister:latest", "pullPolicy": "Never"},
            s3={"secret": "s3"},
            keys={"store": "s3://keys/state", "replicas": 2},
            simulated={"epc": "256MiB", "folder": str(home / "epc")},
        )
        cli("init", "--keys", it.url("keys", 7443), "--simulated")
        cli("seal", mobilenet.write(Path("m.onnx")))
        it.inputs = {"image": models.noise(1, 3, 224, 224)}
        it.expected = models.judge("m.onnx", it.inputs)
        it.bucket = s3.client(port, ADDRESS)
        it.bucket.fput_object("keys", "models/m.sealed", "m.sealed")
        service = cli("deploy", "vision", "m.sealed")["service"]
        small = {"requests": {"cpu": "10m"}}
        it.upgrade(
            servers={"service": service, "models": "s3://keys/models", "resources": small},
            controller={"breaksAt": 2000},
            training={"resources": small},
        )
        yield it


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed and "KUBECACHEDIR" in os.environ:
        report.sections.append(("the cluster", node.describe()))
    return report
