"""Vessels' experiment with concurrent requests, under an emulated EPC."""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import plots
import zoo
from measure import Setting, Site, Tables, site
from peers import Arrays

import cloister

CLIENTS, MIX = 4, "random mix"
# The enclaves, and the budget and the threads of each.
WAYS = {
    "up front": (CLIENTS, "4GiB", 1),
    "planned": (CLIENTS, "32MiB", 1),
    "scheduled": (1, "77MiB", 2),
}


def measure(
    place: Site, way: str, requests: list[tuple[str, Arrays]], node: Path
) -> tuple[float, float]:
    """Answers a second, and faults for each. Every way gets the same requests."""
    enclaves, budget, threads = WAYS[way]
    with ExitStack() as stack, ThreadPoolExecutor(CLIENTS) as pool:
        flags = ["--threads", threads, "--epc=93MiB", "--node", node]
        servers = [stack.enter_context(place.server(budget, *flags)) for _ in range(enclaves)]
        services = [
            cloister.connect(servers[number % enclaves].url, place.trust)
            for number in range(CLIENTS)
        ]
        for service in services[:enclaves]:
            for name, inputs in dict(requests).items():
                service.infer(name, inputs)

        def faults() -> float:
            return sum(server.counts()["emulated_epc_faults_total"] for server in servers)

        pending, before, start = iter(requests), faults(), time.perf_counter()
        list(pool.map(lambda service: [service.infer(*request) for request in pending], services))
        return len(requests) / (time.perf_counter() - start), (faults() - before) / len(requests)


def main(setting: Setting) -> Tables:
    sealed, rates, faults = zoo.seal_nine(setting), {}, {}
    inputs = {name: zoo.inputs(cloister.Model(path)) for name, path in sealed.items()}
    rows = [
        [
            "emulated",
            *(f"{way}: answers a second" for way in WAYS),
            *(f"{way}: faults each" for way in WAYS),
            "speed over up front",
        ]
    ]
    for name in [MIX] if setting.short else [*sealed, MIX]:
        names = (
            2 * list(sealed)
            if name == MIX
            else [name] * (CLIENTS if name in ("VGG16", "YOLOv3") else 2 * CLIENTS)
        )
        random.Random(0).shuffle(names)
        requests = [(each, inputs[each]) for each in names]
        with site(*(sealed[each] for each in dict(requests))) as place:
            rounds = [
                [
                    measure(place, way, requests, setting.folder / f"{name}-{way}-{number}")
                    for way in WAYS
                ]
                for number in range(3 if name == MIX and not setting.short else 1)
            ]
        rates[name], faults[name] = (
            [statistics.median(found[way][part] for found in rounds) for way in range(len(WAYS))]
            for part in (0, 1)
        )
        gain = statistics.median(found[-1][0] / found[0][0] for found in rounds)
        rows.append(
            [
                name,
                *(f"{rate:.2f}" for rate in rates[name]),
                *(f"{count:,.0f}" for count in faults[name]),
                f"{gain:.1f}",
            ]
        )
        print(" | ".join(rows[-1]), file=sys.stderr)
    relative = {name: [rate / own[0] for rate in own] for name, own in rates.items()}
    plots.bars(
        setting.plots / "throughput.svg",
        relative,
        list(WAYS),
        "throughput over up front's (emulated)",
        line=1,
    )
    plots.bars(
        setting.plots / "faults.svg", faults, list(WAYS), "faults for each answer (emulated)"
    )
    return {"paging": rows}
