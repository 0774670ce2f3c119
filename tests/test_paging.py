"""The emulated EPC."""

import json
import subprocess

import models
import numpy as np
from product import BINARY, HOSTING, cli, eventually, gauges, refused, require_emulated_epc

import cloister

NODE = ["--epc", "64MiB", "--node", "node"]


def stress(memory):
    return ["fleet", "stress", *NODE, "--memory", memory]


def test_only_what_overflows_faults():
    require_emulated_epc()
    assert cli(*stress("32MiB"), "--duration", "1s")["emulated_faults"] == 0
    over = cli(*stress("80MiB"), "--duration", "2s")
    assert over["emulated_faults"] >= max(1, (over["rounds"] - 1) * 80 * 256)


def test_a_server_pages_while_a_neighbour_crowds_it_and_still_answers_right(site):
    require_emulated_epc()
    weights, x = models.noise(2048, 2048), models.noise(1, 2048)
    cli(
        "seal",
        models.save(
            "m.onnx", [models.node("MatMul", ["x", "w"], ["y"])], {"x": [1, 2048]}, {"w": weights}
        ),
    )
    site.deploy("m.sealed")
    server = site.serve_with_metrics("--memory", "16MiB", *NODE)
    service = cloister.connect(server["url"])
    expected = service.infer("m", {"x": x})
    models.assert_close(expected, models.judge("m.onnx", {"x": x}))

    def faults():
        assert np.array_equal(service.infer("m", {"x": x})["y"], expected["y"])
        return gauges(server["metrics"])["emulated_epc_faults_total"]

    assert [faults() for _ in range(5)] == [0] * 5
    refused(
        2, "the same size", "fleet", "stress", "--epc", "93MiB", "--node", "node", "--memory", "1M"
    )
    refused(
        2, "other content", "serve", *HOSTING, *site.flags(), "--epc", "64MiB", "--node", "m.key"
    )
    with subprocess.Popen(
        [BINARY, *stress("60MiB"), "--json"], stdout=subprocess.PIPE
    ) as neighbour:
        try:
            eventually(lambda: faults() > 10_000)
        finally:
            neighbour.terminate()
        assert json.load(neighbour.stdout)["emulated_faults"] > 0
    eventually(lambda: faults() == faults())
