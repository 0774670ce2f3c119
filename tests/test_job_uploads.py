"""A run waits for whole folders, and putting them in can be resumed."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

import pytest
from parties import as_party, instance, join, pem, probe, program, stock, write
from product import BINARY, attempt, cli, eventually, refused

import cloister

NAMES = [f"{n:02}" for n in range(12)]
WHOLE = " ".join(NAMES) + " 0\n"


def policy(ann=(), **more):
    parties = {
        "ann": {"write": ["/in/"], **dict(ann)},
        "bob": {"write": ["/programs/", "/script"], "read": ["/run/"], "run": ["probe"]},
    }
    programs = {"probe": program(probe(), stdin="/script", read=["/script", "/in/"])}
    write(parties=parties, programs=programs, **more)
    Path("data").mkdir(exist_ok=True)
    for name in NAMES:
        Path("data", name).write_text(name)


def ready(started):
    """Bob, who has put in a program that lists /in/."""
    bob = join(started, "bob")
    bob.put("/programs/probe.wasm", probe())
    bob.put("/script", b"list in\n")
    return bob


def listed(bob):
    bob.run()
    return bob.get("/run/probe/stdout").decode()


def assert_waits(started, name="bob"):
    refused(2, ["ann's /in/", "job complete"], *as_party(name, "run", started))
    status = join(started, name).status()
    assert (status.missing, status.runs_done) == (["/in/"], 0)


@pytest.mark.parametrize("starter", ["ann", "bob"])
def test_a_put_that_is_killed_holds_the_run_back_and_resumes(starter):
    policy(ann={"run": ["probe"], "read": ["/in/"]})
    # The command stalls at this pipe.
    Path("data/05").unlink()
    os.mkfifo("data/05")
    with instance() as started:
        bob, put = ready(started), as_party("ann", "put", started, "/in/=data")
        with subprocess.Popen([BINARY, *put], stderr=subprocess.DEVNULL) as stalled:
            try:
                eventually(lambda: len(join(started, "ann").files()) == 5)
            finally:
                stalled.kill()
        assert_waits(started, starter)
        Path("data/05").unlink()
        Path("data/05").write_text("05")
        done = attempt(*put, "--json")
        assert "5 of the files were there already" in done.stderr
        assert [file["path"] for file in json.loads(done.stdout)["files"]] == [
            f"/in/{name}" for name in NAMES
        ]
        assert listed(bob) == WHOLE
        assert len(cli(*put)["files"]) == len(NAMES)


def test_single_files_wait_for_their_writers_word():
    policy()
    with instance() as started:
        bob = ready(started)
        assert_waits(started)
        assert (
            "runs wait for /in/" in attempt(*as_party("ann", "put", started, "/in/=data/00")).stderr
        )
        assert_waits(started)
        refused(3, "does not let bob write /in/", *as_party("bob", "complete", started, "/in/"))
        bob.complete()
        assert_waits(started)
        assert cli(*as_party("ann", "complete", started))["missing"] == []
        assert listed(bob) == "00 0\n"


def test_a_part_of_a_folder_does_not_complete_it():
    policy()
    with instance() as started:
        bob, ann = ready(started), join(started, "ann")
        ann.put("/in/first", "data")
        assert_waits(started)
        ann.put("/in/", "data", partial=True)
        assert_waits(started)
        ann.complete("/in")
        assert listed(bob) == "first " + WHOLE


def test_starting_the_run_is_the_writers_word():
    policy(ann={"run": ["probe"]})
    with instance() as started:
        bob, ann = ready(started), join(started, "ann")
        ann.put("/in/a", b"a")
        assert_waits(started)
        ann.run()
        assert bob.get("/run/probe/stdout") == b"a 0\n"


def test_an_optional_folder_is_absent_or_whole():
    policy(files={"/in/": {"optional": True}}, limits={"runs": 2})
    with instance() as started:
        bob, ann = ready(started), join(started, "ann")
        assert listed(bob) == "0\n"
        cli(*as_party("ann", "put", started, "/in/=data", "--partial"))
        with pytest.raises(cloister.InputError, match="ann's /in/"):
            bob.run()
        ann.put("/in/", "data")
        assert listed(bob) == WHOLE


def test_a_branch_waits_for_the_folder_that_it_looks_in():
    write(
        parties={"ann": {"write": ["/in/"]}, "bob": {"write": ["/programs/"], "run": ["all"]}},
        programs={"probe": program(probe())},
        pipelines={"all": {"steps": [{"if_exists": "/in/flag", "then": ["probe"]}]}},
    )
    with instance() as started:
        join(started, "bob").put("/programs/probe.wasm", probe())
        refused(2, "ann's /in/flag", *as_party("bob", "run", started))
        join(started, "ann").complete()
        cli(*as_party("bob", "run", started))


@pytest.mark.parametrize("rewritable", [False, True])
def test_the_same_bytes_can_be_put_again_in_a_full_quota(rewritable):
    policy(ann={"quota": "48KiB"}, files={"/in/": {"rewritable": rewritable}})
    with instance() as started:
        bob, ann = ready(started), join(started, "ann")
        for _ in range(2):
            ann.put("/in/", "data")
            ann.put("/in/00", b"00")
        for other in b"xx", b"0", b"000":
            with pytest.raises(cloister.BudgetError if rewritable else cloister.InputError):
                ann.put("/in/00", other)
        assert listed(bob) == WHOLE


def test_a_changed_file_is_refused_before_anything_is_sent():
    policy()
    with instance() as started:
        bob = ready(started)
        cli(*as_party("ann", "put", started, "/in/=data"))
        Path("data/-new").write_text("new")
        Path("data/07").write_text("70")
        refused(2, ["/in/07", "other content"], *as_party("ann", "put", started, "/in/=data"))
        assert listed(bob) == WHOLE


def test_the_cost_of_small_files_is_stated_before_any_is_sent():
    policy(ann={"quota": "44KiB", "read": ["/in/"]})
    assert "rounded up to 4 KiB" in str(cloister.jobs.check())
    with instance() as started:
        causes = ["12 files take 48 KiB", "rounded up to 4 KiB"]
        refused(4, causes, *as_party("ann", "put", started, "/in/=data"))
        assert join(started, "ann").files() == {}


def test_a_stock_client_resumes_and_completes():
    policy()
    with instance() as started, stock(started, pem("ann")) as call:
        bob = ready(started)
        assert call("POST", "/complete/in/")[0] == call("POST", "/begin/in/")[0] == 200
        assert call("PUT", "/files/in/a", b"A")[0] == call("PUT", "/files/in/a", b"A")[0] == 200
        assert_waits(started)
        sha256 = hashlib.sha256(b"A").hexdigest()
        assert json.loads(call("GET", "/uploaded/")[1]) == [
            {"path": "/in/a", "bytes": 1, "sha256": sha256}
        ]
        for method, route in ("GET", "uploaded"), ("POST", "begin"), ("POST", "complete"):
            assert call(method, f"/{route}/programs/")[0] == 403
            assert call(method, f"/{route}/in/a")[0] == 400
        assert json.loads(call("POST", "/complete/")[1])["missing"] == []
        assert listed(bob) == "a 0\n"


def test_a_job_gets_the_key_of_one_file_unless_several_need_it():
    policy(ann={"read": ["/in/"]})
    for name in "a", "b":
        Path(name).write_text("first")
        cli("job", "seal", name)
    cli("job", "seal", "a", "-o", "c.sealed", "--key=b.key")
    with instance() as started:
        ann = join(started, "ann")
        for name in "a.key", "b.key":
            ann.put(f"/in/{name}", Path(name))
        Path("given").write_bytes(ann.get("/in/a.key"))
        assert ann.get("/in/b.key") == Path("b.key").read_bytes()
    unseal = ["job", "unseal", "a.sealed", "--key=given", "-o", "back"]
    cli(*unseal)
    assert Path("back").read_text() == "first"
    Path("a").write_text("second")
    cli("job", "seal", "a")
    refused(3, "wrong key", *unseal)
