"""One model in a server: its peak memory, what serving adds to a run, and its throughput."""

import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import peers
import zoo
from measure import MODELS, Setting, Tables, alternate, command, peak_of_process, ratio, site

import cloister

CORES = 2


def main(setting: Setting) -> Tables:
    rows = [["`serve --memory 32MiB`", "peak RSS in MiB"]]
    for name in ("ResNet-50", "MiniLM", "DenseNet-201")[: 2 if setting.short else 3]:
        sealed = zoo.seal(name, setting)
        inputs = zoo.inputs(cloister.Model(sealed))
        requests, what = [inputs] * setting.rounds(25), "photos"
        if name == "MiniLM":
            lengths, what = range(1, 513, 100 if setting.short else 2), "lengths of text"
            requests = [dict.fromkeys(inputs, np.ones((1, length), np.int64)) for length in lengths]
        if name == "DenseNet-201":
            model, what = cloister.Model(sealed), "batches of 1 to 3"
            requests = [zoo.inputs(model, 1 + number % 3) for number in range(12)]
        with (
            site(sealed) as place,
            place.server("32MiB") as server,
            cloister.connect(server.url, place.trust) as service,
        ):
            for request in requests:
                service.infer(sealed.stem, request)
            rows.append(
                [f"{name}, after {len(requests)} {what}", f"{peak_of_process(server.pid):.1f}"]
            )
    return {"serving": rows}


def with_triton(server: str, trust: Path, name: str, inputs: peers.Arrays, *task: object) -> float:
    folder = trust.parent
    command("verify", server, "--trust", trust, "--export", folder / "service.pem")
    np.savez(folder / "inputs.npz", allow_pickle=False, **inputs)
    line = [
        MODELS.parent / "clients/bin/python",
        "-I",
        Path(__file__).with_name("triton_client.py"),
        server,
        folder,
        name,
        *task,
    ]
    return float(subprocess.check_output(list(map(str, line))))


def sealed_mean(setting: Setting) -> Path:
    """A model that only averages its photo, so that the run's own drift does not hide the rest."""
    tensor = partial(onnx.helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    node = onnx.helper.make_node("ReduceMean", ["x"], ["y"], axes=[2, 3])
    graph = onnx.helper.make_graph(
        [node], "mean", [tensor("x", shape=[1, 3, 224, 224])], [tensor("y", shape=[1, 3, 1, 1])]
    )
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]),
        setting.folder / "mean.onnx",
    )
    return cloister.seal(setting.folder / "mean.onnx")


def overhead(setting: Setting) -> Tables:
    sealed, count = sealed_mean(setting), setting.rounds(2000)
    inputs = zoo.inputs(cloister.Model(sealed))
    rows = [
        [
            "ms for a request of 602 KB",
            "round trip",
            "inference",
            "the server's TLS and socket",
            "protocol, and waiting for bytes",
            "the client's own",
            "added in all",
        ]
    ]
    with (
        site(sealed) as place,
        place.server("93MiB") as server,
        cloister.connect(server.url, place.trust) as service,
    ):

        def own() -> float:
            return statistics.mean(
                alternate({"": partial(service.infer, "mean", inputs)}, count)[""]
            )

        clients = {"`cloister.connect`": own} | {
            f"`tritonclient.{form}`": partial(
                with_triton, server.url, place.trust, "mean", inputs, form, count
            )
            for form in ("http", "grpc")
        }
        for name, client in clients.items():
            before, whole, after = server.counts(), client(), server.counts()
            requests = after["requests_total"] - before["requests_total"]
            keys = "run_seconds_total", "tls_seconds_total", "request_seconds_sum"
            run, tls, inside = ((after[key] - before[key]) / requests for key in keys)
            parts = whole, run, tls, inside - run - tls, whole - inside, whole - run
            rows.append([name, *(f"{1000 * part:.2f}" for part in parts)])
    return {"overhead": rows}


def resnet(setting: Setting) -> Tables:
    sealed, seconds = zoo.seal("ResNet-50", setting), 1 if setting.short else 6
    inputs, starts = zoo.inputs(cloister.Model(sealed)), []
    alone, together = (
        peers.session(zoo.path("ResNet-50")),
        peers.session(zoo.path("ResNet-50"), threads=CORES),
    )

    def runtime(session: Any, callers: int) -> float:
        def call(_: int) -> float:
            start, count = time.perf_counter(), 0
            while time.perf_counter() - start < seconds:
                count += len(session.run(None, inputs))
            return count / (time.perf_counter() - start)

        with ThreadPoolExecutor(callers) as pool:
            return sum(pool.map(call, range(callers)))

    with site(sealed) as place:
        for _ in range(setting.rounds(15)):
            start = time.perf_counter()
            with (
                place.server("93MiB", "--threads", CORES) as server,
                cloister.connect(server.url, place.trust) as service,
            ):
                found = service.infer(sealed.stem, inputs)
                starts.append(time.perf_counter() - start)
            zoo.check("ResNet-50", found, alone.run(None, inputs))
        with place.server("93MiB", "--threads", CORES) as server:
            contenders = {
                "Cloister in 93 MiB, over gRPC and TLS": partial(
                    with_triton, server.url, place.trust, sealed.stem, inputs, "saturate", seconds
                ),
                "ONNX Runtime, a caller on each core": partial(runtime, alone, CORES),
                "ONNX Runtime, one caller on both cores": partial(runtime, together, 1),
            }
            rates: dict[str, list[float]] = {name: [] for name in contenders}
            for number in range(1 if setting.short else 6):
                for name in (2 * list(contenders))[number % 3 :][:3]:
                    rates[name].append(contenders[name]())
            peak = peak_of_process(server.pid)
    ours, *theirs = rates.values()
    rows = [["ResNet-50 on two cores", "figure"]]
    rows += [
        [f"answers a second: {name}", f"{statistics.median(rate):.1f}"]
        for name, rate in rates.items()
    ]
    rows.append(
        [
            "Cloister's over the faster of the two",
            f"**{ratio(ours, max(theirs, key=statistics.median)):.2f}**",
        ]
    )
    rows.append(["peak RSS in MiB", f"{peak:.1f}"])
    rows.append(
        [
            "ms from starting a server to its first answer, attestation included",
            f"{1000 * statistics.median(starts):.0f}",
        ]
    )
    return {"saturation": rows}
