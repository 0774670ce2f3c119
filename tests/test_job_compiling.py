"""The compiler's memory is part of what a policy allows."""

import re
from pathlib import Path

import pytest
from parties import instance, join, program, write

import cloister


def leb(number):
    more = number > 127
    return bytes([number & 127 | more << 7]) + (leb(number >> 7) if more else b"")


def module(path, count, body=b""):
    """A command with `count` functions, of which the first does nothing."""
    functions = [b"\0\x0b", *[b"\0" + body + b"\x0b"] * (count - 1)]
    sections = {
        1: b"\1\x60\0\0",
        3: leb(count) + bytes(count),
        7: b"\1\6_start\0\0",
        10: leb(count) + b"".join(leb(len(each)) + each for each in functions),
    }
    parts = (bytes([kind]) + leb(len(content)) + content for kind, content in sections.items())
    Path(path).write_bytes(b"\0asm\1\0\0\0" + b"".join(parts))
    return path


def policy(path, quota="16MiB", **limits):
    me = {"write": ["/programs/"], "read": ["/run/"], "run": ["it"], "quota": quota}
    write(limits=limits, parties={"me": me}, programs={"it": program(path)})
    return cloister.jobs.check()


def test_the_figure_has_room_to_compile_what_the_quota_admits():
    path = module("it.wasm", 1)
    none = policy(path, compile_memory="0").memory_bytes
    assert policy(path, compile_memory="100MiB").memory_bytes == none + (100 << 20)
    assert policy(path).memory_bytes == none + ((4 + 64 * 16) << 20)
    assert "of which 68 MiB is the `compile_memory`" in str(policy(path, quota="1MiB"))


@pytest.mark.parametrize(
    ("count", "body"), [(1500, b""), (2, b"\x10\0" * 4000)], ids=["many", "long"]
)
def test_a_module_that_would_not_fit_is_refused_before_it_costs_a_run(count, body):
    path = module("it.wasm", count, body)
    policy(path, memory="1MiB", compile_memory="6MiB")
    with instance() as started, pytest.raises(cloister.BudgetError, match="of 6 MiB") as refusal:
        join(started, "me").put("/programs/it.wasm", path)

    (enough,) = re.findall(r'at least "(\w+)"', str(refusal.value))
    policy(path, memory="1MiB", compile_memory=enough)
    with instance() as started:
        me = join(started, "me")
        me.put("/programs/it.wasm", path)
        assert me.run()[0].code == 0
