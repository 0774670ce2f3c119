"""Many models in one server at ten times its capacity, with hostile requests among the rest."""

import asyncio
import json
import random
import ssl
import statistics
import sys
import time
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import peers
import zoo
from measure import CLOISTER, Setting, Tables, command, peak_of_process, site
from numpy.typing import NDArray

import cloister

BUDGET_MIB, ALLOWANCE_MIB, OVERLOAD = 93, 16, 10
# The promise is the optimised program's. The dev profile's takes this much more, mostly code.
UNOPTIMISED_MIB = 12 if Path(CLOISTER).parent.name == "debug" else 0
KINDS = {"good": 85, "malformed": 4, "oversized": 2, "cut off": 4, "abandoned": 4, "stalled": 1}
# The statuses that are right for each kind.
CLEAN = {
    "good": {200, 429},
    "malformed": {400, 429},
    "oversized": {400, 413, 429},
    "stalled": {400, 429},
}


def request(name: str, port: str, array: NDArray[np.float32], kind: str) -> list[bytes]:
    shape, size = list(array.shape), array.nbytes
    if kind == "oversized":
        shape[0] = 1 + (100 << 20) // size
    entry = {
        "name": port,
        "datatype": "FP32",
        "shape": shape,
        "parameters": {"binary_data_size": size * shape[0]},
    }
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    text = text.replace(b":", b"[", 2) if kind == "malformed" else text
    head = (
        f"POST /v2/models/{name}/infer HTTP/1.1\r\nhost: x\r\nconnection: close\r\n"
        f"inference-header-content-length: {len(text)}\r\n"
        f"content-length: {len(text) + size * shape[0]}\r\n\r\n"
    )
    data = array.tobytes()
    return [
        head.encode() + text,
        *[data[: size // 2] if kind in ("cut off", "stalled") else data] * shape[0],
    ]


async def receive(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    """The status, and the bytes after the JSON."""
    lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
    headers = dict(line.split(": ", 1) for line in lines[1:-1])
    body = await reader.readexactly(int(headers["content-length"]))
    return int(lines[0].split()[1]), body[int(headers.get("inference-header-content-length", 0)) :]


async def exchange(
    url: str, context: ssl.SSLContext, pieces: list[bytes], kind: str
) -> tuple[int, bytes]:
    """What `receive` gives. A request that is given up has the status 0."""
    host, port = url.split("//")[1].split(":")
    reader, writer = await asyncio.open_connection(host, port, ssl=context)
    # A server reads a refused request for only ten seconds, too few for dozens of these at once.
    early = asyncio.create_task(receive(reader)) if kind == "oversized" else None
    try:
        with suppress(ConnectionError) if early else nullcontext():
            for piece in pieces:
                writer.write(piece)
                await writer.drain()
        if kind not in CLEAN:
            await asyncio.sleep(0.5)
            return 0, b""
        return await (early or receive(reader))
    finally:
        writer.transport.abort()


def main(setting: Setting) -> Tables:
    sealed, seconds, chance = zoo.seal_nine(setting), 3 if setting.short else 300, random.Random(0)
    inputs = {name: zoo.inputs(cloister.Model(path)) for name, path in sealed.items()}
    outcomes: Counter[tuple[str, int]] = Counter()
    refusals: list[float] = []
    with site(*sealed.values()) as place, place.server(f"{BUDGET_MIB}MiB", "--threads=2") as server:
        service, expected = cloister.connect(server.url, place.trust), {}
        for name, own in inputs.items():
            zoo.check(name, found := service.infer(name, own), peers.runtime(zoo.path(name), own)())
            expected[name] = b"".join(array.tobytes() for array in found.values())
        capacity = place.load(server, "--clients=8", f"--duration={max(1, seconds // 20)}s")[
            "throughput"
        ]
        command("verify", server.url, "--trust", place.trust, "--export", setting.folder / "ca.pem")
        context = ssl.create_default_context(cafile=setting.folder / "ca.pem")
        texts = {
            (name, kind): request(name, *next(iter(own.items())), kind)
            for name, own in inputs.items()
            for kind in KINDS
        }

        async def send(name: str, kind: str) -> None:
            start = time.perf_counter()
            status, data = await exchange(server.url, context, texts[name, kind], kind)
            if status not in CLEAN.get(kind, {0}) or (status == 200 and data != expected[name]):
                raise ValueError(f"a {kind} request for {name} got {status}, or a wrong answer")
            outcomes[kind, status] += 1
            refusals.extend([time.perf_counter() - start] * ((kind, status) == ("good", 429)))

        async def storm() -> float:
            tasks, due = [], (start := time.perf_counter())
            while (
                due := due + chance.expovariate(OVERLOAD * capacity * 100 / KINDS["good"])
            ) < start + seconds:
                await asyncio.sleep(due - time.perf_counter())
                [kind] = chance.choices(list(KINDS), list(KINDS.values()))
                tasks.append(asyncio.create_task(send(chance.choice(list(sealed)), kind)))
            # The sender may fall behind, so the storm can last longer than was planned.
            rate = outcomes["good", 200] / (time.perf_counter() - start)
            await asyncio.gather(*tasks)
            return rate

        def quiet() -> float:
            start = time.perf_counter()
            service.infer(name := next(iter(sealed)), inputs[name])
            return 1000 * (time.perf_counter() - start)

        before, rate, after = quiet(), asyncio.run(storm()), quiet()
        peak, left = peak_of_process(server.pid), server.counts()
    most = BUDGET_MIB + ALLOWANCE_MIB + (UNOPTIMISED_MIB if setting.short else 0)
    if peak > most or left["waiting_requests"] or left["tensor_bytes"]:
        sys.exit(f"the server peaked at {peak:.1f} MiB, or still holds a request")
    hostile = sum(count for (kind, _), count in outcomes.items() if kind != "good")
    figures = {
        "answers a second at capacity": f"{capacity:.1f}",
        "answers a second in the overload": f"{rate:.1f}",
        "answers, each with the bits of the idle server's": f"{outcomes['good', 200]:,}",
        "refusals with 429": f"{outcomes['good', 429]:,}",
        "median ms to one, upload included": f"{1000 * statistics.median(refusals or [0]):.0f}",
        "malformed, oversized, stalled and abandoned requests": f"{hostile:,}",
        f"peak RSS in MiB, of the {BUDGET_MIB + ALLOWANCE_MIB} promised": f"{peak:.1f}",
        "ms for AlexNet before, and as the first request after": f"{before:.0f}, {after:.0f}",
    }
    return {"overload": [["nine models in 93 MiB", "figure"], *map(list, figures.items())]}
