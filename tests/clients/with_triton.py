"""Run by `test_stock_clients.py`, with a URL, and for TLS a certificate and a token."""

import os
import queue
import random
import sys
from pathlib import Path

import gevent.ssl
import grpc
import numpy as np
import tritonclient.grpc as over_grpc
import tritonclient.http as over_http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

# Open streams have threads, which would keep a failed run from ending.
sys.excepthook = lambda *failure: (sys.__excepthook__(*failure), os._exit(1))
url, *secrets = sys.argv[1:]
address, (x, y) = url.split("//")[1], (np.load("x.npy"), np.load("y.npy"))
headers = {"authorization": f"Bearer {secrets[1]}"} if secrets else {}


def call():
    """A copy, since the HTTP client writes into it."""
    return {"headers": dict(headers)}


if secrets:
    context = gevent.ssl.create_default_context(cafile=secrets[0])
    web = over_http.InferenceServerClient(
        address, concurrency=4, ssl=True, ssl_context_factory=lambda: context
    )
    remote = over_grpc.InferenceServerClient(address, ssl=True, root_certificates=secrets[0])
else:
    web, remote = (
        over_http.InferenceServerClient(address, concurrency=4),
        over_grpc.InferenceServerClient(address),
    )


def given(module, array, name="x", datatype="FP32", **options):
    return module.InferInput(name, list(array.shape), datatype).set_data_from_numpy(
        array, **options
    )


def check(result):
    np.testing.assert_allclose(result.as_numpy("y"), y, atol=1e-4)


def refused(cause, work, *arguments, **options):
    try:
        work(*arguments, **options)
    except InferenceServerException as error:
        assert cause in str(error), error
    else:
        raise AssertionError(f"no refusal for {cause}")


for module, client, plain in (over_http, web, {}), (over_grpc, remote, {"as_json": True}):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("m", "1", **call()) and not client.is_model_ready(
        "other", **call()
    )
    assert client.get_server_metadata(**plain)["name"] == "cloister"
    assert client.get_model_metadata("m", **plain, **call())["inputs"][0]["datatype"] == "FP32"
    config = client.get_model_config("m", **plain, **call())
    [port] = config.get("config", config)["input"]
    assert (port["data_type"], list(map(int, port["dims"]))) == ("TYPE_FP32", [1, 3, 16, 16])
    index = client.get_model_repository_index(**plain, **call())
    assert {"name": "m", "version": "1", "state": "READY"} in (index["models"] if plain else index)

    result = client.infer("m", [given(module, x)], request_id="seven", **call())
    check(result)
    assert result.get_response(**plain)["id"] == "seven"
    wanted = [module.InferRequestedOutput("y", class_count=3)]
    [classes] = client.infer("m", [given(module, x)], outputs=wanted, **call()).as_numpy("y")
    best = [f"{index}:secret label {index}" for index in np.argsort(-y[0])[:3]]
    assert [text.decode().split(":", 1)[1] for text in classes] == best

    asking = {"headers": {**headers, "cloister-receipt": "true"}}
    result = client.infer("m", [given(module, x)], **asking)
    receipt = result.get_response(**plain)["parameters"]["receipt"]
    Path(f"{module.__name__}.receipt").write_text(receipt["string_param"] if plain else receipt)
    np.save(f"{module.__name__}.npy", result.as_numpy("y"))

    large = np.arange(300_000)
    inputs = [given(module, large, name, "INT64") for name in "ab"]
    assert (client.infer("add", inputs, **call()).as_numpy("sum") == 2 * large).all()
    inputs = [given(module, np.arange(4_000_000), name, "INT64") for name in "ab"]
    refused("budget", client.infer, "add", inputs, **call())
    by_zero = [given(module, np.int64([0]), name, "INT64") for name in "ab"]
    refused("divided by zero", client.infer, "div", by_zero, **call())
    refused("wrong shape", client.infer, "m", [given(module, x[0])], **call())
    refused("no such model", client.infer, "other", [given(module, x)], **call())
    refused("deadline", client.infer, "m", [given(module, x)], timeout=1, **call())
    if secrets:
        refused("private", client.infer, "m", [given(module, x)])

as_text = [over_http.InferRequestedOutput("y", binary_data=False)]
check(web.infer("m", [given(over_http, x, binary_data=False)], outputs=as_text, **call()))
for pending in [web.async_infer("m", [given(over_http, x)], **call()) for _ in range(8)]:
    check(pending.get_result())
refused("UNIMPLEMENTED", remote.load_model, "m", **call())
refused(
    "uncompressed",
    remote.infer,
    "add",
    [given(over_grpc, 0 * large, "a", "INT64")],
    compression_algorithm="gzip",
    **call(),
)

results = queue.Queue()
for _ in range(80):
    remote.async_infer(
        "add",
        [given(over_grpc, large, name, "INT64") for name in "ab"],
        lambda result, error: results.put(error or result),
        **call(),
    )
burst = [results.get(timeout=60) for _ in range(80)]
answers = [each for each in burst if "RESOURCE_EXHAUSTED" not in str(each)]
assert len(answers) >= 8 and all(each.as_numpy("sum")[-1] == 2 * large[-1] for each in answers)
remote.start_stream(lambda result, error: results.put(error or result), **call())
for array in x, x[0], x:
    remote.async_stream_infer("m", [given(over_grpc, array)])
check(results.get(timeout=60))
assert "wrong shape" in str(results.get(timeout=60))
check(results.get(timeout=60))
remote.async_stream_infer("div", by_zero)
assert "divided by zero" in str(results.get(timeout=60))
remote.stop_stream()

# Many streams at once, for long enough that a server with few connections would want them back.
if secrets:
    tls = {"ssl": True, "root_certificates": secrets[0]}
crowd = [over_grpc.InferenceServerClient(address, **tls if secrets else {}) for _ in range(80)]
for client in crowd:
    client.start_stream(lambda result, error: results.put(error or result), **call())
for _ in range(10):
    for client in crowd:
        client.async_stream_infer("m", [given(over_grpc, x)])
    for _ in crowd:
        result = results.get(timeout=60)
        assert not isinstance(result, Exception), result
        check(result)
for client in crowd:
    client.close()

# Typed lists, and then damage to them and to raw bytes.
if secrets:
    with open(secrets[0], "rb") as file:
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(file.read()))
else:
    channel = grpc.insecure_channel(address)
metadata = list(headers.items())
typed, raw = (service_pb2.ModelInferRequest(model_name="add") for _ in range(2))
for name in "ab":
    typed.inputs.add(name=name, datatype="INT64", shape=[2]).contents.int64_contents.extend(
        [-5, 2**61]
    )
    raw.inputs.add(name=name, datatype="INT64", shape=[2])
    raw.raw_input_contents.append(np.int64([-5, 2**61]).tobytes())
send, chance = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer"), random.Random(6)
for request in typed, raw:
    for _ in range(400):
        damaged = bytearray(request.SerializeToString())
        at = chance.randrange(len(damaged))
        damaged[at : at + chance.randrange(3)] = chance.choice(
            [b"", b"\xff" * 9, chance.randbytes(1)]
        )
        try:
            send(bytes(damaged), metadata=metadata, timeout=60)
        except grpc.RpcError as error:
            assert error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND), (
                error
            )
    answer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
        request, metadata=metadata
    )
    assert np.frombuffer(answer.raw_output_contents[0], np.int64).tolist() == [-10, 2**62]
print("done")
