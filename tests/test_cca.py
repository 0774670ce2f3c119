"""Arm's two reference tokens. They are signed with published test keys, not by silicon."""

import json
import random
from pathlib import Path

import cbor2
import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils
from product import attempt, cli, flipped, refused, shared

PLATFORM, REALM, REALM_KEY = 44234, 44241, 44237
CHECK = ["evidence", "token", "--platform=cca"]


def reference(name):
    folder = shared("attestation")
    cases = json.loads((folder / "expected-cloud.json").read_text())
    [case] = [case for case in cases if case["name"] == f"cca/{name}"]
    token, anchor = (folder / case["files"][part]["file"] for part in ("token", "trust_anchor"))
    return case["claims"], token.read_bytes(), anchor


@pytest.fixture(params=["tf_rmm", "draft_ffm"])
def claims(request):
    """Writes `token` and `anchor.json`."""
    claims, token, anchor = reference(request.param)
    Path("token").write_bytes(token)
    Path("anchor.json").write_bytes(anchor.read_bytes())
    return claims


def checked():
    return cli(*CHECK, "--collateral=anchor.json")


def write_trust(found):
    cli("init", "--keys=127.0.0.1:1", "--measurement", found["pin"])
    usual = Path("trust.toml").read_text()
    rules = '[cca]\nfirmware = ["{firmware}"]\nkeys.{instance_id} = "{platform_key}"\n'
    return usual, rules.format(**found)


def with_part(token, label, part):
    return cbor2.dumps(cbor2.CBORTag(399, {**cbor2.loads(token).value, label: part}))


def signed_anew(token, label, change):
    """`change` gets the claims of one half, and the new key as a point."""
    protected, _, payload, _ = cbor2.loads(cbor2.loads(token).value[label]).value
    key = ec.generate_private_key(ec.SECP384R1())
    form = serialization.Encoding.X962, serialization.PublicFormat.UncompressedPoint
    point = key.public_key().public_bytes(*form)
    payload = cbor2.dumps(change(cbor2.loads(payload), point))
    message = cbor2.dumps(["Signature1", protected, b"", payload])
    parts = utils.decode_dss_signature(key.sign(message, ec.ECDSA(hashes.SHA384())))
    signature = b"".join(part.to_bytes(48, "big") for part in parts)
    signed = cbor2.dumps(cbor2.CBORTag(18, [protected, {}, payload, signature]))
    Path("token").write_bytes(with_part(token, label, signed))
    return point


def test_a_reference_token_gives_its_claims(claims):
    found = checked()
    same = "measurement", "rem", "personalization", "lifecycle", "instance_id", "implementation_id"
    assert all(found[name] == claims[name] for name in (*same, "platform_profile"))
    assert found["report_data"] == claims["challenge"]
    assert len(found["software"]) == claims["software_components"]
    registers = ".".join([claims["measurement"], *claims["rem"]])
    assert found["pin"] == f"cca:{registers}+{claims['personalization']}"
    assert found["debug"], "the key is a published one"
    Path("anchor.json").write_text(
        json.dumps(json.loads(Path("anchor.json").read_text())[0]["pkey"])
    )
    assert checked() == found


def test_no_key_is_trusted_by_default(claims):
    refused(3, "no certificate vouches", *CHECK)
    usual, rules = write_trust(checked())
    line = [*CHECK, "--trust=trust.toml"]
    refused(3, "machine is not listed", *line)
    refused(3, "FAIL platform key", *line, "--collateral=anchor.json")
    Path("trust.toml").write_text(usual + rules)
    refused(3, "test key", *line)
    Path("trust.toml").write_text(f"debug = true\n{usual}{rules}")
    assert cli(*line)["instance_id"] == claims["instance_id"]
    Path("trust.toml").write_text(usual + rules.replace('= "04', '= "'))
    refused(2, "04, x and y", *line)


def test_a_changed_token_is_refused(claims):
    token = Path("token").read_bytes()
    positions = [*range(24), *random.Random(1).sample(range(len(token)), 60), len(token) - 1]
    for changed in *(flipped(token, at) for at in positions), token[:-1], token + b"\0":
        Path("token").write_bytes(changed)
        assert attempt(*CHECK, "--collateral=anchor.json").returncode == 3


def test_a_realm_key_that_the_platform_has_not_bound_is_refused(claims):
    def with_key(realm, point):
        cose = cbor2.dumps({1: 2, -1: 2, -2: point[1:49], -3: point[49:]})
        return realm | {REALM_KEY: cose if claims["realm_profile"] else point}

    signed_anew(Path("token").read_bytes(), REALM, with_key)
    causes = ["does not vouch", "ok   realm's signature"]
    refused(3, causes, *CHECK, "--collateral=anchor.json")


@pytest.mark.parametrize(
    ("lifecycle", "cause"), [(0x3000, None), (0x5000, "debug enclave"), (0x2000, "provisioned")]
)
def test_a_machine_with_a_key_of_its_own_must_be_secured(claims, lifecycle, cause):
    usual, rules = write_trust(found := checked())
    token = Path("token").read_bytes()
    point = signed_anew(token, PLATFORM, lambda platform, _: platform | {2395: lifecycle})
    Path("trust.toml").write_text(usual + rules.replace(found["platform_key"], point.hex()))
    if cause:
        refused(3, cause, *CHECK, "--trust=trust.toml")
    else:
        assert not cli(*CHECK, "--trust=trust.toml")["debug"]
        refused(3, "platform's signature", *CHECK, "--collateral=anchor.json")
