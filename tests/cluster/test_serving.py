"""Serving through the chart, while pods die, roll, drain and scale."""

import base64
import json
import os
import re
import signal
import ssl
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from node import ADDRESS, get, kubectl
from parties import SIMULATED
from product import BINARY, OTHER_CODE, ROOT, cli, eventually, gauges, status
from release import condition

import cloister

GATE = "cloister/in-rotation"


@contextmanager
def background(*line, **options):
    with subprocess.Popen([*map(str, line)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def kill(name, pod):
    """Without warning: first the process that has this pod's mounts, then the pod."""
    [pid] = [
        int(path.parent.name)
        for path in Path("/proc").glob("[0-9]*/mountinfo")
        if is_of(path, pod["metadata"]["uid"])
    ]
    os.kill(pid, signal.SIGKILL)
    kubectl("delete", "pod", name, "--force", "--grace-period=0")


def is_of(mounts, uid):
    try:
        return uid in mounts.read_text() and b"simulate" in mounts.with_name("cmdline").read_bytes()
    except OSError:
        return False


def test_an_attested_answer_through_the_service(release):
    url = release.url("server", 8443)
    release.check(cloister.connect(url))
    assert cli("verify", url)["simulated"] and len(release.serving()) == 3
    for secret in get("secrets", "--all-namespaces"):
        assert secret["type"] == "helm.sh/release.v1" or secret["metadata"]["name"] == "s3"
        for value in secret["data"].values():
            assert b"PRIVATE KEY" not in base64.b64decode(value)
    for pod in get("pods"):
        assert pod["spec"]["securityContext"]["runAsNonRoot"]


def test_a_server_may_touch_only_its_own_gate(release):
    own, other, _ = release.pods("server")
    [keys, _] = release.pods("keys")

    def patch(account, pod, change):
        token = ["token", f"demo-{account}", "--bound-object-kind=Pod"]
        token = kubectl(
            "create", *token, f"--bound-object-name={next(iter(release.pods(account)))}"
        )
        url = f"https://{ADDRESS}:6443/api/v1/namespaces/default/pods/{pod}/status?dryRun=All"
        headers = {"authorization": f"Bearer {token.strip()}"}
        headers["content-type"] = "application/strategic-merge-patch+json"
        body = json.dumps({"status": change}).encode()
        context = ssl.create_default_context(cafile=release.home / "certs/apiserver.crt")
        try:
            request = urllib.request.Request(url, body, headers, method="PATCH")
            urllib.request.urlopen(request, context=context).close()
        except urllib.error.HTTPError as refusal:
            return json.load(refusal)["message"]
        return ""

    gate = {"conditions": [{"type": GATE, "status": "False"}]}
    assert patch("server", own, gate) == patch("controller", other, gate) == ""
    assert "only its own gate" in patch("server", other, gate)
    assert "only its own gate" in patch("controller", keys, gate)
    moved = {"podIP": "10.244.3.9", "podIPs": [{"$patch": "replace"}, {"ip": "10.244.3.9"}]}
    assert "addresses" in patch("server", own, moved)


@pytest.mark.parametrize("component", ["server", "keys"])
def test_no_request_fails_when_a_pod_is_killed(release, component):
    before = release.pods(component)
    with release.steady_load():
        kill(*next(iter(before.items())))
        eventually(lambda: len(release.pods(component).keys() - before.keys()) == 1)
        release.settle()


def test_no_request_fails_in_an_upgrade_or_a_drain_of_the_node(release):
    url, before = release.url("server", 8443), release.pods("server")
    cli("services", "set", "vision", "--public", "--name", url.split("//")[1].split(":")[0])
    cli("verify", url, "--export", "old.pem")
    both = [f"--measurement={code}" for code in (SIMULATED, OTHER_CODE)]
    cli("init", "--keys", release.url("keys", 7443), "--simulated", "--force", *both)
    deploy = ["deploy", "vision", "m.sealed", "--public"]
    with release.steady_load():
        cli(*deploy, "--overlap")
        assert status(url, authority="old.pem") == 200
        cli("verify", url, "--export", "both.pem")
        release.upgrade(simulated={"measurements": {"serve": OTHER_CODE}})
        assert not release.pods("server").keys() & before.keys()
        eventually(lambda: len(get("pods", "-lapp.kubernetes.io/component=server")) == 3)
        cli(*deploy, both[1])
        assert status(url, authority="both.pem") == 200
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            status(url, authority="old.pem")

        # As `kubectl drain` does, for which one node is too few. The budget refuses the second.
        first, second, _ = release.pods("server")
        assert [release.evict(first), release.evict(second)] == [True, False]
        kubectl("rollout", "restart", "deployment/demo-keys")
        release.settle()


def test_no_request_fails_in_a_drain_and_traffic_outlives_the_controller(release):
    def shut():
        return [it for it in release.pods("server").values() if condition(it, GATE) == "False"]

    epc = ["--epc=256MiB", f"--node={release.home}/epc/epc"]
    stress = [BINARY, "fleet", "stress", *epc, "--memory=256MiB", "--pace=4000"]
    with release.steady_load():
        with background(*stress):
            eventually(lambda: len(release.serving()) == 1)
            for pod in shut():
                metrics = f"http://{pod['status']['podIP']}:9090"
                eventually(lambda url=metrics: gauges(url)["connections"] == 0, 20)
            assert len(shut()) == 2
            kubectl("scale", "deployment/demo-controller", "--replicas=0")
            eventually(lambda: len(release.serving()) == 3)
            kubectl("scale", "deployment/demo-controller", "--replicas=1")
            eventually(lambda: len(release.serving()) == 1)
        eventually(lambda: len(release.serving()) == 3)
    assert "the foreign enclaves have gone" in kubectl("logs", "deployment/demo-controller")


def test_the_hpa_scales_up_and_down_on_what_prometheus_also_sees(release):
    def query(text):
        url = "http://127.0.0.1:9091/api/v1/query?query=" + urllib.parse.quote(text)
        try:
            with urllib.request.urlopen(url) as answer:
                return [float(row["value"][1]) for row in json.load(answer)["data"]["result"]]
        except OSError:
            return []

    config = (ROOT / "deploy/prometheus.yml").read_text()
    config = config.replace(
        "- role: pod", f"- {{role: pod, kubeconfig_file: {os.environ['KUBECONFIG']}}}"
    )
    Path("prometheus.yml").write_text(config.replace("15s", "1s"))
    scaling = {"minReplicas": 1, "maxReplicas": 3, "scaleDownSeconds": 4}
    keda = release.render("autoscaling.through=keda,autoscaling.prometheus=http://p")
    [needed] = re.findall(r"query: '(.*)'", keda)
    with background("prometheus", "--web.listen-address=127.0.0.1:9091", "--log.level=warn"):
        release.upgrade(autoscaling={"through": "api", **scaling})
        eventually(lambda: len(release.pods("server")) == 1 and query(needed))
        # Prometheus scrapes each target at a moment of its own.
        eventually(lambda: query("cloister_node_epc_bytes"))
        assert query(needed)[0] < 1 and query("cloister_node_epc_bytes") == [256 << 20]
        assert query("count(cloister_node_enclave_resident_pages > 0)")[0] >= 1
        # More clients than servers, since a client spends part of its time outside a server.
        load = [BINARY, "load", release.url("server", 8443), "--clients=9", "--duration=10min"]
        with background(*load):
            eventually(lambda: len(release.serving()) == 3, 120)
            assert query(needed)[0] > 1
        eventually(lambda: len(release.pods("server")) == 1, 120)
    assert "New size: 1" in (events := kubectl("describe", "hpa")) and "New size: 3" in events
