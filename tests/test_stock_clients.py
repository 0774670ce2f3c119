"""Clients that know nothing of Cloister: with the exported certificate, and through the proxy."""

import http.client
import json
import subprocess
from contextlib import closing
from pathlib import Path

import models
import numpy as np
import pytest
from product import CACHE, ROOT, cli, eventually, free_port, refused, running, tool, unavailable

ANN = ["--trust", "ann/trust.toml"]


@pytest.fixture(params=["direct", "proxied"])
def access(request, small, site):
    """A URL; and for TLS, a certificate and a token."""
    inputs = dict.fromkeys("ab", (np.int64, ["n"]))
    cli(
        "seal",
        models.save("add.onnx", [models.node("Add", ["a", "b"], ["sum"])], inputs, outputs=["sum"]),
    )
    inputs, nodes = dict.fromkeys("ab", (np.int64, [1])), [models.node("Div", ["a", "b"], ["y"])]
    cli("seal", models.save("div.onnx", nodes, inputs))
    np.save("y.npy", small["y"])
    site.deploy("m.sealed", "add.sealed", "div.sealed")
    token = Path(cli("services", "invite", "svc", "ann")["credential"]).read_text().strip()
    url = site.serve("--memory", "24MiB", "--threads", 2)
    if request.param == "proxied":
        return [site.enter_context(running("proxy", url, "--listen", "127.0.0.1:0", *ANN))["url"]]
    cli("verify", url, "--export", "service.pem")
    return [url, "service.pem", token]


@pytest.mark.slow
@pytest.mark.parametrize("client", ["triton", "kserve"])
def test_a_stock_client(access, client):
    if not (python := CACHE / "clients/bin/python").exists():
        unavailable("the stock clients are not installed; `make needs-clients` does that")
    line = [python, "-I", ROOT / f"tests/clients/with_{client}.py", *access]
    done = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert done.stdout == "done\n", done.stderr
    for form in ("tritonclient.http", "tritonclient.grpc") if client == "triton" else ():
        checked = cli("receipt", f"{form}.receipt", "--input=x.npy", f"--output={form}.npy", *ANN)
        assert checked["caller"] == "ann"


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_curl(access, small, version):
    url, *secrets = access
    x = np.load("x.npy")
    Path("body").write_text(
        json.dumps(
            {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}]}
        )
    )
    flags = ["--cacert", secrets[0], "--oauth2-bearer", secrets[1]] if secrets else []
    flags.append(
        "--http1.1" if version == "1.1" else "--http2" if secrets else "--http2-prior-knowledge"
    )
    line = [
        tool("curl"),
        "-fsS",
        "-w",
        "\n%{http_version}",
        "-d",
        "@body",
        *flags,
        f"{url}/v2/models/m/infer",
    ]
    body, spoken = subprocess.check_output(line, text=True, timeout=60).splitlines()
    assert spoken == version
    models.assert_close({"y": np.float32([json.loads(body)["outputs"][0]["data"]])}, small)


def test_the_proxy_follows_its_service_and_serves_only_this_machine(small, site):
    site.deploy("m.sealed")
    cli("services", "invite", "svc", "ann")
    hosting = ["--platform", "simulated", "--listen", f"127.0.0.1:{free_port()}", *site.flags()]
    with running("serve", *hosting) as server:
        refused(2, "only on loopback", "proxy", server["url"], "--listen", "0.0.0.0:0")
        proxy = site.enter_context(running("proxy", server["url"], "--listen", "127.0.0.1:0", *ANN))
        connection = site.enter_context(closing(http.client.HTTPConnection(proxy["grpc"])))

        def ask(**headers):
            connection.request("GET", "/v2/models/m", headers=headers)
            response = connection.getresponse()
            return response.status, json.load(response).get("error", "")

        assert ask()[0] == 200
        assert ask(host="rebound.example")[0] == ask(origin="https://page.example")[0] == 403
    assert ask()[0] == 502
    cli("services", "rotate", "svc")
    with running("serve", *hosting):
        assert ask()[0] == 200
        cli("services", "revoke", "svc", "ann")
        eventually(lambda: ask()[0] == 401)
    site.deploy(
        "m.sealed",
        "--public",
        "--identity",
        cli("init", "--keys", site.keys, "--simulated", "--identity", "other")["identity"],
    )
    with running("serve", *hosting[:4], *site.flags()):
        assert "another owner" in ask()[1]
