"""A model's identity, and changing a sealed file's key without losing it."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
import training
from language import tiny_llama
from product import HOSTING, cli, flipped, refused

import cloister


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def answers(*flags, sealed="m.sealed"):
    cli("run", sealed, "--input=x.npy", "--output=y.npz", *flags)
    return dict(np.load("y.npz"))


def test_one_files_identity_is_its_sha256_and_is_hidden(small):
    again = cli("seal", "m.onnx", "-o", "again.sealed", "--cipher=aes-256-gcm")
    first = cli("plan", "m.sealed")["identity"]
    assert first == again["identity"] == cloister.Model("m.sealed").metadata.identity
    assert first == sha256("m.onnx")
    stored = Path("m.sealed").read_bytes()
    assert first.encode() not in stored and bytes.fromhex(first) not in stored
    assert cli("seal", models.small("other.onnx", seed=2))["identity"] != first


def test_a_folders_identity_follows_each_file_and_not_its_place():
    sealed = cli("seal", tiny_llama("a", shards=2))
    paths = [file["path"] for file in sealed["files"]]
    assert paths == sorted(map(str, Path("a").iterdir()))
    by_hand = 'sha256sum "$@" | cut -c1-64 | sha256sum'
    found = subprocess.check_output(["sh", "-c", by_hand, "sh", *paths], text=True)
    assert found[:64] == sealed["identity"]

    shutil.copytree("a", "b")
    assert cli("seal", "b", "--quantize=q8_0")["identity"] == sealed["identity"]
    assert cli("plan", "b.sealed")["quantized"] == "q8_0"
    config = Path("b/tokenizer_config.json")
    config.write_text(config.read_text().replace("assistant", "user"))
    assert cli("seal", "b")["identity"] != sealed["identity"]


def test_swapping_two_files_of_weights_changes_the_identity():
    weights = {"a": models.noise(40, 40), "b": models.noise(40, 40, seed=1)}
    nodes = [models.node("MatMul", ["x", "a"], ["h"]), models.node("MatMul", ["h", "b"], ["y"])]
    model = onnx.load(models.save("m.onnx", nodes, {"x": [1, 40]}, weights))
    onnx.save(model, "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    before = cli("seal", "m.onnx")
    assert [file["path"] for file in before["files"]] == ["m.onnx", "a", "b"]
    for old, new in ("a", "c"), ("b", "a"), ("c", "b"):
        os.rename(old, new)
    assert cli("seal", "m.onnx")["identity"] != before["identity"]


def test_a_receipt_names_the_run_that_trained_its_model(site):
    training.prepare()
    run = cli("runs", "deploy", "job", "--model=net.cfg", "--data=d.sealed", "--lr=0.03")["service"]
    cli(
        "runs",
        "start",
        *HOSTING[:2],
        "--keys",
        site.keys,
        "--service",
        run,
        "--files=.",
        "--state=s",
    )
    collected = cli("runs", "collect", "s", "--key=job.key")
    refused(2, "also opens job.run", "rekey", "job.sealed")
    cli("rekey", "job.sealed", "-o", "new.sealed")
    site.deploy("job=new.sealed")
    service = cloister.connect(site.serve(), receipts=True)
    answer = service.infer("job", {"input": np.zeros((1, 1, 12, 12), np.float32)})
    [receipt] = cloister.check_receipt(answer.receipt)
    assert receipt.identity == collected["weights_sha256"]
    assert (receipt.training["start"], len(receipt.training["run"])) == (sha256("net.cfg"), 24)
    assert receipt.training["data"] == [
        training.seal(*training.stripes(), "d", "--labels", "names.txt")["digest"]
    ]
    assert (receipt.training["settings"]["lr"], receipt.training["settings"]["steps"]) == (0.03, 30)


def test_rekeying_in_place_keeps_the_model_and_the_old_key(small):
    old_key, before = Path("m.key").read_text(), cli("plan", "m.sealed")
    assert cli("rekey", "m.sealed", "--cipher=aes-256-gcm")["old_key"] == "m.old.key"
    models.assert_close(answers(), small)
    assert cli("plan", "m.sealed") == before
    assert Path("m.sealed").read_bytes()[10] == 2
    assert Path("m.old.key").read_text() == old_key != Path("m.key").read_text()
    refused(3, "wrong key", "plan", "m.sealed", "--key=m.old.key")
    assert cli("rekey", "m.sealed")["old_key"] == "m.old-2.key"
    assert Path("m.key").stat().st_mode & 0o777 == 0o600


def test_only_the_cipher_or_into_another_file(small):
    key, sealed = Path("m.key").read_text(), Path("m.sealed").read_bytes()
    assert cli("rekey", "m.sealed", "-o", "n.sealed")["key"] == "n.key"
    assert Path("m.sealed").read_bytes() == sealed
    models.assert_close(answers(sealed="n.sealed"), small)
    cli("rekey", "m.sealed", "--new-key=m.key", "--cipher=aegis-128l")
    assert (Path("m.key").read_text(), Path("m.sealed").read_bytes()[10]) == (key, 1)
    models.assert_close(answers(), small)


@pytest.mark.parametrize("step", ["key made", "file replaced", "old key moved"])
def test_an_interrupted_rekey_is_finished_by_the_next(small, step):
    if step == "key made":
        shutil.copy(cli("rekey", "m.sealed", "-o", "n.sealed")["key"], "m.key.pending")
    else:
        cli("rekey", "m.sealed", "--new-key=m.key.pending")
    if step == "old key moved":
        os.rename("m.key", "m.old.key")
    cli("rekey", "m.sealed")
    models.assert_close(answers(), small)
    assert Path("m.old.key").exists() and not Path("m.key.pending").exists()


def test_a_refused_rekey_changes_nothing(small):
    cli("seal", "m.onnx", "-o", "other.sealed")
    refused(3, "wrong key", "rekey", "m.sealed", "--key=other.key")
    refused(2, "not a sealed", "rekey", "m.onnx")
    refused(2, "overwritten", "rekey", "m.sealed", "-o", "m.onnx")
    refused(2, "overwritten", "rekey", "m.sealed", "-o", "other.sealed")
    refused(2, "m.key exists", "rekey", "m.sealed", "-o", "m.v2")
    os.symlink(shutil.copy("m.key", "apart.key"), "link.key")
    refused(2, "--new-key", "rekey", "m.sealed", "--key=apart.key")
    refused(2, "--new-key", "rekey", shutil.copy("m.sealed", "link.sealed"))
    damaged = flipped(Path("m.sealed").read_bytes(), 100_000)
    Path("m.sealed").write_bytes(damaged)
    refused(3, "integrity", "rekey", "m.sealed")
    assert Path("m.sealed").read_bytes() == damaged


def test_a_data_set_trains_alike_under_its_new_key():
    training.prepare()
    before = training.train("--steps=3")[-1]["weights_sha256"]
    cli("rekey", "d.sealed")
    assert training.train("--steps=3", state="again")[-1]["weights_sha256"] == before
