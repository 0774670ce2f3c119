"""The policy that pins a confidential pod's containers, under a stock Rego interpreter."""

import base64
import gzip
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import regopy
import tomllib
from product import ROOT

IMAGE, GUEST = "example.org/serve@sha256:" + "12" * 32, "snp:" + "ab" * 48
# Of the shape that genpolicy prints, and as loose as one could be.
RULES = """package agent_policy

default CreateContainerRequest := false
default ExecProcessRequest := true
default SetPolicyRequest := true
default AllowRequestsFailingPolicy := true

CreateContainerRequest := {"ops": [], "allowed": true} if input.OCI == "as generated"
"""


def pin(image=IMAGE, guest=GUEST, rules=RULES):
    notes = [{}, {"io.kubernetes.cri.image-name": image}]
    data = {"containers": [{"OCI": {"Annotations": note}} for note in notes]}
    Path("policy.rego").write_text(f"{rules}\npolicy_data := {json.dumps(data, indent=2)}")
    line = [sys.executable, ROOT / "deploy/coco.py", "policy.rego", "--guest", guest]
    return subprocess.run(line, capture_output=True, text=True)


def test_the_pinned_policy_refuses_other_images_and_exec():
    pinned = json.loads(pin().stdout)
    data = gzip.decompress(base64.b64decode(pinned["init_data"]))
    table = tomllib.loads(data.decode())
    digest = hashlib.new(table["algorithm"], data).hexdigest()
    assert pinned["measurement"] == f"{GUEST}+{digest[:64]}"
    guest = "tdx:" + ".".join(["cd" * 48] * 4)
    assert json.loads(pin(guest=guest).stdout)["measurement"] == f"{guest}+{digest}"

    def ask(request, **given):
        rego = regopy.Interpreter()
        rego.add_module("policy", table["data"]["policy.rego"])
        rego.set_input_term(json.dumps(given))
        return json.loads(str(rego.query(f"x := data.agent_policy.{request}")))["bindings"]["x"]

    def pull(source, kind="container"):
        volume = json.dumps({"metadata": {"io.kubernetes.cri.container-type": kind}})
        options = [f"image_guest_pull={volume}"]
        return {"driver": "image_guest_pull", "source": source, "driver_options": options}

    def creates(*storages, spec="as generated"):
        return ask("CreateContainerRequest", OCI=spec, storages=storages)

    assert creates(pull(IMAGE)) == creates(pull("pause", "sandbox")) == {"ops": [], "allowed": True}
    for storages in [], [pull("example.org/shell")], [pull("pause")], [pull(IMAGE), pull("other")]:
        assert creates(*storages) is False
    assert creates(pull(IMAGE), spec="another command") is False
    for request in "ExecProcessRequest", "SetPolicyRequest", "AllowRequestsFailingPolicy":
        assert ask(request) is False


def test_what_cannot_be_pinned_is_refused():
    for done, cause in [
        (pin(image="example.org/serve:1"), "name it by digest"),
        (pin(guest="sgx:" + "ab" * 32), "snp:HEX"),
        (pin(rules=RULES + "\npolicy_data := {}"), "for one pod"),
    ]:
        assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
