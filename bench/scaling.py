"""Throughput by replicas, and what the key service and the controller spend on each replica."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import balancer
import balancing
import mobilenet
from measure import Process, Setting, Tables, command, cpu_seconds, ratio, rotate, site, started

import cloister

MODELLED = 1000


def throughput(setting: Setting) -> Tables:
    with site(balancing.seal(setting)) as place, ExitStack() as stack:
        urls, fronts = {}, {}
        for name in "abc":
            server = stack.enter_context(place.server(balancing.BUDGET, "--threads=1"))
            urls[name] = server.url, str(server.metrics)
            url = stack.enter_context(balancer.haproxy(setting.folder, urls, None))
            fronts[str(len(urls))] = Process(url, 0, None)

        def measure(front: Process, replicas: int) -> float:
            flags = [f"--clients={2 * replicas}", f"--duration={1 if setting.short else 5}s"]
            return float(place.load(front, *flags)["throughput"])

        runs = {count: partial(measure, front, int(count)) for count, front in fronts.items()}
        found = rotate(runs, 1 if setting.short else 5)
    rows = [
        [count, f"{statistics.median(rates):.0f}", f"{ratio(rates, found['1']):.2f}"]
        for count, rates in found.items()
    ]
    return {"replicas": [["replicas of one thread", "answers a second", "over one's"], *rows]}


def model(setting: Setting) -> Tables:
    """Each figure is the CPU time of the real program with a few real replicas, in proportion."""
    count, seconds = (2, 2) if setting.short else (100, 45)
    sealed = cloister.seal(mobilenet.write(setting.folder / "small.onnx", 0.25, 32))
    with site(sealed) as place, ExitStack() as stack:

        def spent(pid: int, work: Callable[[], object]) -> float:
            before = cpu_seconds(pid)
            work()
            return cpu_seconds(pid) - before

        idle, servers = spent(place.keys.pid, lambda: time.sleep(seconds / 5)) * 5, []

        def start() -> None:
            for _ in range(count):
                servers.append(stack.enter_context(place.server("4MiB", "--threads=1")))

        def deploy() -> None:
            command("deploy", "bench", sealed, "--public", "--trust", place.trust)
            for server in servers:
                while server.counts()["deployment_version"] < 2:
                    time.sleep(0.02)

        starting, deploying = spent(place.keys.pid, start), spent(place.keys.pid, deploy)
        flags, node = ["--breaks-at=10000"], setting.folder / "node"
        stack.enter_context(place.server("4MiB", "--epc=93MiB", f"--node={node}"))
        for number, server in enumerate(servers):
            monitor, _ = stack.enter_context(started("fleet", "monitor", f"--node={node}"))
            flags.append(f"--replica={number}={server.metrics},{monitor['url']}")
        _, controller = stack.enter_context(started("fleet", "control", *flags))
        time.sleep(seconds / 20)
        before = cpu_seconds(place.keys.pid)
        controlling = spent(controller, lambda: time.sleep(seconds))
        watching = max(0, cpu_seconds(place.keys.pid) - before - idle)
    costs = {
        "key service: CPU ms for all servers to start": starting,
        "key service: CPU ms for all to take up a deployment": deploying,
        "key service: CPU ms each second, for servers that wait for one": watching / seconds,
        "controller: CPU ms each second, with a node for each server": controlling / seconds,
    }
    rows = [
        [name, f"{1000 * cost:,.1f}", f"{1000 * cost * MODELLED / count:,.0f}"]
        for name, cost in costs.items()
    ]
    return {"thousand": [["", f"measured with {count}", f"**model** of {MODELLED:,}"], *rows]}
