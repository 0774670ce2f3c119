"""S3ML's table 3: three replicas behind HAProxy, while a foreign enclave pages on one's node."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import balancer
import mobilenet
from measure import CLOISTER, Process, Setting, Site, Tables, command, site, started

import cloister

EPC, BUDGET, OBJECTIVE_MS = "93MiB", "32MiB", 100
# Requests a second for the three together.
RATE = 45
# The pace of the foreign enclave, in pages a second, and the seconds of a run.
INTERFERENCE = {"high": (16_000, 200), "low": (500, 100)}
LEVELS = "500,1000,2000,4000,8000,16000"
POLICIES = {
    "round robin": ("roundrobin", False),
    "least connections, and shortest expected delay": ("leastconn", False),
    "ours": ("leastconn", True),
}


@dataclass(frozen=True)
class Node:
    server: Process
    monitor: str
    epc: list[str]


def seal(setting: Setting) -> Path:
    return cloister.seal(mobilenet.write(setting.folder / "mobilenet.onnx"))


@contextmanager
def node(place: Site, file: Path) -> Iterator[Node]:
    epc = [f"--epc={EPC}", f"--node={file}"]
    with (
        place.server(BUDGET, "--threads=1", *epc) as server,
        started("fleet", "monitor", epc[1]) as (monitor, _),
    ):
        yield Node(server, monitor["url"], epc)


def run(
    place: Site, setting: Setting, policy: tuple[str, bool], level: tuple[int, int], limit: float
) -> tuple[Any, int]:
    """What the clients saw, and how often a replica was taken out."""
    (balance, is_ours), (pace, seconds) = policy, level
    with ExitStack() as stack:
        nodes = {name: stack.enter_context(node(place, setting.folder / name)) for name in "abc"}
        urls = {name: (it.server.url, str(it.server.metrics)) for name, it in nodes.items()}
        flags = [f"--replica={name}={it.server.metrics},{it.monitor}" for name, it in nodes.items()]
        flags += ["--agent=127.0.0.1:0", f"--breaks-at={limit}"]
        # It runs in each case, so that all pay for it. Only ours listens to it.
        control, _ = stack.enter_context(
            started("fleet", "control", *flags[: None if is_ours else -1])
        )
        agent = control["agent"] if is_ours else None
        front = Process(
            stack.enter_context(balancer.haproxy(setting.folder, urls, agent, balance)), 0, None
        )
        for it in nodes.values():
            place.load(it.server, "--clients=1", "--duration=1s")

        stress = [CLOISTER, "fleet", "stress", *nodes["a"].epc, f"--memory={EPC}", f"--pace={pace}"]
        stress += [f"--duration={seconds * 400}ms"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        onset = threading.Timer(0.3 * seconds, subprocess.run, [stress], quiet)
        onset.start()
        report = place.load(front, f"--rate={RATE}", f"--duration={seconds}s", "--reconnect")
        onset.join()
        return report, int(Process("", 0, control["url"]).counts()["fleet_drains_total"])


def main(setting: Setting) -> Tables:
    with site(seal(setting)) as place:
        with node(place, setting.folder / "profiled") as it:
            flags = [f"--monitor={it.monitor}", f"--objective=p99={OBJECTIVE_MS}ms", *it.epc]
            flags += [f"--rate={RATE / 3}", f"--plot={setting.plots / 'profile.svg'}"]
            flags += (
                ["--duration=1s", "--levels=16000"] if setting.short else [f"--levels={LEVELS}"]
            )
            profile = json.loads(
                command("fleet", "profile", it.server.url, "--trust", place.trust, *flags)
            )
        print(profile, file=sys.stderr)
        limit = profile["breaks_at"] or (setting.short and 10_000)
        if not limit:
            sys.exit("the profile has found no rate at which the objective breaks")
        head = ["interference", "balancing", "requests", "unanswered", "p50", "p90", "p95", "p99"]
        rows = [[*head, "over round robin's", "drains"]]
        for name, (pace, seconds) in [*INTERFERENCE.items()][: 1 if setting.short else None]:
            level, baseline = (pace, 3 if setting.short else seconds), None
            for label, policy in POLICIES.items():
                if setting.short and not policy[1]:
                    continue
                report, drains = run(place, setting, policy, level, limit)
                times = report["latency_ms"]
                baseline = baseline or times["p99"]
                cells = [f"{report['sent']:,}", str(report["sent"] - report["answered"])]
                cells += [f"{times[at]:.0f}" for at in head[4:]]
                rows.append([name, label, *cells, f"{times['p99'] / baseline:.2f}", str(drains)])
    rates = [["objective", "breaks at, in pages a second", "the controller's limit"]]
    rates += [[f"p99 at most {OBJECTIVE_MS} ms", f"{limit:,.0f}", f"{0.7 * limit:,.0f}"]]
    return {"profile": rates, "balancing": rows}
