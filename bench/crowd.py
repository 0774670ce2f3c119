"""A server's peak memory with a crowd of clients, whose requests have mixed shapes."""

import asyncio
import json
import random
import re
import ssl
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from measure import MIB, Process, Setting, Tables, command, peak_of_process, site
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from overload import ALLOWANCE_MIB, UNOPTIMISED_MIB, receive

# Each budget in MiB, with a number of clients.
CASES = [(4, 300), (4, 1000), (16, 1000), (32, 300), (32, 1000), (93, 300), (93, 1000)]
SHORT_CASES = [(4, 1000), (32, 300)]
# About what the optimised program takes by itself. A short run counts CI's larger one as this.
PROGRAM_MIB = 11.5
WIDTH, LARGE_SHARE, JSON_SHARE, SMALL_ROWS = 64, 0.03, 0.3, 400
# Each model multiplies its rows by a matrix of ones with this many columns.
COLUMNS = {"narrow": 4, "square": 64, "wide": 192}


@dataclass(frozen=True)
class Request:
    head: bytes
    data: bytes | memoryview
    is_large: bool
    expected: NDArray[np.float32] | None
    """A column of the answer, if that is binary."""


def seal(folder: Path, name: str) -> Path:
    rows = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", WIDTH])
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Relu", ["h"], ["y"])],
        name,
        [rows],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(np.ones((WIDTH, COLUMNS[name]), np.float32), "w")],
    )
    path = folder / f"{name}.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    command("seal", path)
    return path.with_suffix(".sealed")


class Traffic:
    """A large request takes from a tenth of the budget to a little more than all of it."""

    def __init__(self, budget: int) -> None:
        self.budget, self.chance = budget, random.Random(0)
        self.rows = np.random.default_rng(0).integers(0, 9, (budget // 200, WIDTH)).astype("f4")
        self.sums = self.rows.sum(axis=1)
        self.texts = [json.dumps(row) for row in self.rows[:SMALL_ROWS].tolist()]

    def request(self) -> Request:
        chance = self.chance
        name, is_large = chance.choice(list(COLUMNS)), chance.random() < LARGE_SHARE
        count = chance.randint(1, SMALL_ROWS)
        if is_large:
            count = int(chance.uniform(0.1, 1.05) * self.budget / (4 * (WIDTH + COLUMNS[name])))
        entry = f'"name": "x", "datatype": "FP32", "shape": [{count}, {WIDTH}]'
        is_binary, data = is_large or chance.random() > JSON_SHARE, self.rows[:count].data.cast("B")
        if is_binary:
            entry += f', "parameters": {{"binary_data_size": {len(data)}}}'
        else:
            entry, data = f'{entry}, "data": [{",".join(self.texts[:count])}]', memoryview(b"")
        wishes = json.dumps({"binary_data_output": is_binary})
        text = f'{{"inputs": [{{{entry}}}], "parameters": {wishes}}}'
        head = (
            f"POST /v2/models/{name}/infer HTTP/1.1\r\nhost: x\r\n"
            f"inference-header-content-length: {len(text)}\r\n"
            f"content-length: {len(text) + len(data)}\r\n\r\n{text}"
        )
        return Request(head.encode(), data, is_large, self.sums[:count] if is_binary else None)


async def crowd(
    server: Process, context: ssl.SSLContext, traffic: Traffic, clients: int, seconds: float
) -> Counter[tuple[bool, int]]:
    """Counts each status, for small and for large requests."""
    host, port = server.url.split("//")[1].split(":")
    outcomes: Counter[tuple[bool, int]] = Counter()
    end = time.monotonic() + seconds

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while time.monotonic() < end:
            request = traffic.request()
            writer.write(request.head)
            for start in range(0, len(request.data), MIB):
                writer.write(request.data[start : start + MIB])
                await writer.drain()
            status, data = await receive(reader)
            if status not in (200, 429, *[413] * request.is_large):
                raise ValueError(f"a request got {status}")
            if status == 200 and request.expected is not None:
                found = np.frombuffer(data, np.float32).reshape(len(request.expected), -1)
                if not np.array_equal(found[:, -1], request.expected):
                    raise ValueError("a request got a wrong answer")
            outcomes[request.is_large, status] += 1
            await asyncio.sleep(0.2 * (status == 429))

    async def client() -> None:
        while time.monotonic() < end:
            reader, writer = await asyncio.open_connection(
                host, port, ssl=context, ssl_handshake_timeout=600
            )
            # A crowded server closes connections between their requests.
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                await converse(reader, writer)
            writer.transport.abort()

    await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), seconds + 300)
    return outcomes


def resident(pid: int, kind: str) -> float:
    """The MiB of a process's RSS that are `File`, which is code, or `Anon`."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"Rss{kind}:\s*(\d+)", status)[0]) / 1024


def main(setting: Setting) -> Tables:
    sealed, authority = [seal(setting.folder, name) for name in COLUMNS], setting.folder / "ca.pem"
    head = ["`--memory` in MiB", "clients", "answers", "large ones", "refusals with 429"]
    rows = [[*head, "peak RSS in MiB", "of it, code", "promised"]]
    with site(*sealed) as place:
        for budget, clients in SHORT_CASES if setting.short else CASES:
            with place.server(f"{budget}MiB", "--threads=2") as server:
                command("verify", server.url, "--trust", place.trust, "--export", authority)
                context, traffic = (
                    ssl.create_default_context(cafile=authority),
                    Traffic(budget * MIB),
                )
                seconds, idle = 5 if setting.short else 40, resident(server.pid, "Anon")
                found = asyncio.run(crowd(server, context, traffic, clients, seconds))
                peak, code = peak_of_process(server.pid), resident(server.pid, "File")
            excused = code + idle - PROGRAM_MIB if setting.short and UNOPTIMISED_MIB else 0
            if peak - excused > budget + ALLOWANCE_MIB:
                sys.exit(f"with {clients} clients in {budget} MiB, the peak was {peak:.1f} MiB")
            answers, refusals = (found[False, code] + found[True, code] for code in (200, 429))
            counts = [f"{n:,}" for n in (budget, clients, answers, found[True, 200], refusals)]
            rows.append([*counts, f"{peak:.1f}", f"{code:.1f}", str(budget + ALLOWANCE_MIB)])
    return {"crowd": rows}
