"""A server under load, and through its life. No test here depends on how fast it is."""

import http.client
import json
import os
import re
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import numpy as np
import pytest
from product import (
    ROOT,
    address,
    attempt,
    cli,
    eventually,
    flipped,
    gauges,
    refused,
    require_emulated_epc,
)

import cloister

pytestmark = pytest.mark.usefixtures("small")


def serve(site, *flags, files=("m.sealed",)):
    site.deploy(*files, "--public")
    return site.serve_for_stock_clients(*flags)


class Stalled:
    """A request that lacks its last byte."""

    def __init__(self, server, path="/v2/models/m/infer", **parameters):
        x = np.load("x.npy")
        sized = {
            "name": "x",
            "datatype": "FP32",
            "shape": x.shape,
            "parameters": {"binary_data_size": x.nbytes},
        }
        head = json.dumps({"inputs": [sized], "parameters": parameters}).encode()
        self.body, context = head + x.tobytes(), ssl.create_default_context(cafile="service.pem")
        self.connection = http.client.HTTPSConnection(*address(server["url"]), context=context)
        headers = {"content-length": len(self.body), "inference-header-content-length": len(head)}
        self.connection.request("POST", path, self.body[:-1], headers)

    def finish(self):
        self.connection.send(self.body[-1:])
        return self.answer()

    def answer(self):
        response = self.connection.getresponse()
        return response.status, json.load(response)


def scores(answer):
    status, body = answer
    assert status == 200, body
    return {"y": np.float32([body["outputs"][0]["data"]])}


def hold(server, count):
    stalled = [Stalled(server) for _ in range(count)]
    eventually(lambda: gauges(server["metrics"])["waiting_requests"] == count)
    return stalled


def test_a_full_queue_refuses_and_an_abandoned_place_is_free_again(site, small):
    server = serve(site, "--queue", 2)
    first, second, third = hold(server, 3)
    assert Stalled(server).finish()[0] == Stalled(server).answer()[0] == 429
    refused(1, "queue is full", "infer", server["url"], "--input", "x.npy")
    with pytest.raises(cloister.OverloadedError):
        cloister.connect(server["url"]).infer("m", {"x": "x.npy"})
    spare = site.serve()
    models.assert_close(cloister.connect([server["url"], spare]).infer("m", {"x": "x.npy"}), small)

    first.connection.close()
    eventually(lambda: gauges(server["metrics"])["waiting_requests"] == 2)
    for answer in Stalled(server).finish(), third.finish(), second.finish():
        models.assert_close(scores(answer), small)
    assert gauges(server["metrics"], outcome="overloaded", model="m")["requests_total"] == 5
    assert gauges(server["metrics"])["tensor_bytes"] == 0


def test_a_slow_client_loses_its_memory_to_the_next(site, small):
    least = cli("plan", "m.sealed")["minimum_bytes"]
    server = serve(site, "--memory", least)
    [stalled] = hold(server, 1)
    assert 0 < gauges(server["metrics"])["tensor_bytes"] <= least
    assert Stalled(server, timeout=1000).answer()[0] == 504
    assert gauges(server["metrics"])["waiting_requests"] == 1
    models.assert_close(scores(Stalled(server).finish()), small)
    assert "too slowly" in stalled.answer()[1]["error"]


def test_an_answer_that_nobody_reads_does_not_keep_requests_out(site):
    node, sizes = models.node("Tile", ["x", "times"], ["y"]), {"times": np.int64([1 << 20])}
    cli("seal", models.save("wide.onnx", [node], {"x": (np.float32, [4])}, sizes))
    server = serve(site, "--memory", "64MiB", files=["wide.sealed", "m.sealed"])
    np.save("x.npy", np.ones(4, np.float32))
    unread = Stalled(server, "/v2/models/wide/infer", binary_data_output=True)
    unread.connection.send(unread.body[-1:])
    eventually(lambda: gauges(server["metrics"])["tensor_bytes"] >= 16 << 20)
    assert cloister.connect(server["url"]).infer("wide", {"x": "x.npy"})["y"].all()
    assert len(unread.connection.getresponse().read()) > 16 << 20


def test_a_server_that_is_told_to_stop_answers_what_it_has(site, small):
    server = serve(site)
    stalled = hold(server, 3)
    os.kill(server["pid"], signal.SIGTERM)
    eventually(lambda: gauges(server["metrics"])["ready"] == 0)
    refused(1, "cannot reach", "infer", server["url"], "--input", "x.npy")
    for request in stalled:
        models.assert_close(scores(request.finish()), small)
    eventually(lambda: os.waitid(os.P_PID, server["pid"], os.WEXITED | os.WNOHANG | os.WNOWAIT))


def test_a_new_version_takes_over_without_a_failed_request(site, small):
    server, inputs = serve(site, "--threads", 2), {"x": np.load("x.npy")}
    Path("next").mkdir()
    cli("seal", models.small("m.onnx", seed=2), "-o", "next/m.sealed")
    service, new, seen = (
        cloister.connect(server["url"]),
        models.judge("m.onnx", inputs),
        threading.Event(),
    )

    def call_until_new():
        while not np.allclose((found := service.infer("m", inputs))["y"], new["y"], atol=1e-4):
            models.assert_close(found, small)
            seen.set()

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call_until_new) for _ in range(4)]
        assert seen.wait(60)
        site.deploy("next/m.sealed", "--public", "--keep", 1)
        assert [caller.result() for caller in callers] == [None] * 4
    models.assert_close(scores(Stalled(server, "/v2/models/m/versions/1/infer").finish()), small)
    assert cloister.connect(server["url"]).models == ("m",)
    site.deploy("next/m.sealed", "--public")
    eventually(lambda: Stalled(server, "/v2/models/m/versions/1/infer").finish()[0] == 404)
    models.assert_close(scores(Stalled(server, "/v2/models/m/versions/2/infer").finish()), new)


def test_a_damaged_model_does_not_stop_the_others(site, small):
    cli("seal", "m.onnx", "-o", "bad.sealed")
    site.deploy("bad.sealed", "m.sealed")
    good = Path("bad.sealed").read_bytes()
    Path("bad.sealed").write_bytes(flipped(good, len(good) // 2))
    service = cloister.connect(url := site.serve())
    models.assert_close(service.infer("m", {"x": "x.npy"}), small)
    refused(3, "integrity check", "infer", url, "--model", "bad", "--input", "x.npy")
    Path("bad.sealed").write_bytes(good)
    eventually(lambda: attempt("infer", url, "--model", "bad", "--input", "x.npy").returncode == 0)


def test_a_bad_request_in_a_batch_fails_alone(site):
    table = models.noise(60_000, 64)
    cli(
        "seal",
        models.save(
            "rows.onnx",
            [models.node("Gather", ["table", "i"], ["y"])],
            {"i": (np.int64, [3])},
            {"table": table},
        ),
    )
    server = serve(site, "--memory", "4MiB", files=["rows.sealed"])
    service = cloister.connect(server["url"])

    def ask(number):
        indices = np.array([number, 7, 60_000 if number % 5 == 0 else 59_999])
        if number % 5:
            assert (service.infer("rows", {"i": indices})["y"] == table[indices]).all()
        else:
            with pytest.raises(cloister.InputError, match="60000"):
                service.infer("rows", {"i": indices})

    def has_batched():
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(ask, range(100)))
        found = gauges(server["metrics"])
        return found["batch_size_sum"] > 2 * found["batch_size_count"] and found

    found = eventually(has_batched)
    assert found["decrypted_bytes_total"] < found["batch_size_count"] * table.nbytes


def test_load_and_the_metrics_agree_and_the_dashboard_has_only_those(site):
    require_emulated_epc()
    cli("seal", "m.onnx", "-o", 'a "b".sealed')
    with Path("log").open("wb") as site.log:
        server = serve(
            site,
            "--json-logs",
            "--epc",
            "64MiB",
            "--node",
            "node",
            files=["m.sealed", 'a "b".sealed'],
        )
    report = cli("load", server["url"], "--rate", 100, "--duration", "1s", "--seed", 1)
    assert 70 < report["sent"] == report["answered"] < 130
    assert list(report["latency_ms"].values()) == sorted(report["latency_ms"].values())
    for name, tally in report["models"].items():
        found = gauges(server["metrics"], model=name)
        assert found["requests_total"] == found["request_seconds_count"] == tally["answered"] > 0

    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert set() < set(re.findall(r"cloister_(\w+)", queries)) <= gauges(server["metrics"]).keys()
    lines = [json.loads(line) for line in Path("log").read_text().splitlines()]
    assert "protects nothing" in lines[0]["message"] and lines[0]["level"] == "WARN"
