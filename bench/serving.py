"""The peak memory of a server."""

import numpy as np
import zoo
from measure import Setting, Tables, peak_of_process, server

import cloister


def main(setting: Setting) -> Tables:
    rows = [["`serve --memory 32MiB`", "peak RSS in MiB"]]
    for name in ("ResNet-50", "MiniLM"):
        sealed = zoo.seal(name, setting)
        inputs = zoo.inputs(cloister.Model(sealed))
        requests, what = [inputs] * setting.rounds(25), "photos"
        if name == "MiniLM":
            lengths, what = range(1, 513, 100 if setting.short else 2), "lengths of text"
            requests = [dict.fromkeys(inputs, np.ones((1, length), np.int64)) for length in lengths]
        with server(sealed, "32MiB") as (url, trust, pid), cloister.connect(url, trust) as service:
            for request in requests:
                service.infer(sealed.stem, request)
            rows.append([f"{name}, after {len(requests)} {what}", f"{peak_of_process(pid):.1f}"])
    return {"serving": rows}
