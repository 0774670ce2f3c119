"""No client keeps another from its answer. No test here depends on how fast the server is."""

import http.client
import json
import ssl
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import http2
import models
import numpy as np
import pytest
from product import address, cli, eventually, free_port, gauges, running

import cloister

STREAM = http2.GRPC + "ModelStreamInfer"
ASKED = http2.infer_request("sum", "x", [3, 4])


@pytest.fixture
def deployed(site):
    nodes = [models.node("ReduceSum", ["x"], ["y"])]
    cli("seal", models.save("sum.onnx", nodes, {"x": (np.int64, ["n"])}))
    site.deploy("sum.sealed", "--public")
    return site


def total(reply):
    """Of a stream's message."""
    return int.from_bytes(http2.fields(http2.fields(reply[5:])[2])[6], "little")


def ask(server, count=32):
    service = cloister.connect(server["url"])
    assert service.infer("sum", {"x": np.ones(count, np.int64)})["y"] == count


class Upload:
    """A request for the sum of `count` ones, of which only the start is sent at first."""

    def __init__(self, server, form, count):
        entry = {"name": "x", "datatype": "INT64", "shape": [count]}
        if form == "binary":
            entry["parameters"] = {"binary_data_size": 8 * count}
        elif form == "json":
            entry["data"] = [1] * count
        else:
            entry = {"data": [1] * count, **entry}
        text = json.dumps({"inputs": [entry]}).encode()
        self.body = text + np.ones(count, np.int64).tobytes() * (form == "binary")
        context = ssl.create_default_context(cafile="service.pem")
        where = address(server["url"])
        self.connection = http.client.HTTPSConnection(*where, context=context, timeout=25)
        headers = {"content-length": len(self.body), "inference-header-content-length": len(text)}
        self.connection.request("POST", "/v2/models/sum/infer", self.body[:9000], headers)
        self.sent = 9000

    def send(self, count):
        self.connection.send(self.body[self.sent : self.sent + count])
        self.sent += count

    def finish(self):
        with closing(self.connection):
            self.send(len(self.body))
            reply = json.load(self.connection.getresponse())
        assert "error" not in reply, reply
        return reply["outputs"][0]["data"][0]


@pytest.mark.parametrize("form", ["binary", "json", "json before its shape"])
def test_requests_are_answered_while_uploads_are_under_way(deployed, form):
    server = deployed.serve_for_stock_clients("--memory", "16MiB")
    # The second has to wait for the first to end.
    counts = [350_000, 1_200_000]
    uploads = []
    for count in counts:
        uploads.append(Upload(server, form, count))
        eventually(lambda: gauges(server["metrics"])["waiting_requests"] == len(uploads))
    ask(server)
    assert Upload(server, "json", 20_000).finish() == 20_000
    # Had those requests waited, the server would have given up on the uploads by now.
    assert [upload.finish() for upload in uploads] == counts


def test_uploads_that_wait_behind_a_slow_one_leave_room_for_new_clients(deployed):
    server = deployed.serve_for_stock_clients("--memory", "16MiB")
    first = Upload(server, "binary", 1_200_000)

    def come_later():
        # More than the server has connections for.
        others = [Upload(server, "binary", 1_200_000) for _ in range(45)]
        ask(server)
        return others

    with ThreadPoolExecutor() as pool:
        later = pool.submit(come_later)
        while not wait([later], 0.1).done:
            first.send(8 << 10)
    others = later.result()
    assert first.finish() == 1_200_000
    assert others[2].connection.getresponse().status == 429
    for upload in others:
        upload.connection.close()


def test_open_streams_leave_room_for_new_clients(deployed):
    server, streams = deployed.serve_for_stock_clients("--memory", "16MiB"), []

    def open_streams(count):
        for _ in range(count):
            connection = deployed.enter_context(closing(http2.Connection(server["url"], 20)))
            streams.append((connection, connection.open(STREAM)))
            assert total(connection.exchange(streams[-1][1], ASKED)) == 7

    open_streams(64)
    ask(server)
    assert [total(connection.exchange(stream, ASKED)) for connection, stream in streams] == [7] * 64

    # Beyond what the memory holds, those that have been idle longest give way, with a status.
    open_streams(14)
    ask(server)
    (first, oldest), (last, newest) = streams[0], streams[-1]
    assert [kind for kind, _ in first.frames(oldest)] == [http2.HEADERS]
    assert total(last.exchange(newest, ASKED)) == 7


def test_a_connection_with_many_requests_leaves_places_for_others(deployed):
    server = deployed.serve_for_stock_clients("--queue", 16)
    with closing(http2.Connection(server["url"])) as connection:
        for _ in range(30):
            connection.write(http2.DATA, 0, connection.open(http2.GRPC + "ModelInfer"), ASKED[:-1])
        eventually(lambda: gauges(server["metrics"])["waiting_requests"] >= 15)
        ask(server)


def test_streams_through_the_proxy_outlast_a_crowd_and_the_server(deployed):
    hosting = ["--platform", "simulated", "--listen", f"127.0.0.1:{free_port()}"]
    hosting += [*deployed.flags(), "--memory", "4MiB"]
    with running("serve", *hosting) as server:
        proxy = deployed.enter_context(running("proxy", server["url"], "--listen", "127.0.0.1:0"))
        streams = []
        for _ in range(60):
            connection = deployed.enter_context(closing(http2.Connection(proxy["url"], 20)))
            streams.append((connection, connection.open(STREAM)))
            assert total(connection.exchange(streams[-1][1], ASKED)) == 7
    with running("serve", *hosting):
        assert [total(each.exchange(stream, ASKED)) for each, stream in streams] == [7] * 60
