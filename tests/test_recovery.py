"""A key service that has lost its state, or that a host has swapped for an empty one."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from product import BINARY, HOSTING, attempt, cli, eventually, gauges, refused, running, tool

import cloister

CALL = ["--input", "x.npy"]
DEPLOY = ["deploy", "svc", "m.sealed"]
PINNED = "not the key service that the trust file pins"

pytestmark = pytest.mark.usefixtures("small")


def lose_the_state(site):
    """Gives the identity of the empty key service that is then at the same URL."""
    site.stop_keys()
    shutil.rmtree("store")
    return site.start_keys()["identity"]


def pin(trust="trust.toml"):
    return next(iter(re.findall(r'key_service = "(\w+)"', Path(trust).read_text())), None)


def repin(trust, identity=None):
    line = f'key_service = "{identity}"\n' if identity else ""
    Path(trust).write_text(re.sub(r"key_service = .*\n", line, Path(trust).read_text()))


def clients(service):
    return [client["name"] for client in service["clients"]]


@pytest.fixture
def older(site):
    """Flags for a copy of the owner's folder, from before Bob and a backup owner were shut out."""
    site.deploy(
        "m.sealed", "--backup-owner", cli("init", *init(site), "--trust=t", "--identity=i")["owner"]
    )
    for name in "ann", "bob":
        cli("services", "invite", "svc", name)
    shutil.copytree("trust.seen", "older/trust.seen")
    for name in "trust.toml", "owner.identity":
        shutil.copy(name, "older")
    cli("services", "revoke", "svc", "bob")
    cli("services", "set", "svc", "--backup-owner", "none")
    return ["--trust", "older/trust.toml"]


def init(site):
    return ["--keys", site.keys, "--simulated"]


def test_the_key_service_is_pinned_at_first_use(site):
    identity = cli("verify", site.keys)["identity"]
    assert pin() == identity
    site.stop_keys()
    assert "not attested yet" in attempt("init", *init(site), "--trust=early.toml").stderr
    assert pin("early.toml") is None
    assert site.start_keys()["identity"] == identity
    cli(*DEPLOY, "--trust=early.toml")
    assert pin("early.toml") == identity

    lose_the_state(site)
    repin("early.toml")
    cli("init", *init(site), "--force", "--trust=early.toml")
    refused(3, PINNED, "deploy", "new", "m.sealed", "--trust=early.toml")
    cli("init", *init(site), "--force")
    for command in DEPLOY, [*DEPLOY, "--anew"], ["deploy", "new", "m.sealed"], ["services", "list"]:
        refused(3, [PINNED, "--recover"], *command)


@pytest.mark.parametrize("knows", ["the pin", "the record", "the version", "the new pin"])
def test_an_older_folder_readmits_nobody(site, older, knows):
    identity = lose_the_state(site)
    if knows != "the pin":
        repin(older[1], identity if knows == "the new pin" else None)
    if knows == "the version":
        shutil.rmtree("older/trust.seen")
    refused(3, "--recover", *DEPLOY, *older)

    recovered = cli(*DEPLOY, "--recover", *older)
    assert (clients(recovered), recovered["backup_owner"], pin(older[1])) == ([], None, identity)
    url = site.serve()
    cli("infer", url, *CALL, *older)
    refused(3, PINNED, "infer", url, *CALL, "--trust=bob/trust.toml")
    repin("bob/trust.toml", identity)
    refused(3, "private", "infer", url, *CALL, "--trust=bob/trust.toml")


def test_a_recovery_restores_who_is_named(site, older):
    server = site.serve_with_metrics()
    identity, backup = (
        lose_the_state(site),
        cli("init", *init(site), "--trust=t", "--identity=i")["owner"],
    )
    refused(2, ["cannot be restored", '["ann"]'], *DEPLOY, "--recover", "--client=bob")
    recovered = cli(*DEPLOY, "--recover", "--client=ann", "--backup-owner", backup)
    assert (clients(recovered), recovered["backup_owner"]) == (["ann"], backup)
    eventually(lambda: gauges(server["metrics"])["deployment_version"] == recovered["version"])
    repin("ann/trust.toml", identity)
    cli("infer", server["url"], *CALL, "--trust=ann/trust.toml")

    # Where nothing is lost, the flag takes nobody out.
    cloister.deploy("svc", "m.sealed", recover=True)
    assert clients(cli("services", "show", "svc")) == ["ann"]


def test_a_client_without_a_pin_holds_to_the_key_service_that_it_has_seen(site):
    site.deploy("m.sealed", "--public")
    repin(shutil.copy("trust.toml", "client.toml"))
    cli("infer", site.serve(), *CALL, "--trust=client.toml")
    lose_the_state(site)
    site.deploy("m.sealed", "--public", "--recover")
    refused(3, PINNED, "infer", site.serve(), *CALL, "--trust=client.toml")


def test_a_pinned_client_follows_a_move_and_pins_the_successor(site):
    site.deploy("m.sealed")
    cli("services", "invite", "svc", "ann")
    url, ann = site.serve(), [*CALL, "--trust=ann/trust.toml"]
    with running("keys", *HOSTING, "--store=new") as new:
        cli("services", "migrate", "--to", new["url"])
        assert pin() == new["identity"]
        eventually(lambda: attempt("infer", url, *ann).returncode == 0)
    with running("keys", *HOSTING[:3], new["url"].split("//")[1], "--store=empty"):
        refused(3, PINNED, "infer", url, *ann)


@pytest.mark.parametrize(
    ("fault", "cause"), [("flock:error=ENOSYS", "locked"), ("fsync:error=EINVAL", "synced")]
)
def test_a_folder_that_could_lose_a_change_is_no_store(fault, cause):
    strace = [tool("strace"), "-f", "-o", "/dev/null", "-e", f"inject={fault}"]
    line = [*strace, BINARY, "keys", *HOSTING, "--store=store"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and f"cannot be {cause}" in done.stderr
    assert list(Path("store").iterdir()) == []
