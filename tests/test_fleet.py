"""Several servers outside Kubernetes: the controller, HAProxy, profiles, upgrades and S3."""

import http.client
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from xml.etree import ElementTree

import balancer
import models
import numpy as np
import pytest
import s3
from parties import SIMULATED
from product import (
    BINARY,
    HOSTING,
    OTHER_CODE,
    attempt,
    cli,
    drain,
    eventually,
    gauges,
    refused,
    require_emulated_epc,
    running,
    status,
    tool,
)

import cloister

LISTEN = "--listen=127.0.0.1:0"
EPC = "--epc=48MiB"


def replicas(site, names):
    """Each on a node of its own, with a monitor. Also gives the controller's flags."""
    require_emulated_epc()
    site.deploy("m.sealed")
    servers, flags = {}, [LISTEN, "--agent=127.0.0.1:0", "--breaks-at=1000", "--samples=2"]
    for name in names:
        it = site.role("serve", *site.flags(), "--metrics=127.0.0.1:0", EPC, f"--node={name}")
        it["monitor"] = site.enter_context(ExitStack())
        it["sampled"] = it["monitor"].enter_context(
            running("fleet", "monitor", LISTEN, f"--node={name}")
        )["url"]
        servers[name] = it
        flags.append(f"--replica={name}={it['metrics']},{it['sampled']}")
    return servers, flags


@contextmanager
def stress(node):
    line = [BINARY, "fleet", "stress", EPC, f"--node={node}", "--memory=48MiB", "--pace=3000"]
    with subprocess.Popen(line) as process:
        try:
            yield
        finally:
            process.terminate()


def weight(controller, name):
    host, port = controller["agent"].split(":")
    with socket.create_connection((host, port)) as agent:
        agent.sendall(f"{name}\n".encode())
        return agent.recv(99).split()[0].decode()


def test_a_replica_is_out_while_a_foreign_enclave_pages_and_never_without_its_monitor(site, small):
    servers, flags = replicas(site, "ab")
    with running("fleet", "control", *flags) as controller:
        with stress("a"):
            eventually(lambda: weight(controller, "a") == "0%")
            assert weight(controller, "b") == weight(controller, "stranger") == "100%"
            found = gauges(controller["url"])
            assert found["fleet_in_rotation"] == found["fleet_drains_total"] == 1
            assert 1 < found["fleet_replicas_needed"] < 1.1
        eventually(lambda: weight(controller, "a") == "100%")
        with stress("a"):
            eventually(lambda: weight(controller, "a") == "0%")
            servers["a"]["monitor"].close()
            eventually(lambda: weight(controller, "a") == "100%")


@pytest.mark.slow
def test_haproxy_moves_a_kept_connection_and_falls_back_on_a_drained_server(site, small):
    def answered_by():
        before = {name: gauges(it["metrics"])["requests_total"] for name, it in servers.items()}
        service.infer("m", {"x": np.load("x.npy")})
        return next(
            n for n, it in servers.items() if gauges(it["metrics"])["requests_total"] > before[n]
        )

    tool("haproxy")
    servers, flags = replicas(site, "ab")
    with ExitStack() as control:
        agent = control.enter_context(running("fleet", "control", *flags))["agent"]
        urls = {name: (it["url"], it["metrics"]) for name, it in servers.items()}
        url = site.enter_context(balancer.haproxy(Path(), urls, agent))
        service = cloister.connect(url)
        first = answered_by()
        with stress(first):
            eventually(lambda: answered_by() != first, 20)
            control.close()
    other = servers.pop(answered_by())
    assert first in servers
    subprocess.run(["kill", str(other["pid"])], check=True)
    eventually(lambda: not s3.listens("127.0.0.1", int(balancer.port_of(other["url"]))))
    assert answered_by() == first


def test_a_drained_server_asks_a_stock_client_to_move(site, small):
    site.deploy("m.sealed", "--public")
    server = site.serve_for_stock_clients()
    context = ssl.create_default_context(cafile="service.pem")
    kept = http.client.HTTPSConnection(server["url"].split("//")[1], context=context)

    def is_closed():
        kept.request("GET", "/v2/models/m")
        with kept.getresponse() as answer:
            assert answer.status == 200 and answer.read()
            return answer.will_close

    assert not is_closed() and not is_closed()
    drain(server)
    eventually(is_closed, 5)
    assert not is_closed()


def test_a_profile(site, small):
    [server] = replicas(site, "a")[0].values()
    line = ["fleet", "profile", server["url"], "--monitor", server["sampled"], "--rate=50"]
    line += ["--duration=2s", "--levels=4000", "--objective=p95=10s"]
    found = cli(*line, EPC, "--node=a", "--plot=profile.svg")
    calm, busy = found["points"]
    assert calm["paging_rate"] == 0 < busy["paging_rate"] and busy["unanswered"] == 0
    assert busy["p90_ms"] <= busy["p95_ms"] <= busy["p99_ms"]
    assert (found["breaks_at"], found["always_holds"]) == (None, True)
    assert len(ElementTree.parse("profile.svg").findall("{*}polyline")) == 3
    Path("stress").write_text("#!/bin/sh\nsleep 99 &\necho $! >child\nwait\n")
    Path("stress").chmod(0o755)
    cli(*line[:6], "--duration=1s", *line[7:], "--stress=./stress")
    stat = Path("/proc", Path("child").read_text().strip(), "stat")
    eventually(lambda: not stat.exists() or ") Z" in stat.read_text(), 5)
    with running("fleet", "monitor", LISTEN, "--node=absent") as blind:
        line[4] = blind["url"]
        refused(1, "knows no paging", *line, "--stress=true", "--plot=other.svg")
    refused(2, "p99=100ms", *line[:-1], "--objective=p50=1ms", "--stress=true")


def test_bad_flags_of_the_controller():
    control, one = ["fleet", "control", LISTEN], "--replica=a=http://127.0.0.1:1,http://127.0.0.1:2"
    refused(2, "two replicas", *control, one, one)
    refused(2, "NAME=METRICS_URL", *control, "--replica=a=http://127.0.0.1:1")
    for flag in "--share=70", "--breaks-at=nan", "--minimum=0", "--target-load=0":
        refused(2, "invalid value", *control, one, flag)


def test_in_an_overlap_stock_clients_keep_the_old_servers(site, small):
    site.deploy("m.sealed", "--public")
    old = site.serve()
    cli("verify", old, "--export=old.pem")
    both = [f"--measurement={code}" for code in (SIMULATED, OTHER_CODE)]
    cli("init", "--keys", site.keys, "--simulated", "--force", *both)
    refused(2, "only if measurements are added", "deploy", "svc", "m.sealed", "--overlap", both[1])
    cloister.deploy("svc", "m.sealed", public=True, overlap=True)
    new = site.enter_context(running("serve", f"--platform={OTHER_CODE}", LISTEN, *site.flags()))[
        "url"
    ]
    for url in old, new:
        cli("verify", url, "--export=both.pem")
        assert status(url, authority="both.pem") == 200
    assert status(old, authority="old.pem") == 200
    with pytest.raises(ssl.SSLCertVerificationError):
        status(new, authority="old.pem")

    site.deploy("m.sealed", "--public", both[1])
    cli("verify", new, "--export=new.pem")
    assert Path("new.pem").read_text().count("BEGIN") == 1
    assert Path("both.pem").read_text() == Path("new.pem").read_text() + Path("old.pem").read_text()


@pytest.mark.slow
def test_models_come_from_s3(site, small, minio):
    bucket = s3.client(minio)
    bucket.fput_object("keys", "models/deep/any name.sealed", "m.sealed")
    bucket.fput_object("keys", "models/m.key", "m.key")
    site.deploy("m.sealed")
    url = site.serve(models="s3://keys/models")
    inputs = {"x": np.load("x.npy")}
    cloister.connect(url).infer("m", inputs)

    Path("large.sealed").write_bytes(large := np.random.default_rng(0).bytes((2 << 20) + 5))
    cli("seal", models.small("n.onnx"))
    for name in "large.sealed", "n.sealed":
        bucket.fput_object("keys", f"models/{name}", name)
    site.deploy("m.sealed", "n.sealed")
    eventually(lambda: attempt("infer", url, "--model=n", "--input=x.npy").returncode == 0)

    Path("copy").mkdir()
    Path("copy/mine.sealed").write_text("mine")
    with running("fleet", "sync", "s3://keys/models", "copy", "--every=1s") as first:
        assert first["files"] == 3 and Path("copy/large.sealed").read_bytes() == large
        bucket.remove_object("keys", "models/large.sealed")
        eventually(lambda: not Path("copy/large.sealed").exists())
    assert {path.name for path in Path("copy").iterdir()} == {"deep", "mine.sealed", "n.sealed"}
    assert "fetched" not in attempt("fleet", "sync", "s3://keys/models", "copy").stderr
    refused(2, "s3://bucket/prefix", "serve", *HOSTING, *site.flags("ftp://keys"))
