"""What each program is built from."""

import json
import re
import subprocess

import pytest
import trusted_code
from product import ROOT


def dependencies(package):
    line = ["cargo", "tree", "--locked", "--edges=normal", "--prefix=none", "-p", package]
    return set(re.findall(r"^\S+", subprocess.check_output(line, cwd=ROOT, text=True), re.M))


@pytest.mark.parametrize("role", trusted_code.ROLES)
def test_a_role_has_only_the_crates_on_its_list(role):
    """After a change that is meant, `make trusted-code` rewrites the list for review."""
    listed = (trusted_code.LISTS / f"{role}.txt").read_text()
    assert trusted_code.listing(role) == listed
    assert not re.search(r"^cloister-(cli|client|fleet|media|owner|text)$", listed, re.M)


def test_the_client_has_no_server_and_no_engine():
    found = dependencies("cloister-client")
    assert "cloister-protocol" in found
    ours = "keys", "serve", "train", "jobs", "roles", "engine", "kernels", "formats"
    assert not found & {"wasmtime", *(f"cloister-{name}" for name in ours)}


def test_a_crate_uses_only_the_layers_that_the_manual_puts_above_it():
    table = (ROOT / "docs/architecture.md").read_text().split("## Crates")[1].split("\n## ")[0]
    order = [f"cloister-{name}" for name in re.findall(r"^\|[^|]*\| `(\w+)` \|", table, re.M)]
    line = ["cargo", "metadata", "--locked", "--no-deps", "--format-version=1"]
    packages = json.loads(subprocess.check_output(line, cwd=ROOT))["packages"]
    assert sorted(order) == sorted(package["name"] for package in packages)
    for package in packages:
        used = {it["name"] for it in package["dependencies"] if it["kind"] is None and "path" in it}
        assert used <= set(order[: order.index(package["name"])]), package["name"]
