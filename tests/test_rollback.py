"""A host that edits, rewinds, forks or loses the key service, and owners who move away from one."""

import json
import os
import shutil
from pathlib import Path

import pytest
from product import (
    HOSTING,
    OTHER_CODE,
    cli,
    eventually,
    flipped,
    gauges,
    refused,
    running,
    wiretap,
)

CALL = ["--input", "x.npy"]
ANN = ["--trust", "ann/trust.toml"]
SUCCESSOR = ["keys", "--platform", OTHER_CODE, "--listen", "127.0.0.1:0"]

pytestmark = pytest.mark.usefixtures("small")


def restore(copy):
    for path in Path(copy).iterdir():
        os.replace(shutil.copy(path, "restoring"), Path("store", path.name))


def test_an_edited_store(site):
    site.deploy("m.sealed")
    site.stop_keys()
    start, head = ["keys", *HOSTING, "--store", "store"], Path("store/head")
    refused(3, "another measurement", *SUCCESSOR, "--store", "store")
    for path in head, *Path("store").glob("sealed-*"):
        good = path.read_bytes()
        for position in range(0 if path == head else 8, len(good), 23):
            path.write_bytes(flipped(good, position))
            refused(3, "store/head", *start)
        path.write_bytes(good)
    head.rename("head")
    refused(3, "head is missing", *start)
    Path("head").rename(head)

    site.start_keys()
    [record] = Path("store").glob("record-*")
    good = record.read_bytes()
    record.write_bytes(flipped(good, 150))
    refused(3, "integrity check", "serve", *HOSTING, *site.flags())
    record.unlink()
    refused(3, "integrity check", "services", "show", "svc")
    record.write_bytes(good)
    cli("infer", site.serve(), *CALL)


def test_a_rolled_back_store_is_refused_by_all_who_saw_more(site):
    site.deploy("m.sealed")
    cli("services", "invite", "svc", "ann")
    cli("services", "invite", "svc", "bob")
    shutil.copytree("store", "before")
    cli("services", "revoke", "svc", "bob")
    server = site.serve_with_metrics()
    url = server["url"]
    cli("infer", url, *CALL, *ANN)
    cli("services", "invite", "svc", "eve")
    eventually(lambda: gauges(server["metrics"])["deployment_version"] == 5)

    restore("before")
    refused(3, "rolled back", "services", "show", "svc")
    # A replica that starts afresh cannot know.
    site.stop_keys()
    site.start_keys()
    for trust in "trust.toml", "ann/trust.toml", "eve/trust.toml":
        refused(3, ["rolled back", "found version 3"], "infer", url, *CALL, "--trust", trust)
    refused(3, "rolled back", "deploy", "svc", "m.sealed")
    refused(3, "private", "infer", url, *CALL, "--trust", "bob/trust.toml")

    mended = cli("deploy", "svc", "m.sealed", "--anew")
    assert (mended["version"], [each["name"] for each in mended["clients"]]) == (6, ["ann", "eve"])
    cli("infer", site.serve(), *CALL, *ANN)


def test_a_server_that_is_cut_off_loses_its_clients(site):
    site.deploy("m.sealed")
    cli("services", "invite", "svc", "ann")
    shutil.copytree("store", "fork")
    fork = site.role("keys", "--store", "fork")["url"]
    stale = site.role("serve", "--models", ".", "--keys", fork, "--service", site.service)["url"]
    cli("infer", stale, *CALL, *ANN)
    cli("services", "invite", "svc", "bob")
    refused(3, "older deployment", "infer", stale, *CALL, *ANN)
    cli("services", "rotate", "svc")
    refused(3, "does not have the identity", "infer", stale, *CALL, *ANN)


def test_tightening_leaves_no_trust_in_what_looser_code_made(site):
    [usual] = cli("verify", site.keys)["policy"]["measurements"]
    site.stop_keys()
    shutil.rmtree("store")
    for name, code in ("loose", [usual, OTHER_CODE]), ("tight", [usual]):
        Path(name).write_text(f"measurements = {json.dumps(code)}")
    loose = site.enter_context(running(*SUCCESSOR, "--store", "store", "--policy", "loose"))["url"]
    cli(
        "init",
        "--keys",
        loose,
        "--simulated",
        "--measurement",
        usual,
        "--measurement",
        OTHER_CODE,
        "--force",
    )
    service = cli("deploy", "svc", "m.sealed", "--public", "--measurement", usual)["service"]
    flags = ["--models", ".", "--service", service]
    old = site.role("serve", *flags, "--keys", loose)["url"]

    tight = site.role("keys", "--store", "store", "--policy", "tight", "--peer", loose)["url"]
    cli("init", "--keys", tight, "--simulated", "--force")
    refused(3, "does not have the identity", "infer", old, *CALL)
    cli("infer", site.role("serve", *flags, "--keys", tight)["url"], *CALL)
    refused(3, "refuses this replica", "serve", *HOSTING, *flags, "--keys", loose)


@pytest.mark.parametrize("occasion", ["upgrade", "loss"])
def test_a_dismissed_backup_owner_who_is_first_at_a_new_key_service(site, occasion):
    Path("other").mkdir()
    theirs = ["--trust", "other/trust.toml"]
    site.deploy(
        "m.sealed",
        "--backup-owner",
        cli("init", "--keys", site.keys, "--simulated", *theirs)["owner"],
    )
    cli("services", "set", site.service, "--name", "a.example", *theirs)
    new = site.role("keys", "--store", "new")["url"]
    assert cli("services", "migrate", "--to", new, *theirs)["services"] == []
    cli("services", "set", "svc", "--backup-owner", "none")

    trust = Path("other/trust.toml")
    usual = trust.read_text()
    trust.write_text(usual.replace('" = 2', f'" = {2**53 - 1}'))
    refused(3, "so high a version", "deploy", site.service, "m.sealed", "--anew", *theirs)
    trust.write_text(usual.replace('" = 2', '" = 100'))
    cli("deploy", site.service, "m.sealed", "--public", "--anew", *theirs)
    if occasion == "upgrade":
        [found] = cli("services", "migrate", "--to", new)["services"]
    else:
        cli("init", "--keys", new, "--simulated", "--force")
        found = cli("deploy", "svc", "m.sealed", "--recover")
    assert (found["backup_owner"], found["public"], found["version"]) == (None, False, 102)


def test_a_platform_that_cannot_seal_lives_as_long_as_one_replica():
    env = {**os.environ, "CLOISTER_SIMULATED_CHIP": "none"}
    replica = ["keys", *HOSTING, "--store", "store"]
    with running(*replica, env=env) as first:
        with running(*replica, "--peer", first["url"], env=env) as second:
            assert second["identity"] == first["identity"]
        assert [path.name for path in Path("store").iterdir()] == ["head"]
    refused(3, ["no peer gave it", "deploy again"], *replica)


def test_an_upgrade_moves_only_what_each_owner_approves(site):
    site.deploy("m.sealed")
    cli("services", "invite", "svc", "ann")
    Path("other").mkdir()
    theirs = ["--trust", "other/trust.toml"]
    cli("init", "--keys", site.keys, "--simulated", *theirs)
    stays = cli("deploy", "theirs", "m.sealed", *theirs)["service"]
    server = site.serve_with_metrics()
    key = bytes.fromhex(Path("m.key").read_text().split(":")[1])
    Path("m.key").unlink()

    streams = []
    new = site.enter_context(running(*SUCCESSOR, "--store", "new"))["url"]
    new = site.enter_context(wiretap(new, streams))
    refused(3, ["not approved", OTHER_CODE], "services", "migrate", "--to", new)
    [moved] = cli("services", "migrate", "--to", new, "--measurement", OTHER_CODE)["services"]
    assert moved["service"] == site.service and not any(key in stream for stream in streams)
    assert cli("verify", new)["key_service"] == OTHER_CODE

    # A running server follows the owner's word. A client must approve the new code too.
    eventually(lambda: gauges(server["metrics"])["deployment_version"] == moved["version"])
    refused(3, ["has moved", OTHER_CODE], "infer", server["url"], *CALL, *ANN)
    assert cli("services", "show", "theirs", *theirs)["version"] == 1
    refused(2, "no service", "serve", *HOSTING, "--models", ".", "--keys", new, "--service", stays)

    site.stop_keys()
    site.keys = new
    shutil.copy("trust.toml", "ann")
    cli("infer", site.serve(), *CALL, *ANN)
