"""What users stored with a release opens in every later one, and is what the docs say it is."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import models
import numpy as np
import pytest
from containers import read_container
from encoders import tiny_encoder
from language import tiny_llama
from product import HOSTING, OTHER_CODE, ROOT, Site, cli, free_port, refused, running
from workers import Run, finish

import cloister

FIXTURES = sorted((ROOT / "tests" / "fixtures").glob("v*"))
WITH_STORE = [folder for folder in FIXTURES if (folder / "store").exists()]


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def expected(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def check(outputs, expected):
    models.assert_close(outputs, {"y": np.float32(expected["y"])})


@pytest.mark.parametrize("cipher", ["aegis", "gcm"])
def test_sealed_models_and_keys(expected, cipher):
    inputs = {"x": np.float32(expected["x"])}
    model = cloister.Model(f"{cipher}.sealed", key="model.key")
    check(model.run(inputs), expected)
    assert model.metadata.labels == tuple(expected["labels"])
    assert model.metadata.preprocess == expected["preprocess"]

    cli("unseal", f"{cipher}.sealed", "--key", "model.key", "-o", f"{cipher}.onnx")
    check(models.judge(f"{cipher}.onnx", inputs), expected)
    assert cloister.Model(cloister.seal(f"{cipher}.onnx")).metadata == model.metadata


@pytest.mark.parametrize("expected", WITH_STORE, indirect=True, ids=lambda path: path.name)
def test_key_service_state_identity_and_trust_file(expected):
    with Site() as site:
        site.start()
        site.service = expected["service"]
        url = site.serve()
        check(cloister.connect(url).infer("aegis", {"x": expected["x"]}), expected)
        for token in Path().glob("*/client.token"):
            guest = shutil.copy("trust.toml", token.parent)
            check(cloister.connect(url, guest).infer("aegis", {"x": expected["x"]}), expected)
        version = cli("verify", url)["version"]
        again = site.deploy(
            "gcm.sealed", "--drop=aegis", "--key=model.key", "--name=models.example"
        )
        assert again == expected["service"]
        assert cli("verify", url)["version"] == version + 1
        site.stop_keys()
        site.start_keys()
        check(cloister.connect(site.serve()).infer("gcm", {"x": expected["x"]}), expected)


def test_an_upgrade_that_was_overlapping():
    shutil.copytree(ROOT / "tests/fixtures/overlap-v1", ".", dirs_exist_ok=True)
    trust = Path("trust.toml").read_text()
    with running("keys", *HOSTING, "--store=store") as keys:
        Path("trust.toml").write_text(re.sub(r"https://[\d.:]+", keys["url"], trust))
        [service] = cli("services", "list")["services"]
        flags = ["--models=.", "--keys", keys["url"], "--service", service["service"]]
        with running("serve", *HOSTING, *flags) as server:
            cli("verify", server["url"], "--export=now.pem")
    assert Path("now.pem").read_text() == Path("both.pem").read_text()


def test_a_function_a_policy_a_sealed_file_and_a_noted_instance():
    shutil.copytree(ROOT / "tests/fixtures/jobs-v1", ".", dirs_exist_ok=True)
    expected, me = json.loads(Path("expected.json").read_text()), "--identity=me.identity"
    cli("job", "unseal", "note.sealed", "-o", "note.txt")
    assert Path("note.txt").read_text() == expected["note"]
    assert cli("job", "check")["digest"] == expected["policy"]
    with running("job", "serve", *HOSTING) as other:
        refused(3, "another instance", "job", "put", other["url"], "/in/note=note.txt", me)
    user = f"--user={cloister.jobs.identity('me.identity')}"
    with running("functions", "serve", *HOSTING, "--registry=registry", user) as served:
        start = ["functions", "start", served["url"], expected["function"], "--party=me=me", me]
        started = cli(*start, "--trust", ROOT / "examples/jobs/trust.toml")
        assert [it["code"] for it in cli("job", "run", started["url"], me)["programs"]] == [0]


def test_the_container_can_be_read_from_its_specification_alone(small):
    digest = cli("seal", "m.onnx", "--cipher", "aes-256-gcm")["digest"]
    container = read_container("m.sealed", "m.key")
    assert (container.kind, container.digest) == (1, digest)
    panels = np.frombuffer(container.sections[1], np.float32).reshape(6, 24, 5, 5, 16)
    weights = np.moveaxis(panels, 4, 1).reshape(96, 24, 5, 5)
    assert (weights == models.small_weights(1)["secret_body"]).all()


def test_a_file_from_a_newer_release_is_not_called_damaged(small):
    data = bytearray(Path("m.sealed").read_bytes())
    data[8] = 200
    data[88:96] = hashlib.sha256(data[:88]).digest()[:8]
    Path("m.sealed").write_bytes(data)
    refused(2, ["format 200", "upgrade"], "plan", "m.sealed")


def test_a_run_file_with_several_workers():
    shutil.copytree(ROOT / "tests/fixtures/workers-v3", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    with running("keys", *HOSTING, "--store=store") as keys, Run(keys["url"]) as run:
        run.service, run.peers = expected["run"], [f"127.0.0.1:{free_port()}" for _ in range(2)]
        finish(run.start_all())
    assert run.collect()["weights_sha256"] == expected["weights_sha256"]


def test_the_second_versions():
    """Of the container, the model, the data set, the run file and `trust.seen`."""
    shutil.copytree(ROOT / "tests/fixtures/formats-2", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    collected = cli("runs", "collect", "done", "--key=job.key", "-o", "collected.sealed")
    assert collected["weights_sha256"] == expected["weights_sha256"]
    trained = cloister.train("deep.cfg", "deep.sealed", state="state", output="trained.sealed")
    assert trained.weights_sha256 == expected["deep_sha256"]

    with running("keys", *HOSTING, "--store=store") as keys:
        for path in Path().rglob("trust.toml"):
            path.write_text(re.sub(r"https://[\d.:]+", keys["url"], path.read_text()))
        hosting = ["--keys", keys["url"], "--service"]
        cli("runs", "start", *HOSTING[:2], *hosting, expected["run"], "--files=.", "--state=again")
        assert cli("runs", "collect", "again", "--key=job.key", "-o", "again.sealed") == {
            **collected,
            "sealed": "again.sealed",
        }
        with running("serve", *HOSTING, "--models=.", *hosting, expected["service"]) as server:
            for trust in "trust.toml", "ann/trust.toml":
                service = cloister.connect(server["url"], trust)
                [found] = service.infer("m", {"input": expected["x"]}).values()
                np.testing.assert_allclose(found, expected["y"], rtol=1e-5)
        # The trust file still lists the code that the owner has removed from the service.
        deployed = cli("deploy", "svc", "m=job.sealed", "--key=job.key", "--overlap")
        assert deployed["version"] == expected["version"] + 1
        assert OTHER_CODE in Path("trust.toml").read_text()
        assert OTHER_CODE not in deployed["measurements"]


def test_language_models_and_an_encoder():
    shutil.copytree(ROOT / "tests/fixtures/language-v3", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    for name, output, source in (
        ("blocks", "m.gguf", "m.gguf"),
        ("floats", "m", "m/model.safetensors"),
    ):
        model, known = cloister.Model(f"{name}.sealed", key="model.key"), expected[name]
        assert model.tokenize(expected["chat"]) == known["ids"]
        logits = model.run({"input_ids": np.array([known["ids"]])})["logits"][0, -1]
        assert logits[:8] == pytest.approx(known["logits"], abs=0.02)
        assert next(model.generate(expected["chat"], temperature=0)).id == logits.argmax()
        cli("unseal", f"{name}.sealed", "--key=model.key", "-o", output)
        assert hashlib.sha256(Path(source).read_bytes()).hexdigest() == known["sha256"]
    [vector] = cloister.Model("encoder.sealed", key="model.key").embed("the cat")
    assert vector == pytest.approx(expected["embedding"], abs=1e-4)


def test_a_table_and_its_model():
    shutil.copytree(ROOT / "tests/fixtures/tables-v3", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert cli("run", "m.sealed", "--input=t.csv")["predictions"] == pytest.approx(expected)
    again = cloister.train("m.sealed", "t.sealed", state="s", output="n.sealed", steps=1, lr=1e-9)
    found = cloister.Model(again.sealed).predict("t.csv")["prediction"]
    assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["chats", "reviews"])
def test_texts_are_sealed_as_they_were(name):
    shutil.copytree(ROOT / "tests/fixtures/text-v4", ".", dirs_exist_ok=True)
    model = tiny_llama("m") if name == "chats" else tiny_encoder("m", ["bad", "good"])
    cloister.seal_data(f"{name}.jsonl", model=model, output="new.sealed", cipher="aes-256-gcm")
    old, new = read_container(f"{name}.sealed", "data.key"), read_container("new.sealed", "new.key")
    assert (old.description, old.sections) == (new.description, new.sections)


def test_an_identity_a_receipt_an_audit_log_and_a_history():
    shutil.copytree(ROOT / "tests/fixtures/audit-v1", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert cli("plan", "m.sealed")["identity"] == expected["identity"]
    for receipt in ["r.cose", "--input=x.npy", "--output=y.npz"], ["t.json"]:
        assert cli("receipt", *receipt) == expected["receipt"]
    with Site() as site:
        site.start().service = expected["service"]
        assert cli("audit", "log") == expected["audit"]
        assert len(cli("services", "history", "svc")["versions"]) == 3
        shutil.rmtree("trust.history")
        assert cli("services", "history", "svc") == expected["history"]
        Path("m.key").unlink()
        cli("services", "rollback", "svc")
        answer = cloister.connect(site.serve("--audit=log")).infer("m", {"x": "x.npy"})
        models.assert_close(answer, dict(np.load("y.npz")))
