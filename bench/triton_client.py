"""Triton's client, in the stock clients' environment. Prints one figure.

`http COUNT` or `grpc COUNT`: the mean seconds of a request, one after another.
`saturate SECONDS`: answers a second over gRPC, with eight requests under way.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gevent.ssl
import numpy as np
import tritonclient.grpc
import tritonclient.http

CALLERS = 8


def main(url: str, folder: str, model: str, task: str, amount: str) -> float:
    address, certificate = url.split("//")[1], f"{folder}/service.pem"
    module = tritonclient.http if task == "http" else tritonclient.grpc
    context = gevent.ssl.create_default_context(cafile=certificate)
    tls = (
        {"ssl_context_factory": lambda: context}
        if task == "http"
        else {"root_certificates": certificate}
    )
    client = module.InferenceServerClient(address, ssl=True, **tls)
    inputs = [
        module.InferInput(name, list(array.shape), "FP32").set_data_from_numpy(array)
        for name, array in np.load(f"{folder}/inputs.npz").items()
    ]
    client.infer(model, inputs)
    start = time.perf_counter()
    if task != "saturate":
        for _ in range(int(amount)):
            client.infer(model, inputs)
        return (time.perf_counter() - start) / int(amount)

    def call(_: int) -> int:
        count = 0
        while time.perf_counter() - start < int(amount):
            client.infer(model, inputs)
            count += 1
        return count

    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(pool.map(call, range(CALLERS))) / (time.perf_counter() - start)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
