"""One release of the chart, called `demo`, and a client that keeps calling it."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from node import get, kubectl, run
from product import ROOT, eventually

import cloister


def condition(pod, name):
    found = {entry["type"]: entry["status"] for entry in pod["status"].get("conditions", [])}
    return found.get(name)


class Release:
    def __init__(self, home):
        self.home, self.values = home, {}

    def upgrade(self, wait=True, **changes):
        for name, value in changes.items():
            is_table = isinstance(value, dict)
            self.values[name] = self.values.get(name, {}) | value if is_table else value
        Path("values.json").write_text(json.dumps(self.values))
        run("helm", "upgrade", "--install", "demo", ROOT / "deploy/chart", "-f", "values.json")
        if wait:
            self.settle()

    def render(self, changes):
        line = ["helm", "template", "demo", ROOT / "deploy/chart", "--kube-version=1.34.0"]
        return run(*line, "-f", "values.json", "--set", changes)

    def evict(self, name):
        """Whether the disruption budget allows it."""
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/default/pods/{name}/eviction"
        try:
            kubectl("create", "--raw", path, "-f-", input=json.dumps(body))
        except AssertionError as refusal:
            assert "disruption budget" in str(refusal)
            return False
        return True

    def settle(self):
        for found in get("deployments,daemonsets"):
            name = f"{found['kind']}/{found['metadata']['name']}"
            kubectl("rollout", "status", name, "--timeout=120s")

    def url(self, component, port, scheme="https"):
        return f"{scheme}://{get('service', f'demo-{component}')['spec']['clusterIP']}:{port}"

    def pods(self, component):
        """Without those that are going."""
        found = get("pods", f"-lapp.kubernetes.io/component={component}")
        return {
            pod["metadata"]["name"]: pod
            for pod in found
            if "deletionTimestamp" not in pod["metadata"]
        }

    def serving(self):
        """The addresses that the servers' Service sends connections to."""
        slices = get("endpointslices", "-lkubernetes.io/service-name=demo-server")
        ends = [end for found in slices for end in found["endpoints"] or []]
        return {end["addresses"][0] for end in ends if end["conditions"]["ready"]}

    def check(self, service):
        found, expected = service.infer("m", self.inputs)["scores"], self.expected["scores"]
        assert np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max()

    @contextmanager
    def steady_load(self):
        """Two callers keep their connections, and one attests anew for each request."""
        url, is_over, counts = self.url("server", 8443), threading.Event(), [0, 0, 0]
        kept = cloister.connect(url)

        def call(number):
            while not is_over.is_set():
                self.check(kept if number else cloister.connect(url))
                counts[number] += 1
                time.sleep(0.1)

        def go_on():
            goal = [count + 5 for count in counts]
            eventually(
                lambda: (
                    any(caller.done() for caller in callers)
                    or all(count >= least for count, least in zip(counts, goal, strict=True))
                )
            )

        with ThreadPoolExecutor() as pool:
            callers = [pool.submit(call, number) for number in range(3)]
            try:
                go_on()
                yield
                go_on()
            finally:
                is_over.set()
            for caller in callers:
                caller.result()
        print(f"{sum(counts)} requests, of which none failed")
