"""Run by `test_stock_clients.py`, with a URL, and for TLS a certificate and a token."""

import asyncio
import ssl
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

url, *secrets = sys.argv[1:]
x, y = np.load("x.npy"), np.load("y.npy")
headers = {"authorization": f"Bearer {secrets[1]}"} if secrets else {}


def request(binary):
    given = InferInput("x", list(x.shape), "FP32")
    given.set_data_from_numpy(x, binary_data=binary)
    return InferRequest("m", [given])


async def main():
    verify = ssl.create_default_context(cafile=secrets[0]) if secrets else True
    web = InferenceRESTClient(RESTConfig(protocol="v2", verify=verify))
    tls = {"use_ssl": True, "root_certificates": secrets[0]} if secrets else {}
    remote, metadata = InferenceGRPCClient(url.split("//")[1], **tls), list(headers.items())
    assert await web.is_server_live(url) and await web.is_server_ready(url)
    assert await web.is_model_ready(url, "m", headers=headers)
    assert await remote.is_server_live() and await remote.is_server_ready()
    assert await remote.is_model_ready("m", headers=metadata)
    for binary in False, True:
        for answer in (
            await web.infer(url, request(binary), "m", headers=dict(headers)),
            await remote.infer(request(binary), headers=metadata),
        ):
            np.testing.assert_allclose(answer.outputs[0].as_numpy(), y, atol=1e-4)
    await web.close()
    await remote.close()
    print("done")


asyncio.run(main())
