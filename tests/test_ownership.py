"""An owner's changes, as running servers and their clients see them."""

import shutil
import ssl
import subprocess
import time
from pathlib import Path

import models
import numpy as np
import pytest
from product import attempt, cli, eventually, gauges, refused, self_signed, status, tool

import cloister

CALL = ["--input", "x.npy"]
ANN = ["--trust", "ann/trust.toml"]


@pytest.fixture
def server(small, site):
    site.deploy("m.sealed")
    return site.serve_for_stock_clients()


@pytest.fixture
def url(server):
    return server["url"]


def stranger(site):
    """Another identity, with a copy of the trust file."""
    Path("other").mkdir()
    shutil.copy("trust.toml", "other")
    flags = ["--trust", "other/trust.toml"]
    return flags, cli("init", "--keys", site.keys, "--simulated", *flags)["owner"]


def test_a_service_is_private_until_it_is_made_public(site, url):
    theirs, _ = stranger(site)
    refused(3, "private", "infer", url, *CALL, *theirs)
    assert cli("services", "set", "svc", "--public")["public"]
    assert cli("infer", url, *CALL, *theirs)["model"] == "m"
    assert status(url) == 200
    cli("services", "set", "svc", "--private")
    refused(3, "private", "infer", url, *CALL, *theirs)
    assert status(url) == 401


def test_an_invited_client_calls_until_revoked(small, site, url):
    invited = cli("services", "invite", "svc", "ann")
    cli("services", "invite", "svc", "bob")
    token = Path(invited["credential"])
    assert token.stat().st_mode & 0o777 == 0o600
    connected = cloister.connect(url, invited["trust"])
    models.assert_close(connected.infer("m", {"x": "x.npy"}), small)
    assert status(url, token.read_text().strip()) == 200
    assert status(url, token.read_text().strip()[:-1]) == 401
    refused(2, "revoke it first", "services", "invite", "svc", "ann", "-o", "again")
    refused(2, "no identity", "services", "delete", "svc", *ANN)

    site.deploy("m.sealed")
    cli("infer", url, *CALL, *ANN)
    assert cli("services", "revoke", "svc", "ann")["clients"] == [
        {"name": "bob", "credential": "token"}
    ]
    refused(3, "private", "infer", url, *CALL, *ANN)
    with pytest.raises(cloister.AttestationError):
        connected.infer("m", {"x": "x.npy"})
    cli("infer", url, *CALL, *ANN, "--credential", "bob/client.token")
    refused(2, "no client", "services", "revoke", "svc", "ann")


def test_a_client_certificate(url):
    own, other = self_signed("ann.pem"), self_signed("other.pem")
    assert cli("services", "invite", "svc", "ann", "--certificate", own)["credential"] is None
    cli("verify", url)
    assert [status(url, certificate=each) for each in (own, other, None)] == [200, 401, 401]
    refused(2, "no certificate", "services", "invite", "svc", "bob", "--certificate", "labels.txt")
    cli("services", "revoke", "svc", "ann")
    cli("verify", url)
    assert status(url, certificate=own) == 401


@pytest.mark.parametrize("key", ["rsa:2048", "ed25519", "rsa:1024", "rsa-pss"])
def test_client_certificates_as_openssl_makes_them(url, key):
    request = [
        "req",
        "-new",
        "-newkey",
        key,
        "-nodes",
        "-subj",
        "/CN=ann",
        "-keyout",
        "ann.pem",
        "-out",
        "csr",
    ]
    subprocess.run([tool("openssl"), *request], check=True, capture_output=True)
    signed = subprocess.check_output(
        ["openssl", "x509", "-req", "-in", "csr", "-signkey", "ann.pem"]
    )
    Path("ann.pem").write_bytes(Path("ann.pem").read_bytes() + signed)
    invite = ["services", "invite", "svc", "ann", "--certificate", "ann.pem"]
    if key in ("rsa:1024", "rsa-pss"):
        refused(2, "cannot check", *invite)
    else:
        cli(*invite)
        cli("verify", url)
        assert status(url, certificate="ann.pem") == 200


def test_only_an_owner_changes_a_service(site, url):
    theirs, key = stranger(site)
    changes = [
        ["deploy", site.service, "m.sealed"],
        ["services", "set", site.service, "--public"],
        ["services", "invite", site.service, "ann"],
        ["services", "rotate", site.service],
        ["services", "delete", site.service],
    ]
    for change in changes:
        refused(3, "not an owner", *change, *theirs)
    assert cli("services", "show", "svc")["version"] == 1

    assert cli("services", "set", "svc", "--backup-owner", key)["backup_owner"] == key
    for change in changes[:-1]:
        cli(*change, *theirs)
    cli("services", "set", "svc", "--private", *theirs)
    cli("infer", url, *CALL, *theirs)
    refused(3, "only the first owner", "services", "set", "svc", "--backup-owner", "none", *theirs)
    cli("services", "set", "svc", "--backup-owner", "none")
    refused(3, "not an owner", *changes[-1], *theirs)
    refused(3, "private", "infer", url, *CALL, *theirs)
    cli("infer", url, *CALL)


def test_rotation_and_host_names(url):
    cli("services", "set", "svc", "--public", "--name", "models.example", "--name", "10.1.2.3")
    cli("verify", url)
    leaf = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(("127.0.0.1", url.split(":")[2])))
    assert b"models.example" in leaf and bytes([10, 1, 2, 3]) in leaf
    assert status(url) == 200
    refused(2, "not a host name", "services", "set", "svc", "--name", "a b")

    cli("services", "rotate", "svc")
    cli("verify", url, "--export", "new.pem")
    assert status(url, authority="new.pem") == 200
    with pytest.raises(ssl.SSLCertVerificationError):
        status(url)


def test_a_running_server_takes_up_new_models_and_deletion(site, server, url):
    Path("elsewhere").mkdir()
    cli("seal", models.small("m.onnx", seed=2), "-o", "elsewhere/m.sealed")
    site.deploy("elsewhere/m.sealed")
    expected, service = models.judge("m.onnx", {"x": np.load("x.npy")}), cloister.connect(url)
    models.assert_close(service.infer("m", {"x": "x.npy"}), expected)
    assert [each["service"] for each in cli("services", "list")["services"]] == [site.service]

    assert cli("services", "delete", "svc")["deleted"]
    refused(3, "has deleted", "infer", url, *CALL)
    eventually(lambda: gauges(server["metrics"])["ready"] == 0)
    with pytest.raises(cloister.Error, match="deleted"):
        service.infer("m", {"x": "x.npy"})
    assert cli("services", "list")["services"] == []
    refused(2, "no service", "services", "rotate", "svc")

    site.deploy("elsewhere/m.sealed")
    eventually(lambda: attempt("infer", url, *CALL).returncode == 0)


def test_the_old_model_never_answers_for_one_that_the_host_holds_back(site, url, tmp_path_factory):
    away = tmp_path_factory.mktemp("owner") / "m.sealed"
    cli("seal", models.small("m.onnx", seed=2), "-o", away)
    site.deploy(away, "--no-wait")
    refused(1, "not the deployed file", "infer", url, *CALL)
    shutil.copy(away, "new.sealed")
    eventually(lambda: attempt("infer", url, *CALL).returncode == 0)


def test_serving_goes_on_while_the_key_service_is_down(small, site, url):
    cli("services", "set", "svc", "--public")
    cli("verify", url)
    site.stop_keys()
    assert status(url) == 200
    models.assert_close(cloister.connect(url).infer("m", {"x": "x.npy"}), small)
    refused(1, "cannot reach", "verify", url)

    site.start_keys()
    cli("services", "set", "svc", "--private")
    eventually(lambda: status(url) == 401)


def test_certificates_renew_and_one_that_cannot_expires(site, server, url):
    def expiry():
        return gauges(server["metrics"])["certificate_expiry_timestamp_seconds"]

    cli("services", "set", "svc", "--public", "--certificate-age", "4s")
    eventually(lambda: gauges(server["metrics"])["deployment_version"] == 2)
    first = expiry()
    assert first <= time.time() + 4
    eventually(lambda: expiry() > first)

    site.stop_keys()
    eventually(lambda: time.time() > expiry() + 1)
    with pytest.raises(ssl.SSLCertVerificationError, match="expired"):
        status(url)
    assert gauges(server["metrics"])["ready"] == 0
    refused(1, "cannot reach", "infer", url, *CALL)
    site.start_keys()
    eventually(lambda: attempt("infer", url, *CALL).returncode == 0)
