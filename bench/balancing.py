"""S3ML's table 3: three replicas behind HAProxy, while a foreign enclave pages on one's node."""

import json
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import balancer
import mobilenet
from measure import CLOISTER, Process, Setting, Site, Tables, command, ratio, rotate, site, started

import cloister

EPC, BUDGET, OBJECTIVE_MS = "93MiB", "32MiB", 100
# Requests a second for the three together: few enough that they seldom wait for a core.
RATE = 30
LEVELS = "500,2000,8000,32000"
POLICIES = {
    "round robin": ("roundrobin", False),
    "least connections, and shortest expected delay": ("leastconn", False),
    "ours": ("leastconn", True),
}


@dataclass(frozen=True)
class Interference:
    pace: int | None
    seconds: int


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
    place: Site, setting: Setting, policy: tuple[str, bool], level: Interference, limit: float
) -> tuple[Any, int]:
    """What the clients saw, and how often a replica was taken out."""
    (balance, is_ours), seconds = policy, level.seconds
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

        stress = [CLOISTER, "fleet", "stress", *nodes["a"].epc, f"--memory={EPC}"]
        stress += [f"--pace={level.pace}"] if level.pace else []
        stress += [f"--duration={seconds * 400}ms"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        onset = threading.Timer(0.3 * seconds, subprocess.run, [stress], quiet)
        onset.start()
        report = place.load(front, f"--rate={RATE}", f"--duration={seconds}s", "--reconnect")
        onset.join()
        return report, int(Process("", 0, control["url"]).counts()["fleet_drains_total"])


def profile(place: Site, setting: Setting) -> float:
    """The paging rate at which the objective breaks."""
    with node(place, setting.folder / "profiled") as it:
        flags = [f"--monitor={it.monitor}", f"--objective=p99={OBJECTIVE_MS}ms", *it.epc]
        flags += [f"--rate={RATE / 3}", f"--plot={setting.plots / 'profile.svg'}"]
        duration, levels = ("1s", "16000") if setting.short else ("60s", LEVELS)
        flags += [f"--duration={duration}", f"--levels={levels}"]
        found = command("fleet", "profile", it.server.url, "--trust", place.trust, *flags)
    print(found, file=sys.stderr)
    if not (limit := json.loads(found)["breaks_at"] or (setting.short and 10_000)):
        sys.exit("the profile has found no rate at which the objective breaks")
    return float(limit)


def compare(place: Site, setting: Setting, level: Interference, limit: float) -> list[list[str]]:
    policies = [*POLICIES.items()][-1 if setting.short else 0 :]
    runs = {name: partial(run, place, setting, policy, level, limit) for name, policy in policies}
    rows: list[list[str]] = []
    baseline: list[float] = []
    for name, rounds in rotate(runs, 1 if setting.short else 3).items():
        reports, drains = zip(*rounds, strict=True)
        *lower, p99 = ([it["latency_ms"][f"p{at}"] for it in reports] for at in (50, 90, 95, 99))
        baseline = baseline or p99
        cells = [f"{statistics.median(times):.0f}" for times in (*lower, p99)]
        cells += [f"{min(p99):.0f} to {max(p99):.0f}", f"{ratio(p99, baseline):.2f}"]
        unanswered = sum(it["sent"] - it["answered"] for it in reports)
        rows.append([name, *cells, str(unanswered), str(sum(drains))])
    return rows


def main(setting: Setting) -> Tables:
    head = ["interference", "balancing", "p50", "p90", "p95", "p99", "its range"]
    rows = [[*head, "p99 over round robin's", "unanswered", "drains"]]
    with site(seal(setting)) as place:
        limit = profile(place, setting)
        # As in the paper, low is what does not stay above the controller's limit.
        levels = {"high": Interference(None, 150), "low": Interference(round(limit / 3), 50)}
        for name, level in ({"high": Interference(None, 3)} if setting.short else levels).items():
            rows += [[name, *row] for row in compare(place, setting, level, limit)]
    rates = [["objective", "breaks at, in pages a second", "the controller's limit"]]
    rates += [[f"p99 at most {OBJECTIVE_MS} ms", f"{limit:,.0f}", f"{0.7 * limit:,.0f}"]]
    return {"profile": rates, "balancing": rows}
