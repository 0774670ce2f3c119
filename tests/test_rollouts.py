"""Changing a service's models while it runs, its history, and going back."""

import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import numpy as np
import pytest
from language import tiny_llama
from product import BINARY, HOSTING, OTHER_CODE, cli, eventually, flipped, refused, running

import cloister

CALL = ["--input", "x.npy"]
BRIEFLY = "--wait=1s"


@pytest.fixture
def two(small):
    """v2.sealed, and the folder `models` with only m.sealed. Gives both versions' answers."""
    cli("seal", models.small("v2.onnx", seed=2))
    Path("models").mkdir()
    shutil.copy("m.sealed", "models")
    return small, models.judge("v2.onnx", {"x": np.load("x.npy")})


def deployed(found):
    return [(model["name"], model["version"]) for model in found["models"]]


def test_a_deployment_that_a_server_could_not_follow_changes_nothing(two, site):
    site.deploy("m.sealed")
    url, again = site.serve("--memory=2MiB", models="models"), ["deploy", "svc", "m=v2.sealed"]
    refused(1, ["nothing was changed", 'model "m" is missing on 1 of 1'], *again, BRIEFLY)
    Path("models/v2.sealed").write_bytes(flipped(Path("v2.sealed").read_bytes(), 100_000))
    refused(1, "integrity", *again, BRIEFLY)
    cli("seal", models.small("big.onnx", shape=(1, 3, 600, 600)), "-o", "models/big.sealed")
    refused(1, "does not fit", "deploy", "svc", "m=models/big.sealed", BRIEFLY)
    assert cli("services", "show", "svc")["version"] == cli("infer", url, *CALL)["version"] == 1

    with subprocess.Popen([BINARY, *again], stderr=subprocess.PIPE, text=True) as waiting:
        assert any("waiting" in line for line in waiting.stderr)
        # Neither a revocation nor a staged file has to wait for the other.
        cli("services", "invite", "svc", "ann")
        cli("services", "revoke", "svc", "ann")
        assert cli("infer", url, *CALL)["version"] == 1
        os.replace(shutil.copy("v2.sealed", "copy"), "models/v2.sealed")
        waiting.stderr.read()
    assert waiting.returncode == 0 and cli("services", "show", "svc")["clients"] == []
    models.assert_close(cloister.connect(url).infer("m", {"x": "x.npy"}), two[1])


def test_a_server_at_another_replica_counts_too(two, site):
    site.deploy("m.sealed")
    site.serve()
    other = site.role("keys", "--store=store")["url"]
    with running("serve", *HOSTING, "--models=models", "--keys", other, "--service", site.service):
        eventually(lambda: len(list(Path("store").glob("servers-*"))) == 2)
        refused(1, "missing on 1 of 2", "deploy", "svc", "m=v2.sealed", "--wait=2s")
    assert cli("deploy", "svc", "m=v2.sealed")["version"] == 2


def test_servers_that_have_yet_to_find_a_restarted_key_service_count_too(two, site):
    site.deploy("m.sealed")
    server = site.role("serve", *site.flags("models"))
    eventually(lambda: list(Path("store").glob("servers-*")))
    os.kill(server["pid"], signal.SIGSTOP)
    try:
        site.stop_keys()
        site.start_keys()
        threading.Timer(1.5, os.kill, [server["pid"], signal.SIGCONT]).start()
        refused(1, "missing on 1 of 1", "deploy", "svc", "m=v2.sealed", BRIEFLY)
    finally:
        os.kill(server["pid"], signal.SIGCONT)


def test_withdrawing_a_model_or_code_never_waits(two, site):
    [usual] = cli("verify", site.keys)["policy"]["measurements"]
    site.deploy("m.sealed", "v2.sealed")
    url = site.serve(models="models")
    assert deployed(cli("deploy", "svc", "v2.sealed", "--drop=m", BRIEFLY)) == [("v2", 1)]
    refused(2, "no such model", "infer", url, "--model=m", *CALL)
    trust = Path("trust.toml")
    trust.write_text(trust.read_text().replace(f'"{usual}"', f'"{usual}", "{OTHER_CODE}"'))
    cli("seal", "m.onnx", "-o", "v3.sealed")
    assert (
        cli("deploy", "svc", "v2=v3.sealed", "--measurement", OTHER_CODE, BRIEFLY)["version"] == 3
    )


def test_clients_choose_a_kept_version(two, site, tmp_path_factory):
    site.deploy("m.sealed")
    url = site.serve()
    site.deploy("m=v2.sealed", "--keep=1")
    service = cloister.connect(url)
    for name, version in ("m", 2), ("m@1", 1), ("m@2", 2):
        answer = service.infer(name, {"x": "x.npy"})
        models.assert_close(answer, two[version - 1])
        assert answer.version == cli("infer", url, "--model", name, *CALL)["version"] == version
    assert len(service.metadata("m@1").labels) == 10 and not service.metadata("m").labels
    refused(2, ["no such model", "version 2"], "infer", url, "--model=m@3", *CALL)
    os.remove("m.sealed")
    shutil.move("models/m.sealed", elsewhere := tmp_path_factory.mktemp("elsewhere"))
    refused(1, "nothing was changed", "services", "rollback", "svc", BRIEFLY)
    shutil.move(elsewhere / "m.sealed", ".")
    assert deployed(cli("services", "rollback", "svc")) == [("m", 3), ("m", 1)]
    site.deploy("m=v2.sealed", "--keep=2")
    assert deployed(cli("services", "rollback", "svc", "--to=1")) == [("m", 5), ("m", 1)]


def test_history_and_a_rollback_that_brings_back_only_models(two, site):
    [usual] = cli("verify", site.keys)["policy"]["measurements"]
    code = ["--measurement", usual, "--measurement", OTHER_CODE]
    first = cli("init", "--keys", site.keys, "--simulated", "--force", *code)["owner"]
    Path("other").mkdir()
    theirs = "--trust=other/trust.toml"
    backup = cli("init", "--keys", site.keys, "--simulated", *code, theirs)["owner"]
    site.deploy("m.sealed", "--backup-owner", backup, "--public")
    refused(2, "no version with other models", "services", "rollback", "svc")
    cli("services", "invite", "svc", "eve")
    cli("deploy", site.service, "m=v2.sealed", "extra=v2.sealed", "--measurement", usual, theirs)
    cli("services", "revoke", "svc", "eve")
    Path("m.key").unlink()

    url, back = site.serve(), cli("services", "rollback", "svc")
    assert (deployed(back), back["clients"], back["measurements"]) == ([("m", 5)], [], [usual])
    assert not back["public"]
    models.assert_close(cloister.connect(url).infer("m", {"x": "x.npy"}), two[0])
    refused(3, "revoked", "infer", url, *CALL, "--trust=eve/trust.toml")
    assert deployed(cli("services", "rollback", "svc", "--to=3")) == [("m", 6), ("extra", 6)]
    refused(2, "no version 9", "services", "rollback", "svc", "--to=9")

    shutil.rmtree("trust.history")
    versions = cli("services", "history", "svc")["versions"]
    assert [it["signed_by"] for it in versions] == [first, first, backup, first, first, first]
    assert [it["changes"] for it in versions[1:4:2]] == [["invited eve"], ["revoked eve"]]
    assert {f"dropped the code {OTHER_CODE}", "turned off public access"} < {
        *versions[2]["changes"]
    }

    site.deploy("m=v2.sealed", "--drop=extra", "--forget-earlier")
    refused(2, "no key", "services", "rollback", "svc", "--to=1")


def test_history_is_guarded_paged_and_outlasts_a_migration(two, site):
    site.deploy("m.sealed")
    for _ in range(70):
        cloister.deploy("svc", "m=v2.sealed")
    shutil.rmtree("trust.history")
    victim = next(Path("store").glob("history-*"))
    victim.rename("aside")
    refused(3, "integrity check", "services", "history", "svc")
    Path("aside").rename(victim)
    cli("services", "migrate", "--to", site.role("keys", "--store=new")["url"])
    site.stop_keys()
    found = [it["version"] for it in cli("services", "history", "svc")["versions"]]
    assert found == [*range(1, 72), 73]
    assert deployed(cli("services", "rollback", "svc")) == [("m", 74)]
    cli("services", "delete", "svc")
    site.deploy("m=v2.sealed")
    refused(2, "no version", "services", "rollback", "svc")


def test_a_rollout_a_rollback_and_a_new_key_under_load_fail_no_request(two, site):
    for seed, name in enumerate(["chat", "chat2"]):
        cli("seal", tiny_llama(name, seed))
    shutil.copy("chat.sealed", "models")
    site.deploy("m.sealed", "chat.sealed", "--audit")
    urls = [site.serve("--audit=log", models="models") for _ in range(2)]
    stop, x, seen = threading.Event(), np.load("x.npy"), set()

    def call(number):
        service, count = cloister.connect(urls[number % 2]), 0
        while not stop.is_set():
            if number == 4:
                service = cloister.connect(urls)
            if number in (2, 3):
                assert len(list(service.generate("chat", [5], max_tokens=3, ignore_eos=True))) == 3
            else:
                answer = service.infer("m", {"x": x})
                models.assert_close(answer, two[answer.version == 2])
                seen.add(answer.version)
            count += 1
        return count

    def rekeyed():
        cli("rekey", "m.sealed")
        shutil.copy("m.sealed", "models/m-rekeyed.sealed")
        site.deploy("m.sealed", "chat.sealed")

    for name in "v2.sealed", "chat2.sealed":
        shutil.copy(name, "models")
    with ThreadPoolExecutor(5) as pool:
        counts = pool.map(call, range(5))
        try:
            for version, change in enumerate(
                [
                    lambda: None,
                    lambda: site.deploy("m=v2.sealed", "chat=chat2.sealed"),
                    lambda: cli("services", "rollback", "svc"),
                    rekeyed,
                ],
                1,
            ):
                change()
                eventually(lambda version=version: version in seen, 20)
        finally:
            stop.set()
            total = sum(counts)
    assert len(cli("audit", "log", "--outcome=answered")["records"]) >= total


def test_a_key_service_for_named_owners(two, site):
    site.deploy("m.sealed")
    cli("services", "invite", "svc", "ann")
    Path("other").mkdir()
    theirs = "--trust=other/trust.toml"
    named = cli("init", "--keys", site.keys, "--simulated", theirs)["owner"]
    site.stop_keys()
    listen = ["--platform=simulated", "--listen", site.keys.split("//")[1], "--store=store"]
    refused(2, "64 hex digits", "keys", *listen, "--owner=ann")
    with running("keys", *listen, "--owner", named):
        cli("deploy", "theirs", "m.sealed", theirs)
        for service in "new", "svc":
            refused(3, "only named owners", "deploy", service, "m=v2.sealed")
        cli("services", "revoke", "svc", "ann")
        cli("services", "delete", "svc")
        refused(3, "only named owners", "deploy", "svc", "m.sealed")
