"""The peak memory of a server."""

import numpy as np
import zoo
from measure import Setting, Tables, peak_of_process, server

import cloister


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
        with server(sealed, "32MiB") as (url, trust, pid), cloister.connect(url, trust) as service:
            for request in requests:
                service.infer(sealed.stem, request)
            rows.append([f"{name}, after {len(requests)} {what}", f"{peak_of_process(pid):.1f}"])
    return {"serving": rows}
