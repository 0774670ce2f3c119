"""What a program can reach, and what stops it."""

import json
import re
from pathlib import Path

import parties
import pytest
from parties import (
    ABSENT,
    ACCESS,
    FAULT,
    LOOP,
    NO_SPACE,
    NOT_CAPABLE,
    NOT_PERMITTED,
    NOT_SOCKET,
    bench,
    instance,
    join,
    probe,
    program,
    write,
)

INPUTS = {"/in/a": b"A", "/secret/s": b"S", "/work/given": b"G"}
RIGHTS = {"read": ["/in/", "/work/"], "write_to": ["/work/", "/drop/", "/one"]}


def outcomes(job, expected):
    assert dict(zip(expected, job.run(*expected), strict=True)) == expected


def test_every_operation_against_every_right():
    with bench(INPUTS, **RIGHTS) as job:
        outcomes(
            job,
            {
                "read in/a": "A 0",
                "read in/none": ABSENT,
                "write in/a x": ACCESS,
                "write in/new x": ACCESS,
                "unlink in/a": ACCESS,
                "mkdir in/d": ACCESS,
                "touch in/a": ACCESS,
                "cut in/a 0": NOT_CAPABLE,
                "write work/w W": 0,
                "read work/w": "W 0",
                "mkdir work/d": 0,
                "rename work/w work/d/w": 0,
                "write drop/x X": 0,
                "read drop/x": ACCESS,
                "list drop": 0,
                "rename drop/x work/x": ACCESS,
                "link drop/x work/x": ACCESS,
                "link work/d/w drop/w": ACCESS,
                "unlink drop/x": 0,
                "mkdir one": ACCESS,
                "rename work/d one": ACCESS,
                "write one 1": 0,
                "write other 1": ACCESS,
                "list .": "drop in work script 0",
                "rmdir drop": ACCESS,
                "rename work moved": ACCESS,
                # What a party has put in stays as it is, even where the program may write.
                "write work/given x": ACCESS,
                "unlink work/given": ACCESS,
                "rename work/given work/g": ACCESS,
                "rename work/d/w work/given": ACCESS,
                "link work/given work/g": ACCESS,
                "accept 3": NOT_SOCKET,
                "stray": FAULT,
            },
        )
        hidden = [
            "secret/s",
            "secret/none",
            "secret",
            "none",
            "programs/probe.wasm",
            "run/probe/stdout",
        ]
        verbs = [
            "read {}",
            "write {} x",
            "stat {}",
            "list {}",
            "unlink {}",
            "rename {} work/x",
            "link {} work/x",
        ]
        assert set(job.run(*(verb.format(path) for verb in verbs for path in hidden))) == {ACCESS}
        assert [job.party.get(path) for path in INPUTS] == [*INPUTS.values()]


def test_no_way_out_by_dots_or_links():
    with bench(INPUTS, **RIGHTS) as job:
        outcomes(
            job,
            {
                "read in/../secret/s": ACCESS,
                "read ../etc/passwd": NOT_CAPABLE,
                "read /etc/passwd": NOT_CAPABLE,
                "read etc/passwd": ACCESS,
                "read in/../../in/a": NOT_CAPABLE,
                "read secret/../in/a": ACCESS,
                "read work/../in//./a": "A 0",
                "write work/../secret/s x": ACCESS,
                "symlink ../secret/s work/file": 0,
                "read work/file": ACCESS,
                "write work/file x": ACCESS,
                "link work/file work/hard": ACCESS,
                "symlink .. work/up": 0,
                "read work/up/secret/s": ACCESS,
                "read work/up/in/a": "A 0",
                "write work/up/in/a x": ACCESS,
                "read work/up/..": NOT_CAPABLE,
                "symlink /secret/s work/absolute": NOT_PERMITTED,
                "symlink ../../.. work/out": 0,
                "list work/out": NOT_CAPABLE,
                "symlink loop work/loop": 0,
                "read work/loop": LOOP,
                "link in/a work/a": ACCESS,
                "link in work/in": NOT_PERMITTED,
                "rename in/a work/a": ACCESS,
                "symlink ../in/a drop/link": 0,
                "read drop/link": ACCESS,
            },
        )


def test_a_right_over_everything_leaves_inputs_and_records_alone():
    with bench(read=["/"], write_to=["/"]) as job:
        script = [
            "write script x",
            "write programs/probe.wasm x",
            "write run/probe/exit 0",
            "rename run r",
        ]
        assert job.run(*script, "write new x") == [ACCESS] * 4 + [0]


@pytest.mark.parametrize(
    ("line", "outcome", "detail"),
    [
        ("spin", "out-of-time", "`cpu` of 300ms"),
        ("sleep 100000000", "out-of-time", "`cpu` of 300ms"),
        ("hog", "trapped", "`memory` of 32 MiB"),
        ("recurse", "trapped", "stack"),
        ("trap", "trapped", "unreachable"),
    ],
)
def test_a_program_that_is_stopped_changes_nothing(line, outcome, detail):
    cpu = "300ms" if outcome == "out-of-time" else "60s"
    with bench(limits={"cpu": cpu, "memory": "32MiB"}, **RIGHTS) as job:
        job.run("write work/old whole", "write work/gone here")
        job.run("write work/old half", "write work/new half", "unlink work/gone", line)
        assert (job.exit.outcome, job.exit.code) == (outcome, None) and detail in job.exit.detail
        assert job.party.files("/work") == {"/work/gone": 4, "/work/old": 5}
        assert job.run("read work/old", "write work/new kept", "exit 3") == ["whole 0", 0]
        assert (job.exit.code, job.party.get("/work/new")) == (3, b"kept")


def test_file_bombs_end_at_the_limits():
    with bench(limits={"storage": "8MiB", "files": 50}, **RIGHTS) as job:
        script = [
            "stat work",
            "fill work/big",
            "unlink work/big",
            "write work/x x",
            "cut work/x 99999999999",
        ]
        assert job.run(*script, "crowd work/") == [0, NO_SPACE, 0, 0, NO_SPACE, NO_SPACE]
        assert len(job.party.files("/work")) == 50 - 2
        peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
        assert int(peak[0]) < (8 + 48) << 10


@pytest.mark.parametrize(("clock", "step"), [("none", None), ("1h", 3600 * 10**9)])
def test_the_clock_is_as_coarse_as_the_policy_says(clock, step):
    with bench(limits={"clock": clock}) as job:
        before, _, after = (
            int(str(line).split()[0]) for line in job.run("clock", "sleep 5", "clock")
        )
        assert before == after and (before > 0 == before % step if step else before == 0)


def test_what_cannot_run_says_why():
    Path("empty.wasm").write_bytes(b"\0asm\1\0\0\0")
    Path("cut.wasm").write_bytes(probe().read_bytes()[:1000])
    for module, cause in (
        ("empty.wasm", "_start"),
        ("cut.wasm", "not a Wasm module"),
        (probe(True), "does not list"),
    ):
        with bench(module=module, native=parties.NATIVES[:3]) as job:
            assert job.run() == [] and job.exit.outcome == "unrunnable" and cause in job.exit.detail


def test_a_pipeline_branches_and_stops_at_a_failure():
    scripts = {
        "make": "write w/flag 1",
        "yes": "write w/yes 1",
        "no": "write w/no 1",
        "fail": "exit 1",
        "late": "write w/late 1",
    }
    steps = ["make", {"if_exists": "/w/flag", "then": ["yes"], "else": ["no"]}, "fail", "late"]
    write(
        parties={"me": {"write": ["/programs/", "/in/"], "read": ["/w/", "/run/"], "run": ["all"]}},
        programs={
            name: program(probe(), stdin=f"/in/{name}", read=["/in/"], write=["/w/"])
            for name in scripts
        },
        pipelines={"all": {"steps": steps}},
    )
    with instance() as started:
        me = join(started, "me")
        for name, script in scripts.items():
            me.put(f"/programs/{name}.wasm", probe())
            me.put(f"/in/{name}", script.encode())
        assert {done.program: done.code for done in me.run(check=False)} == {
            "make": 0,
            "yes": 0,
            "fail": 1,
        }
        assert [*me.files("/w")] == ["/w/flag", "/w/yes"]
        assert json.loads(me.get("/run/fail/exit"))["outcome"] == "exited"


def observed(secret_script, look):
    """What a program without rights to a secret prints, in a run after one that has seen it."""
    scripts = {"spy": secret_script, "echo": look}
    rights = {"spy": {"write": ["/hidden/", "/top"]}, "echo": {"write": ["/out/", "/own"]}}
    rights["echo"]["read"] = ["/in/echo", "/out/", "/own"]
    write(
        nonce=secret_script + look,
        limits={"runs": 2, "storage": "256KiB", "files": 20},
        parties={"me": {"write": ["/programs/", "/in/"], "read": ["/"], "run": [*scripts]}},
        programs={
            name: program(probe(), stdin=f"/in/{name}", **{"read": ["/in/spy"], **rights[name]})
            for name in scripts
        },
    )
    with instance() as started:
        me = join(started, "me")
        for name, script in scripts.items():
            me.put(f"/programs/{name}.wasm", probe())
            me.put(f"/in/{name}", script.encode())
        me.run("spy", check=False)
        me.run("echo", check=False)
        return me.get("/run/echo/stdout").decode(), me.files("/out")


@pytest.mark.parametrize(
    ("secret_script", "look"),
    [
        ("write hidden/a x\ncut hidden/a 100000", "stat out\nfill out/big"),
        ("write hidden/a x\nwrite hidden/b x", "stat out\ncrowd out/"),
        ("write hidden/a x\nwrite hidden/b x", "write out/a x\ninode out/a\nnumbers out"),
        ("write top x\nunlink top\nwrite top x", "write own x\nnumbers ."),
    ],
    ids=["storage", "files", "inodes", "cookies"],
)
def test_a_program_learns_nothing_from_an_earlier_run_of_another(secret_script, look):
    printed, files = observed("", look)
    assert printed.startswith("0\n") and observed(secret_script, look) == (printed, files)


def test_inode_numbers_tell_files_apart_and_a_listing_can_be_continued():
    with bench(INPUTS, **RIGHTS) as job:
        script = ["write work/a x", "link work/a work/b", "inode work/a", "inode work/b"]
        *_, first, linked, other, before, _, _, after = job.run(
            *script, "inode in/a", "numbers work", "unlink work/a", "write work/c x", "numbers work"
        )
        assert first == linked != other
        inode = first.split()[0]
        assert before.split()[3:] == [f"{inode}:4", f"{inode}:5", "0"]
        assert [entry.split(":")[1] for entry in after.split()[:-1]] == ["1", "2", "3", "5", "6"]
