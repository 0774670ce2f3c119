"""Receipts: what they state, and that nothing else passes for one."""

import base64
import hashlib
import json
import pickle
import shutil
import time
from pathlib import Path

import cbor2
import cwt
import http2
import models
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from encoders import tiny_encoder
from language import tiny_llama
from openai_api import CALL, HELLO, TOOLS, connect
from PIL import Image
from product import OTHER_CODE, Site, attempt, cli, flipped, refused, running

import cloister

ANN = ["--trust", "ann/trust.toml"]
ASKING = {"cloister-receipt": "true"}


@pytest.fixture
def answered(small):
    """r.cose and y.npz of a call by the client ann, from a service that is gone."""
    with Site() as site:
        site.start().deploy("m.sealed", "--certificate-age=3s")
        cli("services", "invite", "svc", "ann")
        answer = cli("infer", site.serve(), "-i", "x.npy", "-o", "y.npz", "--receipt=r.cose", *ANN)
        assert answer["version"] == 1
    return site.service


def test_a_receipt_outlives_its_certificate_and_its_service(answered):
    time.sleep(3)
    found = cli("receipt", "r.cose", "--input=x.npy", "--output=y.npz", *ANN)
    assert found["identity"] == hashlib.sha256(Path("m.onnx").read_bytes()).hexdigest()
    wanted = {"service": answered, "deployment": 2, "model": "m", "version": 1, "caller": "ann"}
    assert (wanted | {"inputs_match": True, "outputs_match": True}).items() <= found.items()
    assert found["measurement"] in Path("trust.toml").read_text()
    assert cli("receipt", "r.cose")["inputs_match"] is None


def test_another_cose_library_verifies_it_and_the_digests_are_as_specified(answered):
    receipt = Path("r.cose").read_bytes()
    public = cbor2.loads(cbor2.loads(receipt).value[0])[4]
    key = cwt.COSEKey.new({1: 1, 2: public, 3: -8, -1: 6, -2: public})
    claims = cbor2.loads(cwt.COSE.new().decode(receipt, key))["claims"]
    assert claims["signer"]["key"] == public
    for [signed], array in (
        (claims["inputs"], np.load("x.npy")),
        (claims["outputs"], np.load("y.npz")["y"]),
    ):
        assert signed["digest"] == hashlib.sha256(claims["salt"] + array.tobytes()).digest()
        assert (signed["datatype"], signed["shape"]) == ("FP32", list(array.shape))
    with pytest.raises(cwt.VerifyError):
        cwt.COSE.new().decode(flipped(receipt, 200), key)


def test_any_changed_byte_is_refused(answered):
    receipt = Path("r.cose").read_bytes()
    changed = [flipped(receipt, position) for position in range(len(receipt))]
    # The same message with an unsigned header, and with a length that is spelt longer.
    end = 4 + receipt[3]
    assert receipt[end] == 0xA0
    changed += [
        receipt[:end] + other + receipt[end + 1 :] for other in (b"\xa1\x20\x01", b"\xb8\x00")
    ]
    for each in [*changed, receipt[:-1], receipt + b"\0", b""]:
        with pytest.raises((cloister.AttestationError, cloister.IntegrityError)):
            cloister.check_receipt(each)
    Path("bad.cose").write_bytes(changed[0])
    refused(3, "changed", "receipt", "bad.cose")


def test_a_changed_claim_that_is_signed_anew_is_refused(answered):
    protected, _, payload, _ = cbor2.loads(Path("r.cose").read_bytes()).value
    key, forged = Ed25519PrivateKey.generate(), cbor2.loads(payload)
    public = forged["claims"]["signer"]["key"] = key.public_key().public_bytes_raw()
    protected, payload = cbor2.dumps(cbor2.loads(protected) | {4: public}), cbor2.dumps(forged)
    signature = key.sign(cbor2.dumps(["Signature1", protected, b"", payload]))
    Path("forged").write_bytes(cbor2.dumps(cbor2.CBORTag(18, [protected, {}, payload, signature])))
    refused(3, "another nonce, key or role", "receipt", "forged")


def test_another_input_output_service_or_code_is_refused(answered):
    x, y = np.load("x.npy"), np.load("y.npz")["y"]
    np.save("other.npy", np.nextafter(x, 9))
    refused(3, 'input "x" is not', "receipt", "r.cose", "--input=other.npy")
    for arrays in {"y": np.nextafter(y, 9)}, {"y": y.T}, {"y": y, "z": y}, {"y": y.view(np.int32)}:
        np.savez("other.npz", **arrays)
        refused(3, "output", "receipt", "r.cose", "--output=other.npz")

    usual = Path("trust.toml").read_text()
    code = cli("receipt", "r.cose")["measurement"]
    for old, new, cause in [
        ("svc@", "other@", "another service"),
        (code, OTHER_CODE, "not listed"),
        ("simulated = true", "simulated = false", "protects nothing"),
    ]:
        Path("other.toml").write_text(usual.replace(old, new))
        refused(3, cause, "receipt", "r.cose", "--trust=other.toml")


def test_a_receipt_as_people_save_it(answered):
    text = base64.b64encode(Path("r.cose").read_bytes()).decode()
    wrapped = base64.encodebytes(Path("r.cose").read_bytes()).decode().replace("\n", "\r\n")
    for content, encoding in [
        (f'"{text}"\n', "utf-8"),
        (wrapped, "utf-8-sig"),
        (text, "utf-16"),
        (json.dumps({"outputs": [], "parameters": {"receipt": text}}), "utf-8"),
    ]:
        Path("saved").write_bytes(content.encode(encoding))
        assert cli("receipt", "saved") == cli("receipt", "r.cose")


def test_a_receipt_replaces_no_other_file(small, site):
    site.deploy("m.sealed")
    call = ["infer", site.serve(), "--input=x.npy"]
    for target in "m.key", "x.npy", "trust.toml", "m.onnx":
        refused(2, "overwritten", *call, "--receipt", target)
    refused(2, "overwritten", *call, "--receipt=y.npz", "--output=y.npz")
    ids = {cli(*call, "--receipt=r") and cli("receipt", "r")["id"] for _ in range(2)}
    assert len(ids) == 2


def test_a_photo_and_a_table_are_checked_from_their_files(site):
    cli("seal", models.small("m.onnx"), "--preprocess=unit")
    nodes, weights = [models.node("MatMul", ["x", "w"], ["y"])], {"w": models.noise(2, 3)}
    cli("seal", models.save("t.onnx", nodes, {"x": ["n", 2]}, weights), "--dim=n=4")
    site.deploy("m.sealed", "t.sealed")
    for name, shade in ("a.png", 9), ("b.png", 10):
        Image.new("RGB", (40, 30), (shade, 99, 200)).save(name)
    for name, last in ("a.csv", 9), ("b.csv", 10):
        Path(name).write_text("".join(f"{row},0.5\n" for row in [*range(9), last]))
    url = site.serve()
    for model, kind, requests in ("m", "png", 1), ("t", "csv", 3):
        cli("infer", url, "--model", model, "-i", f"a.{kind}", "-o", "y.npz", "--receipt=r")
        assert len(cli("receipt", "r", "-i", f"a.{kind}", "-o", "y.npz")["receipts"]) == requests
        refused(3, "is not the one", "receipt", "r", "-i", f"b.{kind}")
    y = np.load("y.npz")["y"]
    for other in y[:-1], y[::-1], np.concatenate([y, y[-1:]]):
        np.save("other.npy", other)
        refused(3, "is not the one", "receipt", "r", "-o", "other.npy")


def test_a_refusal_of_values_has_no_receipt_and_the_same_size(site):
    nodes, inputs = [models.node("Div", ["n", "i"], ["y"])], {"i": (np.int64, [1])}
    cli("seal", models.save("div.onnx", nodes, inputs, {"n": np.int64([6])}))
    site.deploy("div.sealed", "--public")
    connection = http2.Connection(site.serve_for_stock_clients()["url"])
    connection.target |= ASKING
    for call in "ModelInfer", "ModelStreamInfer":
        requests = [http2.infer_request("div", "i", [value]) for value in (2, 0)]
        good, bad = (connection.post(http2.GRPC + call, request)[1] for request in requests)
        assert len(good) == len(bad) and b"receipt" not in bad
        message = http2.fields(good[5:])
        message = http2.fields(message[2]) if "Stream" in call else message
        text = http2.fields(http2.fields(message[4])[2])[3]
        assert cloister.check_receipt(text)[0].caller == "anonymous"
    connection.close()


@pytest.fixture
def texts(site):
    """A server of a language model, of one that calls a tool, and of an encoder."""
    cli("seal", tiny_llama("chat"))
    cli("seal", tiny_llama("tool", says=f"<tool_call>\n{CALL}\n</tool_call> and more"))
    cli("seal", tiny_encoder("embed"))
    site.deploy("chat.sealed", "tool.sealed", "embed.sealed")
    return site.serve()


def test_a_generations_receipt_covers_its_tokens_and_settings(texts):
    flags = ["--model=chat", "--prompt=hello", "--max-tokens=5", "--temperature=0.7", "--seed=3"]
    answer = cli("infer", texts, *flags, "--receipt=r", "--transcript=t.json")
    [saved] = json.loads(Path("t.json").read_text())["receipts"]
    assert base64.b64decode(saved["receipt"]) == Path("r").read_bytes()
    assert all(saved[name] == answer[name] for name in ("prompt_token_ids", "token_ids"))
    settings = json.loads(saved["settings"])
    assert (settings["seed"], settings["sampling"]["temperature"]) == (3, 0.7)
    assert "cache_key" not in settings and answer["version"] == 1
    assert cli("receipt", "t.json")["outputs_match"]
    for name, other in [
        ("token_ids", saved["token_ids"][:-1]),
        ("prompt_token_ids", saved["prompt_token_ids"][::-1]),
        ("settings", saved["settings"].replace("0.7", "0.8")),
    ]:
        Path("other.json").write_text(json.dumps({"receipts": [saved | {name: other}]}))
        refused(3, f'"{name}" is not', "receipt", "other.json")


def test_a_receipts_size_shows_neither_the_caller_nor_the_lengths(texts):
    cli("services", "invite", "svc", "a" * 63, "-o", "ann")
    sizes = set()
    for trust, prompt, count in ("trust.toml", 17, 20), ("ann/trust.toml", 30, 31):
        service = cloister.connect(texts, trust, receipts=True)
        *_, last = service.generate("chat", [5] * prompt, max_tokens=count, ignore_eos=True)
        sizes.add(len(last.receipt))
    assert len(sizes) == 1


def test_every_python_answer_says_its_version(texts):
    plain, signed = cloister.connect(texts), cloister.connect(texts, receipts=True)
    for service in plain, signed:
        *_, last = service.generate("chat", "hello", max_tokens=3)
        vectors = service.embed("embed", ["the cat", "a dog"])
        for answer, requests in (last, 1), (vectors, 2), (service.infer("embed", "the cat"), 1):
            assert answer.version == 1 and (answer.receipt is None) == (service is plain)
            for proof in [answer.receipt, answer.transcript] * (service is signed):
                assert len(cloister.check_receipt(proof)) == requests
        copy = pickle.loads(pickle.dumps(last))
        assert (copy, copy.version, copy.transcript) == (last, 1, last.transcript)
        assert type(vectors @ vectors.T) is np.ndarray and type(vectors.sum()) is np.float32


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_routes(texts, site):
    proxy = site.enter_context(running("proxy", texts, "--listen=127.0.0.1:0"))
    client = connect({"openai": proxy["url"] + "/v1"})
    chat = {"model": "chat", "messages": HELLO, "max_tokens": 4}
    usual = client.chat.completions.create(**chat)
    assert usual.system_fingerprint == "chat@1" and "receipts" not in usual.to_dict()

    client = client.with_options(default_headers=ASKING)
    events = list(
        client.responses.create(model="chat", input="hi", max_output_tokens=4, stream=True)
    )
    for answer, count in [
        (client.chat.completions.create(**chat, n=3), 3),
        (list(client.chat.completions.create(**chat, stream=True))[-1], 1),
        (
            client.chat.completions.create(
                model="tool", messages=HELLO, tools=TOOLS, parallel_tool_calls=False
            ),
            1,
        ),
        (client.completions.create(model="chat@1", prompt="the", max_tokens=2), 1),
        (client.responses.create(model="chat", input="hi", max_output_tokens=4), 1),
        (events[-1].response, 1),
        (client.embeddings.create(model="embed", input=["the cat", "a dog"]), 2),
    ]:
        Path("answer.json").write_text(answer.to_json())
        checked = cli("receipt", "answer.json")
        assert (len(checked["receipts"]), checked["outputs_match"]) == (count, None)
        Path("part.json").write_text(json.dumps({"receipts": answer.to_dict()["receipts"]}))
        assert cli("receipt", "part.json")["outputs_match"]

    for resource, request in [
        (client.chat.completions, chat),
        (client.responses, {"model": "chat", "input": "hi", "max_output_tokens": 4}),
    ]:
        with resource.with_streaming_response.create(**request, stream=True) as stream:
            Path("stream.txt").write_bytes(stream.read())
        assert "not the text" in attempt("receipt", "stream.txt").stderr
        assert cli("receipt", "stream.txt")["model"] == "chat"
    Path("answer.json").write_text(usual.to_json())
    refused(2, "cloister-receipt: true", "receipt", "answer.json")


def test_a_dismissed_backup_owners_server_signs_nothing_that_counts(small, site):
    Path("other").mkdir()
    theirs = ["--trust", "other/trust.toml"]
    site.deploy(
        "m.sealed",
        "--backup-owner",
        cli("init", "--keys", site.keys, "--simulated", *theirs)["owner"],
    )
    shutil.copytree("store", "fork")
    cli("infer", site.serve(), "--input=x.npy", "--receipt=before")
    cli("services", "set", "svc", "--backup-owner=none")
    site.keys = site.role("keys", "--store=fork")["url"]
    cli("init", "--keys", site.keys, "--simulated", "--force", *theirs)
    cli("services", "set", site.service, "--name=a.example", *theirs)
    cli("infer", site.serve(), "--input=x.npy", "--receipt=after", *theirs)
    assert cli("receipt", "before")["deployment"] == 1
    refused(3, "dismissed", "receipt", "after")
