"""Whole jobs: starting a function, the video, and a product beside homomorphic encryption."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import clips
import guests
import numpy as np
import solo
import video
from measure import Setting, Tables, alternate, milliseconds, peak_of_process, ratio, role

import cloister


def start(setting: Setting) -> Tables:
    folder = setting.folder
    guests.build(module := folder / "solo.wasm", solo.GUESTS / "kernels.c")
    (function := folder / "solo.toml").write_text(solo.terms(module, ["product"], {}))
    key, seconds = cloister.jobs.identity(identity := folder / "me.identity"), []
    with role(
        "functions", "serve", "--registry", folder / "registry", "--publisher", key
    ) as served:
        client = cloister.functions.Client(served.url, identity)
        client.register(function)
        for _ in range(setting.rounds(200)):
            began = time.perf_counter()
            started = client.start(
                function,
                {"me": "me"},
                trust=guests.HERE / "trust.toml",
                output=folder / "policy.toml",
            )
            seconds.append(time.perf_counter() - began)
            (child,) = Path(f"/proc/{served.pid}/task/{served.pid}/children").read_text().split()
            peak = peak_of_process(int(child))
            client.stop(started)
    times = [f"{1000 * each:.1f}" for each in np.quantile(seconds, [0.5, 0.99, 1])]
    return {
        "start": [
            ["median, ms", "p99", "slowest", "an idle instance's RSS, MiB"],
            [*times, f"{peak:.1f}"],
        ]
    }


def frames(setting: Setting) -> Tables:
    folder, count = setting.folder, 4 if setting.short else 240
    clips.film(clip := folder / "clip.h264", count, height=1080)
    function = video.package(
        folder, video.MODELS / "yolo-fastest-1.1.cfg", video.MODELS / "coco.names"
    )
    boxes, stages = video.detect(folder, function, clip)
    assert len(boxes) == count
    stages["all"] = sum(stages.values())
    rows = [
        [name, f"{seconds:.2f}", f"{1000 * seconds / count:.1f}"]
        for name, seconds in stages.items()
    ]
    return {"video": [["stage", "seconds", "ms for each frame"], *rows]}


def homomorphic(setting: Setting) -> Tables:
    import tenseal

    guests.build(module := setting.folder / "kernels.wasm", solo.GUESTS / "kernels.c")
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 60], n_threads=1
    )
    context.global_scale = 2**40
    rows = [["side of the matrices; times in ms", "job", "TenSEAL", "TenSEAL over the job"]]
    for side in [4] if setting.short else [4, 16, 64]:
        a, b = pair = np.random.default_rng(0).uniform(-1, 1, (2, side, side)).astype(np.float32)
        (given := setting.folder / "given").write_bytes(pair.tobytes())
        runs = {
            "job": partial(in_a_job, module, given, a @ b),
            "TenSEAL": partial(encrypted, context, a, b),
        }
        own, theirs = alternate(runs, setting.rounds(5)).values()
        rows.append(
            [str(side), milliseconds(own), milliseconds(theirs), f"{ratio(theirs, own):.1f}"]
        )
    return {"homomorphic": rows}


def in_a_job(module: Path, given: Path, expected: Any) -> None:
    with solo.job(module, str(len(expected)), "/given", files={"/given": given}) as job:
        job.seconds()
        assert np.allclose(np.frombuffer(job.printed(), np.float32), expected.ravel(), atol=1e-3)


def encrypted(context: Any, a: Any, b: Any) -> None:
    """Both are secret. It is a sum of outer products, each in the slots of one ciphertext."""
    import tenseal

    side, vector = len(a), partial(tenseal.ckks_vector, context)
    terms = [vector(np.repeat(a[:, k], side)) * vector(np.tile(b[k], side)) for k in range(side)]
    assert np.allclose(sum(terms[1:], terms[0]).decrypt(), (a @ b).ravel(), atol=1e-3)
