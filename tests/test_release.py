"""An owner's and a host's folder as release 0.1 left them, after the changelog's upgrade steps."""

import json
import re
import shutil
from pathlib import Path

import models
import numpy as np
import pytest
from product import HOSTING, ROOT, attempt, cli, refused, running

import cloister

BARE = "+" + "0" * 64


@pytest.fixture
def release():
    """What is expected, and `keys`: the flags that lead to the key service."""
    shutil.copytree(ROOT / "tests/fixtures/release-0.1", ".", dirs_exist_ok=True)
    refused(2, "must end in +HEX", "services", "list")
    with_suffix = {
        path: re.sub(r'"(snp:\w+)"', rf'"keys=\1{BARE}", "serve=\1{BARE}"', path.read_text())
        for path in Path().rglob("*.toml")
    }
    Path("joining.toml").write_text(with_suffix.pop(Path("joining.toml")))
    with running("keys", *HOSTING, "--store=store", "--policy=joining.toml") as keys:
        for path, text in with_suffix.items():
            path.write_text(re.sub(r"https://[\d.:]+", keys["url"], text))
        yield {**json.loads(Path("expected.json").read_text()), "keys": ["--keys", keys["url"]]}


def test_a_service_with_its_client_and_its_backup_owner(release):
    flags = ["--models=.", *release["keys"], "--service", release["service"]]
    with running("serve", *HOSTING, *flags) as server:
        for trust in "trust.toml", "ann/trust.toml":
            found = cloister.connect(server["url"], trust).infer("m", {"x": release["x"]})
            models.assert_close(found, {"y": np.float32(release["y"])})
    changed = cli(
        "services", "revoke", release["service"], "ann", "--identity=backup/owner.identity"
    )
    assert (changed["version"], changed["backup_owner"]) == (3, release["backup_owner"])
    assert changed["measurements"][1].endswith(BARE)


def test_a_finished_run(release):
    done = attempt("runs", "collect", "done", "--key=job.key", "--json")
    assert json.loads(done.stdout)["weights_sha256"] == release["weights_sha256"]
    assert "format 1" in done.stderr
    assert cloister.Model("job.sealed").metadata.labels == ("down", "up")
    shutil.copy("job.start.sealed", "done/trained.sealed")
    refused(3, "does not have the weights", "runs", "collect", "done", "--key=job.key", "-o", "new")


def test_a_half_done_run(release):
    start = ["runs", "start", *HOSTING[:2], *release["keys"], "--service", release["run"]]
    shutil.copytree("half", "again")
    for state in "half", "again":
        said = attempt(*start, "--files=.", "--state", state, "--mirror-every=4000").stderr
        assert f"from step {release['resumed_at']} of" in said
        collected = cli("runs", "collect", state, "--key=job.key")
        assert collected["weights_sha256"] == release["weights_sha256"]
