"""The sizes of messages, the metrics and the logs depend on shapes, and never on values."""

import http.client
import json
import ssl
from contextlib import closing
from pathlib import Path

import http2
import models
import numpy as np
import pytest
from models import node
from product import address, cli, eventually, gauges, running, wiretap

import cloister

LABELS = ["a", 'a "long" label, über\tall', "cat"]
SCORES = np.float32([[1, 0, 0], [-1.2345678e-6, 3e38, -3e38], [0.25, 0.5, 1000], [np.inf, 0, 0]])
# The last of each is refused for its values.
ROWS = [[0], [1], [2], [3], [-(2**62)]]
DIVISORS = [[1, 1], [-(2**40), 7], [5, 0]]


@pytest.fixture
def server(site):
    Path("labels.txt").write_text("\n".join(LABELS))
    gather = node("Gather", ["table", "i"], ["y"], "a node with a long name " * 20)
    models.save("rows.onnx", [gather], {"i": (np.int64, [1])}, {"table": SCORES})
    cli("seal", "rows.onnx", "--labels", "labels.txt")
    nodes = [node("Div", ["n", "i"], ["y"]), node("Equal", ["y", "n"], ["same"])]
    inputs, weights = {"i": (np.int64, [2])}, {"n": np.int64([-(2**62)])}
    cli("seal", models.save("div.onnx", nodes, inputs, weights, ["y", "same"]))
    site.deploy("rows.sealed", "div.sealed", "--public")
    with Path("log").open("wb") as site.log:
        return site.serve_for_stock_clients()


def body(integers, **wishes):
    given = {"name": "i", "datatype": "INT64", "shape": [len(integers)], "data": integers}
    outputs = [{"name": "y", "parameters": wishes}] if wishes else []
    return json.dumps({"inputs": [given], "outputs": outputs}).encode()


def forms():
    for wishes in {}, {"binary_data": True}:
        yield "div", DIVISORS, wishes
        yield "rows", ROWS, wishes
        yield "rows", ROWS, {**wishes, "classification": 1}


def post(connection, model, text):
    """The status, the bytes of the whole response, its JSON, and what follows that."""
    connection.request("POST", f"/v2/models/{model}/infer", text)
    response = connection.getresponse()
    content = response.read()
    split = int(response.headers.get("inference-header-content-length", len(content)))
    size = len(response.reason) + sum(map(len, sum(response.getheaders(), ()))) + len(content)
    return response.status, size, json.loads(content[:split]), content[split:]


def connect(server):
    context = ssl.create_default_context(cafile="service.pem")
    return closing(http.client.HTTPSConnection(*address(server["url"]), context=context))


def test_answers_and_refusals_over_http_1_have_one_size(server):
    with connect(server) as connection:
        for model, inputs, wishes in forms():
            replies = [post(connection, model, body(each, **wishes)) for each in inputs]
            assert [status for status, *_ in replies] == [200] * (len(inputs) - 1) + [400]
            assert len({size for _, size, *_ in replies}) == 1, (model, wishes)
            assert replies[-1][2]["error"].endswith("by zero" if model == "div" else "4 entries")

        [found] = post(connection, "rows", body([1]))[2]["outputs"]
        assert np.array_equal(np.float32(found["data"]), SCORES[1])
        [found] = post(connection, "rows", body([1], classification=1))[2]["outputs"]
        assert found["data"] == [f"{SCORES[1, 1]:.6f}:1:{LABELS[1]}"]
        *_, reply, raw = post(connection, "rows", body([2], classification=1, binary_data=True))
        assert raw == b"\x11\0\0\0" + b"1000.000000:2:cat"
        assert reply["outputs"][0]["parameters"] == {"binary_data_size": len(raw)}


def test_answers_and_refusals_over_http_2_have_one_size(server):
    with closing(http2.Connection(server["url"])) as connection:

        def sizes(path, bodies):
            # Twice, since HPACK can refer to what it has sent before.
            replies = [connection.post(path, each) for each in bodies * 2]
            return {(*map(len, blocks), len(content)) for blocks, content in replies}

        for model, inputs, wishes in forms():
            bodies = [body(each, **wishes) for each in inputs]
            assert len(sizes(f"/v2/models/{model}/infer", bodies)) == 1, (model, wishes)
            classes = wishes.get("classification", 0)
            messages = [http2.infer_request(model, "i", each, classes) for each in inputs]
            assert len(sizes(http2.GRPC + "ModelInfer", messages)) == 1, (model, wishes)

            stream = connection.open(http2.GRPC + "ModelStreamInfer")
            replies = [connection.exchange(stream, message) for message in messages]
            assert len(set(map(len, replies))) == 1, (model, wishes)
            *answers, refusal = (http2.fields(reply[5:]) for reply in replies)
            assert refusal[1].endswith(b"by zero" if model == "div" else b"4 entries")
            assert not any(1 in answer for answer in answers)
            if classes:
                assert http2.fields(answers[2][2])[6][4:] == b"1000.000000:2:cat"


def test_the_metrics_and_the_log_do_not_tell_a_refused_run(server):
    def counts():
        eventually(lambda: gauges(server["metrics"])["waiting_requests"] == 0)
        found = gauges(server["metrics"]) | {
            "answered": gauges(server["metrics"], outcome="answered")["requests_total"]
        }
        names = ["answered", "requests_total", "decrypted_bytes_total", "pool_bytes"]
        names += ["request_seconds_count", "queue_seconds_count", "batch_size_sum"]
        return np.array([found[name] for name in names])

    log = Path("log").read_text()
    with connect(server) as connection:
        for model, inputs in ("rows", ROWS), ("div", DIVISORS):
            seen = [(post(connection, model, body(inputs[n])), counts())[1] for n in (0, 0, -1)]
            assert (seen[1] - seen[0]).tolist() == (seen[2] - seen[1]).tolist()
            assert (seen[1] - seen[0])[0] == 1
    assert Path("log").read_text() == log


def test_pythons_call_after_a_refused_run_is_like_any_other(server, site):
    streams = []
    service = cloister.connect(site.enter_context(wiretap(server["url"], streams)))

    def sent():
        before = sum(map(len, streams[::2]))
        service.infer("rows", {"i": np.int64(ROWS[0])})
        return sum(map(len, streams[::2])) - before

    _, usual = sent(), sent()
    with pytest.raises(cloister.InputError, match="4 entries"):
        service.infer("rows", {"i": np.int64(ROWS[-1])})
    assert sent() == usual


def test_the_proxy_sends_requests_of_one_size(server, site):
    streams = []
    url = site.enter_context(wiretap(server["url"], streams))
    proxy = site.enter_context(running("proxy", url, "--listen", "127.0.0.1:0"))
    plain = site.enter_context(closing(http.client.HTTPConnection(proxy["grpc"])))
    remote = site.enter_context(closing(http2.Connection(proxy["url"])))
    stream = remote.open(http2.GRPC + "ModelStreamInfer")
    ways = [
        lambda each: post(plain, "div", body(each))[2],
        lambda each: remote.post("/v2/models/div/infer", body(each))[1],
        lambda each: remote.post(http2.GRPC + "ModelInfer", http2.infer_request("div", "i", each)),
        lambda each: remote.exchange(stream, http2.infer_request("div", "i", each)),
    ]

    def traffic(send, integers):
        before = sum(map(len, streams))
        send(integers)
        return sum(map(len, streams)) - before

    for send in ways:
        # Frames may or may not share a TLS record, so each size is the least of several.
        assert eventually(
            lambda send=send: len({min(traffic(send, d) for _ in range(5)) for d in DIVISORS}) == 1,
            20,
        )
    assert ways[0]([2, -4])["outputs"][0]["data"] == [-(2**61), 2**60]
    assert http2.fields(http2.fields(ways[3]([1, 2])[5:])[2])[6] == b"\1\0"
    assert http2.fields(ways[3]([1, 0])[5:])[1].endswith(b"by zero")
