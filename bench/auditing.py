"""What a receipt and the audit log cost."""

import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import zoo
from measure import (
    Process,
    Setting,
    Site,
    Tables,
    alternate,
    command,
    peak_of_process,
    ratio,
    rotate,
    site,
)
from serving import CORES, sealed_mean, with_triton

import cloister


@contextmanager
def served(sealed: Path, audit: bool, *flags: object) -> Iterator[tuple[Site, Process]]:
    """Afterwards it checks that the log is intact, and has every answer."""
    log = sealed.with_suffix(".audit")
    with site(sealed, audit=audit) as place:
        with place.server("93MiB", *flags, *["--audit", log] * audit) as server:
            yield place, server
            answers = server.counts()["request_seconds_count"]
        if audit:
            found = json.loads(command("audit", log, "--trust", place.trust, "--outcome=answered"))
            assert len(found["records"]) == answers


def latency(setting: Setting) -> list[list[str]]:
    sealed = sealed_mean(setting)
    inputs = zoo.inputs(cloister.Model(sealed))
    with (
        served(sealed, False) as (place, server),
        served(sealed, True) as (audited_place, audited),
        cloister.connect(server.url, place.trust) as plain,
        cloister.connect(server.url, place.trust, receipts=True) as signed,
        cloister.connect(audited.url, audited_place.trust) as logged,
    ):
        services = {"": plain, "a receipt": signed, "the audit log": logged}
        calls = {name: partial(it.infer, "mean", inputs) for name, it in services.items()}
        times = alternate(calls, setting.rounds(2000))
        receipt = signed.infer("mean", inputs).receipt
        assert receipt and cloister.check_receipt(receipt, place.trust)
    usual, rows = times.pop(""), []
    for name, own in times.items():
        added = statistics.median(a - b for a, b in zip(own, usual, strict=True))
        rows.append([f"ms that {name} adds to a request of 602 KB", f"**{1000 * added:.2f}**"])
    return rows


def throughput(setting: Setting) -> list[list[str]]:
    sealed, seconds = zoo.seal("ResNet-50", setting), 1 if setting.short else 3
    inputs = zoo.inputs(cloister.Model(sealed))

    def saturate(place: Site, server: Process) -> float:
        return with_triton(server.url, place.trust, sealed.stem, inputs, "saturate", seconds)

    with (
        served(sealed, False, "--threads", CORES) as plain,
        served(sealed, True, "--threads", CORES) as logged,
    ):
        runs = {"with": partial(saturate, *logged), "without": partial(saturate, *plain)}
        rates = rotate(runs, 1 if setting.short else 30)
        peak = peak_of_process(logged[1].pid)
    share = ratio(rates["with"], rates["without"])
    return [
        ["ResNet-50's throughput with the audit log, over that without", f"**{share:.3f}**"],
        ["peak RSS in MiB, with the audit log", f"{peak:.1f}"],
    ]


def main(setting: Setting) -> Tables:
    return {"auditing": [["cost", "figure"], *latency(setting), *throughput(setting)]}
