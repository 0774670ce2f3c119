"""The audit log: what it holds, who can read it, and what `cloister audit` notices."""

import csv
import fcntl
import io
import json
import os
import random
import re
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

import models
import numpy as np
import pytest
from language import tiny_llama
from product import (
    BINARY,
    HOSTING,
    OTHER_CODE,
    attempt,
    cli,
    eventually,
    flipped,
    free_port,
    refused,
    running,
    status,
)

import cloister

CALL = ["--input", "x.npy"]
RECORD = 512

pytestmark = pytest.mark.usefixtures("small")


def serving(site, *flags, place="log"):
    return running("serve", *HOSTING, *site.flags(), "--audit", place, *flags)


def summary(*flags):
    return [
        (it["caller"], it["model"], it["outcome"]) for it in cli("audit", "log", *flags)["records"]
    ]


def reported(cause, *flags):
    done = attempt("audit", "log", *flags)
    assert done.returncode == 3 and cause in done.stderr, done.stderr


@pytest.fixture
def written(site):
    """Two servers' finished logs. Gives the files in order: the first server has three."""
    site.deploy("m.sealed", "--audit")
    files = []
    for changes in 2, 0:
        with serving(site) as server:
            for change in range(changes + 1):
                if change:
                    cli("services", "invite", "svc", f"client{change}")
                service = cloister.connect(server["url"])
                for _ in range(3):
                    service.infer("m", {"x": "x.npy"})
        files += sorted(set(Path("log").iterdir()) - set(files))
    assert len(files) == 4 and len(summary()) == 12
    return files


def test_who_called_what_and_with_which_outcome(site):
    nodes, inputs = [models.node("Div", ["n", "i"], ["y"])], {"i": (np.int64, [1])}
    cli("seal", models.save("div.onnx", nodes, inputs, {"n": np.int64([6])}))
    cli("seal", tiny_llama("chat"))
    site.deploy("m.sealed", "+sum=div.sealed", "chat.sealed", "--audit")
    for name in "ann", "eve":
        cli("services", "invite", "svc", name)
    with serving(site) as server:
        url = server["url"]
        cli("infer", url, "--model=m", *CALL, "--receipt=r", "--trust=ann/trust.toml")
        service, eve = cloister.connect(url), cloister.connect(url, "eve/trust.toml")
        eve.infer("m", {"x": "x.npy"})
        with pytest.raises(cloister.InputError):
            service.infer("+sum", {"i": np.int64([0])})
        list(service.generate("chat", "hello", max_tokens=2))
        cli("services", "revoke", "svc", "eve")
        cli("verify", url, "--export=service.pem")
        with pytest.raises(cloister.AttestationError):
            eve.infer("m", {"x": "x.npy"})
        assert status(url) == 401
    assert summary() == [
        ("ann", "m", "answered"),
        ("eve", "m", "answered"),
        ("owner", "+sum", "invalid"),
        ("owner", "chat", "answered"),
        ("eve", "m", "unauthorized"),
        ("anonymous", None, "unauthorized"),
    ]
    whole, receipt = cli("audit", "log"), cli("receipt", "r")
    assert (whole["intact"], whole["notes"]) == (True, [])
    for name in "id", "identity", "version", "deployment":
        assert whole["records"][0][name] == receipt[name]
    assert [it[2] for it in summary("--caller=eve")] == ["answered", "unauthorized"]
    assert summary("--model=m@1", "--outcome=answered") == summary()[:2]
    assert summary("--since=2999-01-01") == summary("--until=2001-01-01") == []

    cli("audit", "log", "-o", "calls.jsonl")
    assert list(map(json.loads, Path("calls.jsonl").read_text().splitlines())) == whole["records"]
    rows = list(csv.DictReader(io.StringIO(attempt("audit", "log", "--format=csv").stdout)))
    assert [row["model"] for row in rows] == ["m", "m", "'+sum", "chat", "m", ""]
    refused(2, "overwritten", "audit", "log", "-o", "m.onnx", "--format=csv")
    for path in Path("log").iterdir():
        assert path.stat().st_size % RECORD == 0 and b"answered" not in path.read_bytes()


def test_only_owners_read_it_and_each_only_from_their_time(site):
    Path("other").mkdir()
    theirs = ["--trust=other/trust.toml"]
    backup = cli("init", "--keys", site.keys, "--simulated", *theirs)["owner"]
    site.deploy("m.sealed", "--audit")
    with serving(site) as server:
        cli("infer", server["url"], *CALL)
        shutil.copy("trust.toml", "other")
        refused(3, "only an owner", "audit", "log", *theirs)
        for key in backup, "none":
            cli("services", "set", "svc", "--backup-owner", key)
            cli("infer", server["url"], *CALL)
            if key == backup:
                found = cli("audit", "log", *theirs)
                assert [it["deployment"] for it in found["records"]] == [2]
                assert "cannot read them" in found["notes"][0]
    assert len(cli("audit", "log", "--offline", *theirs)["records"]) == 1
    assert len(summary()) == 3


def test_edits_reorderings_cuts_and_removals_are_reported(written):
    for path in written:
        good = path.read_bytes()
        *head, a, b = (good[at : at + RECORD] for at in range(0, len(good), RECORD))
        head = b"".join(head)
        changes = [(flipped(good, at), "edited") for at in (9, 300, len(head) + 60, len(good) - 1)]
        changes += [(head + b + a, "out of order"), (head + b, "gap"), (good + b, "out of order")]
        changes += [(head + a, "cut"), (good[:-7], "cut"), (b"", "header")]
        for changed, cause in changes:
            path.write_bytes(changed)
            reported(cause)
        path.unlink()
        reported({written[2]: "is cut", written[3]: "is missing"}.get(path, "leaves a gap"))
        path.write_bytes(good)
    shutil.copy(written[1], written[0])
    reported("another file's content")
    for path in written:
        path.unlink()
    reported("is missing")


def test_without_the_key_service_and_after_deleting_old_files(written, site):
    site.stop_keys()
    refused(1, "--offline", "audit", "log")
    assert len(summary("--offline")) == 12
    for path in written[:3]:
        path.unlink()
    reported("1 earlier servers are missing", "--offline")
    site.start_keys()
    reported("is missing")
    soon = datetime.now(timezone(timedelta(hours=-5))) + timedelta(seconds=1)
    assert cli("audit", "log", "--since", soon.isoformat())["intact"]
    assert cli("audit", "log", "--since=2999-01-01 12:30")["intact"]
    refused(2, "like 2026-06-01", "audit", "log", "--since=20260101")


def test_what_an_audit_has_seen_is_missed_after_a_rollback_of_the_key_service(site):
    site.deploy("m.sealed", "--audit")
    shutil.copytree("store", "earlier")
    with serving(site) as server:
        cli("infer", server["url"], *CALL)
    assert len(summary()) == 1
    site.stop_keys()
    shutil.rmtree("store")
    os.rename("earlier", "store")
    site.start_keys()
    [path] = Path("log").iterdir()
    path.write_bytes(path.read_bytes()[: -2 * RECORD])
    reported("is cut")


def test_all_logs_of_one_service_are_missed_beside_anothers(written, site):
    site.service = cli("deploy", "second", "m.sealed", "--audit")["service"]
    with serving(site) as server:
        cli("infer", server["url"], *CALL)
    for path in written:
        path.unlink()
    reported("all logs of svc are missing")
    assert len(summary("--service=second")) == 1


def test_a_server_whose_log_cannot_be_noted_gets_no_new_certificate(site):
    site.deploy("m.sealed", "--audit", "--certificate-age=3s")
    with serving(site) as server:
        cli("infer", server["url"], *CALL)
        lock = os.open("store", os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            eventually(lambda: attempt("infer", server["url"], *CALL).returncode, 20)
        finally:
            os.close(lock)
        eventually(lambda: attempt("infer", server["url"], *CALL).returncode == 0)


def test_a_former_backup_owners_word_for_code_is_not_enough(site):
    Path("other").mkdir()
    theirs = "--trust=other/trust.toml"
    backup = cli("init", "--keys", site.keys, "--simulated", theirs)["owner"]
    site.deploy("m.sealed", "--backup-owner", backup)
    cli("services", "set", site.service, "--audit", theirs)
    with serving(site) as server:
        cli("infer", server["url"], *CALL)
    cli("services", "set", "svc", "--backup-owner=none")
    assert len(summary()) == 1
    trust = Path("trust.toml")
    trust.write_text(re.sub(r"simulated:\w+", OTHER_CODE, trust.read_text()))
    reported("not listed", "--offline")


def test_a_missing_log_is_still_missed_after_a_migration(written, site):
    cli("services", "migrate", "--to", site.role("keys", "--store=new")["url"])
    assert cli("audit", "log")["notes"] == []
    written[3].unlink()
    reported("is missing")


def test_a_file_that_is_moved_away_goes_on_in_a_piece(site):
    site.deploy("m.sealed", "--audit")
    with serving(site) as server:
        cli("infer", server["url"], *CALL)
        [path] = Path("log").iterdir()
        moved = path.rename(path.name)
        cli("infer", server["url"], *CALL)
    moved.rename(path)
    assert len(summary()) == len(os.listdir("log")) == 2


def test_no_answer_leaves_without_its_record(site):
    site.deploy("m.sealed")
    with running("serve", *HOSTING, *site.flags()) as server:
        refused(
            1,
            ["nothing was changed", "--audit DIR"],
            "services",
            "set",
            "svc",
            "--audit",
            "--wait=1s",
        )
        cli("infer", server["url"], *CALL)
        cli("services", "set", "svc", "--audit", "--no-wait")
        refused(1, "requires an audit log", "infer", server["url"], *CALL)
    refused(2, "requires an audit log", "serve", *HOSTING, *site.flags())
    assert cli("deploy", "svc", "m.sealed")["audit"]

    with serving(site) as server:
        service = cloister.connect(server["url"], timeout=1)
        service.infer("m", {"x": "x.npy"})
        os.rename("log", "away")
        with pytest.raises(cloister.NetworkError):
            service.infer("m", {"x": "x.npy"})
        os.rename("away", "log")
        cli("infer", server["url"], *CALL)
        cli("services", "set", "svc", "--no-audit")
        before = summary()
        cli("infer", server["url"], *CALL)
    assert summary() == before


def test_strangers_get_few_records_and_are_all_counted(site):
    site.deploy("m.sealed", "--audit")
    with serving(site) as server:
        cli("verify", server["url"], "--export=service.pem")
        assert {status(server["url"], f"guess{n}") for n in range(300)} == {401}
        cli("infer", server["url"], *CALL)
    records, counts = cli("audit", "log")["records"], Counter()
    for record in records:
        counts[record["outcome"]] += record["count"]
    assert counts["unauthorized"] + counts["skipped"] == 300 and counts["answered"] == 1
    assert 100 <= len(records) < 120


def test_every_answer_is_in_the_log_after_random_kills(site):
    site.deploy("m.sealed", "--audit")
    port, chance, stop, x = free_port(), random.Random(1), threading.Event(), np.load("x.npy")
    line = [
        BINARY,
        "serve",
        *HOSTING[:2],
        f"--listen=127.0.0.1:{port}",
        *site.flags(),
        "--audit=log",
    ]
    received = []

    def call(_):
        while not stop.is_set():
            with suppress(cloister.NetworkError):
                service = cloister.connect(f"https://127.0.0.1:{port}", receipts=True)
                while not stop.is_set():
                    received.append(service.infer("m", {"x": x}).receipt)

    with ThreadPoolExecutor(4) as pool:
        calls = pool.map(call, range(4))
        try:
            for life in range(12):
                with subprocess.Popen(line, stdout=subprocess.DEVNULL) as server:
                    try:
                        # Every third one dies while it starts.
                        enough = len(received) + 20 * (life % 3)
                        eventually(lambda enough=enough: len(received) >= enough)
                        time.sleep(chance.uniform(0, 0.1))
                    finally:
                        server.kill()
        finally:
            stop.set()
        list(calls)
    found = cli("audit", "log", "--outcome=answered")
    ids = {receipt.id for receipt in cloister.check_receipt(b"".join(received))}
    assert len(ids) >= 240 and ids <= {record["id"] for record in found["records"]}
    assert "were killed" in found["notes"][0]
