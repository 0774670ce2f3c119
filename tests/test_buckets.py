"""The key service's store, models and a training run's state in object storage. All credentials are
fixed, so nothing here asks a metadata service."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import buckets
import models
import pytest
import training
from product import BINARY, HOSTING, attempt, cli, eventually, free_port, refused, running

import cloister

SLOW = pytest.mark.slow
# Its checkpoint is uploaded in several parts.
WIDE = training.CFG.replace("[connected]", "[connected]\noutput=500\nactivation=relu\n[connected]")


@pytest.fixture(autouse=True)
def _no_credentials(monkeypatch):
    for name in [*os.environ]:
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "STORAGE_", "CLOISTER_CREDENTIALS")):
            monkeypatch.delenv(name)


@pytest.fixture(params=["gs", pytest.param("s3", marks=SLOW), pytest.param("az", marks=SLOW)])
def bucket(request, monkeypatch):
    """Its credentials are in the environment, and in the folder `credentials`."""
    with buckets.KINDS[request.param]() as it:
        it.url = f"{request.param}://keys"
        Path("credentials").mkdir()
        for name, value in it.variables.items():
            monkeypatch.setenv(name, value)
            Path("credentials", name).write_text(f"{value}\r\n", "utf-8-sig")
        yield it


def settings(path="settings.toml", **values):
    Path(path).write_text("".join(f"{name} = {json.dumps(it)}\n" for name, it in values.items()))
    return path


def test_replicas_share_a_store_and_a_server_copies_its_models(bucket, small):
    store = ["--store", f"{bucket.url}/state"]
    with running("keys", *HOSTING, *store) as one, running("keys", *HOSTING, *store) as other:
        assert one["identity"] == other["identity"]
        for name, replica in ("a", one), ("b", other):
            cli(
                "init",
                "--keys",
                replica["url"],
                "--simulated",
                f"--trust={name}.toml",
                "--identity=owner.identity",
            )

        def deploy(number):
            trust = f"--trust={'ab'[number % 2]}.toml", "--identity=owner.identity"
            return cli("deploy", f"svc{number}", "m.sealed", *trust)["service"]

        with ThreadPoolExecutor(2) as threads:
            services = [it for _ in range(3) for it in threads.map(deploy, [2 * _, 2 * _ + 1])]
        assert len([name for name in bucket.names() if "record-" in name]) == len(services)
        bucket.put("models/new/m.sealed", Path("m.sealed").read_bytes())
        flags = [
            "--keys",
            other["url"],
            "--service",
            services[0],
            "--models",
            f"{bucket.url}/models",
        ]
        with running("serve", *HOSTING, *flags) as server:
            connected = cloister.connect(server["url"], trust="a.toml", identity="owner.identity")
            models.assert_close(connected.infer("m", {"x": "x.npy"}), small)


def test_a_killed_run_resumes_from_the_bucket_alone(bucket, site):
    training.prepare()
    Path("net.cfg").write_text(WIDE)
    ordered = cli("runs", "deploy", "job", "--model=net.cfg", "--data=d.sealed", "--steps=1000000")
    for name in ordered["files"]:
        bucket.put(f"run/files/{name}", Path(name).read_bytes())
    places = {"models": f"{bucket.url}/run/files", "state": f"{bucket.url}/run/state"}
    usual = {"keys": site.keys, "service": ordered["service"], "memory": "32MiB", **places}

    def start(scratch):
        path = settings(**usual, scratch=scratch, credentials="credentials", mirror_every=10)
        return subprocess.Popen(
            [BINARY, "simulate", "train", path], stderr=subprocess.PIPE, text=True
        )

    with start("first") as run:
        try:
            eventually(lambda: "run/state/report.sealed" in bucket.names())
        finally:
            run.kill()
    assert len(bucket.get("run/state/state")) > 5 << 20
    with start("second") as run:
        try:
            line = next(line for line in run.stderr if "training from step" in line)
        finally:
            run.kill()
    assert int(line.split("from step ")[1].split()[0]) >= 10


def test_a_runs_results_go_to_the_bucket(bucket, site):
    training.prepare()
    ordered = cli("runs", "deploy", "job", "--model=net.cfg", "--data=d.sealed")
    usual = {"keys": site.keys, "service": ordered["service"], "models": ".", "memory": "2MiB"}
    path = settings(**usual, state=f"{bucket.url}/state", credentials="credentials")
    assert attempt("simulate", "train", path).returncode == 0
    assert bucket.names() == {"state/state", "state/report.sealed", "state/trained.sealed"}
    assert cli("fleet", "sync", f"{bucket.url}/state", "results")["files"] == 2
    report = cli("runs", "report", "results/report.sealed", "--key=job.key")
    assert report["weights_sha256"] == training.train()[-1]["weights_sha256"]


def test_a_run_outlasts_errors_of_its_storage(site):
    training.prepare()
    ordered = cli("runs", "deploy", "job", "--model=net.cfg", "--data=d.sealed")
    with buckets.of_gs() as bucket:
        for name in ordered["files"]:
            bucket.put(f"files/{name}", Path(name).read_bytes())
        bucket.state.failures = (number % 3 == 0 for number in range(20))
        places = {"models": "gs://keys/files", "state": "gs://keys/state"}
        tables = {
            "gcs.endpoint": f"http://127.0.0.1:{bucket.port}",
            "gcs.token": bucket.state.token,
        }
        path = settings(
            keys=site.keys, service=ordered["service"], memory="2MiB", **places, **tables
        )
        assert attempt("simulate", "train", path).returncode == 0
        assert "state/trained.sealed" in bucket.names()


@pytest.mark.parametrize("source", ["folder", "settings"])
def test_a_replica_takes_new_credentials_without_a_restart(source):
    with buckets.of_gs() as bucket:
        url = f"127.0.0.1:{free_port()}"
        endpoint = bucket.variables["STORAGE_EMULATOR_HOST"]
        usual = {"listen": url, "store": "gs://keys/state"}
        Path("STORAGE_EMULATOR_HOST").write_text(endpoint)

        def give(token):
            Path("GOOGLE_OAUTH_ACCESS_TOKEN").write_text(token)
            tables = {"gcs.endpoint": endpoint, "gcs.token": token}
            return settings(**usual, **({"credentials": "."} if source == "folder" else tables))

        with subprocess.Popen([BINARY, "simulate", "keys", give(bucket.state.token)]) as replica:
            try:
                cli("init", "--keys", url, "--simulated")
                eventually(lambda: attempt("services", "list").returncode == 0)
                bucket.state.token = "second-token"
                assert "refuses the credentials" in attempt("services", "list").stderr
                give("second-token")
                eventually(lambda: attempt("services", "list").returncode == 0)
            finally:
                replica.kill()


@SLOW
def test_a_shared_access_signature_works_and_is_never_printed(monkeypatch):
    from azure.storage.blob import generate_container_sas

    token = generate_container_sas(
        buckets.ACCOUNT, "keys", buckets.KEY, permission="rl", expiry=datetime(2099, 1, 1)
    )
    with buckets.of_az() as bucket:
        bucket.put("m.sealed", b"sealed")
        for name, value in {
            **bucket.variables,
            "AZURE_STORAGE_KEY": "",
            "AZURE_STORAGE_SAS_TOKEN": token,
        }.items():
            monkeypatch.setenv(name, value)
        assert cli("fleet", "sync", "az://keys", "copy")["files"] == 1
    assert "sig=" not in refused(1, "check the endpoint", "fleet", "sync", "az://keys", "copy")


@pytest.mark.parametrize(
    ("store", "tables", "cause"),
    [
        ("s3://b", {}, "lack [s3]"),
        ("s3://b", {"s3.endpoint": "http://127.0.0.1:1"}, "access_key_id and secret_access_key"),
        ("gs://b", {"gcs.endpoint": "http://127.0.0.1:1"}, "service_account_key or token"),
        (
            "gs://b",
            {"gcs.endpoint": "http://127.0.0.1:1", "gcs.service_account_key": "/etc/passwd"},
            "JSON key",
        ),
        (
            "az://b",
            {"azure.endpoint": "http://127.0.0.1:1", "azure.account": "a"},
            "key or sas_token",
        ),
        ("gs://b", {"credentials": "."}, "GOOGLE_APPLICATION_CREDENTIALS"),
        ("gcs://b", {}, "not like s3://bucket/prefix, gs://"),
        ("GS:/b", {}, "not like s3://bucket/prefix, gs://"),
    ],
)
def test_a_bucket_without_credentials_is_refused_at_once(store, tables, cause):
    done = attempt("simulate", "keys", settings(listen="127.0.0.1:0", store=store, **tables))
    assert done.returncode and cause in done.stderr


def test_an_audit_log(bucket, small, site):
    place = f"{bucket.url}/audit"
    site.deploy("m.sealed", "--audit")
    flags = {"keys": site.keys, "service": site.service, "models": ".", "memory": "16MiB"}
    listen = f"127.0.0.1:{free_port()}"
    path = settings(listen=listen, audit=place, credentials="credentials", **flags)
    with subprocess.Popen([BINARY, "simulate", "serve", path]) as image:
        try:
            eventually(lambda: attempt("infer", f"https://{listen}", "-i", "x.npy").returncode == 0)
        finally:
            image.terminate()
    with running("serve", *HOSTING, *site.flags(), "--audit", place) as server:
        load = cli("load", server["url"], "--clients=4", "--duration=1s")
    found = cli("audit", place, "--outcome=answered")
    assert (len(found["records"]), found["servers"], found["notes"]) == (
        load["answered"] + 1,
        2,
        [],
    )
