#!/usr/bin/env python3
"""Pins the containers of a confidential pod. Its VM's measurement covers none of them.

From the policy that `genpolicy --raw-out` prints for one pod, this makes one that also refuses any
image but the pod's own, any exec and any new policy. It prints, in JSON, the init data for the
chart and the measurement for the trust file.
"""

import argparse
import base64
import gzip
import hashlib
import json
import re
from pathlib import Path

from artifacts import LAUNCH_DATA_BYTES, Refusal, main

REFUSED = [
    "ExecProcessRequest",
    "WriteStreamRequest",
    "SetPolicyRequest",
    "AllowRequestsFailingPolicy",
]
# The generated rules let the guest pull any image, whatever name the pod's annotation has.
RULES = """
default CreateContainerRequest := false

CreateContainerRequest := generated_CreateContainerRequest if {
    pulls := [storage | some storage in input.storages; storage.driver == "image_guest_pull"]
    count(pulls) == 1
    is_pinned(pulls[0])
}

is_pinned(pull) if pull.source in pinned_images

# For these the agent unpacks the guest's own pause image, and pulls nothing.
is_pinned(pull) if {
    count(pull.driver_options) == 1
    startswith(pull.driver_options[0], "image_guest_pull=")
    volume := json.unmarshal(trim_prefix(pull.driver_options[0], "image_guest_pull="))
    volume.metadata["io.kubernetes.cri.container-type"] == "sandbox"
}
"""


def images_of(policy: str, path: Path) -> list[str]:
    try:
        [_, data] = policy.split("\npolicy_data := ")
        notes = [entry["OCI"]["Annotations"] for entry in json.loads(data)["containers"]]
        images = {note.get("io.kubernetes.cri.image-name") for note in notes} - {None}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Refusal(f"{path} is not what `genpolicy --raw-out` prints for one pod") from None
    for image in images:
        if not re.fullmatch(r"[!-~]+@sha256:[0-9a-f]{64}", str(image)):
            raise Refusal(f"{image!r} can change; name it by digest, and generate the policy again")
    if not images:
        raise Refusal(f"{path} names no image; generate it from the rendered chart")
    return sorted(images)


def pin(arguments: argparse.Namespace) -> str:
    found = re.fullmatch(r"(snp):[0-9a-f]{96}|(tdx):([0-9a-f]{96}\.?){4}", arguments.guest.lower())
    if not found:
        raise Refusal("write the guest's measurement without a suffix: snp:HEX or tdx:HEX.HEX.…")
    policy = arguments.policy.read_text("utf-8-sig", "replace")
    images = images_of(policy, arguments.policy)
    names = "|".join([*REFUSED, "CreateContainerRequest"])
    policy = re.sub(rf"(?m)^(\s*(?:default\s+)?)({names})\b", r"\1generated_\2", policy)
    refusals = "".join(f"{name} := false\n" for name in REFUSED)
    policy += f"\n\npinned_images := {json.dumps(images)}\n{refusals}{RULES}"
    entry = json.dumps(policy, ensure_ascii=False)
    data = f'version = "0.1.0"\nalgorithm = "sha384"\n\n[data]\n"policy.rego" = {entry}\n'.encode()
    digest = hashlib.sha384(data).digest()[: LAUNCH_DATA_BYTES[found[1] or found[2]]]
    pinned = {
        "measurement": f"{found[0]}+{digest.hex()}",
        "images": images,
        "init_data": base64.b64encode(gzip.compress(data, mtime=0)).decode(),
    }
    return json.dumps(pinned, indent=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=Path)
    parser.add_argument("--guest", required=True, help="the measurement of the runtime class's VM")
    parser.set_defaults(action=pin)
    main(parser)
