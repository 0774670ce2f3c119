"""The Python package."""

import asyncio
import sys
import threading
from pathlib import Path

import models
import numpy as np
import pytest
from models import assert_close, node, noise
from PIL import Image
from product import HOSTING, address, cli, eventually, free_port, gauges, running

import cloister


def test_seal_and_run(small):
    sealed = cloister.seal(Path("m.onnx"), labels="labels.txt")
    assert sealed == Path("m.sealed")
    model = cloister.Model(sealed, memory="16MiB", threads=1)
    assert model.metadata.inputs == (cloister.TensorInfo("x", "float32", (1, 3, 16, 16)),)
    assert model.metadata.labels[9] == "secret label 9"
    first = model.run({"x": np.load("x.npy")})
    model.run({"x": noise(1, 3, 16, 16, seed=5)})
    assert_close(first, small)
    assert first["y"].flags.writeable and first["y"].flags.aligned


def test_arrays_as_people_have_them(small):
    model, x = cloister.Model("m.sealed"), np.load("x.npy")
    strided = np.repeat(x, 2, axis=3)[..., ::2]
    for given in np.asfortranarray(x), x.astype(">f4"), x.astype(float), strided, x.tolist():
        assert_close(model.run({"x": given}), small)


@pytest.mark.parametrize(
    ("dtype", "fitting", "beyond"),
    [
        ("float32", [3.4e38, -np.inf, np.nan], [1e39, -1e39]),
        ("float16", [65504.0, np.inf, 1e-30], [70000.0]),
        ("uint8", [0, 255, True], [300, -1]),
        ("int64", [2**63 - 1, -(2**63), 0], [2**63]),
    ],
)
def test_a_number_that_does_not_fit_is_refused(dtype, fitting, beyond):
    expected = np.array(fitting, dtype)
    path = models.save("m.onnx", [node("Identity", ["x"], ["y"])], {"x": (dtype, [3])})
    model = cloister.Model(cloister.seal(path))
    np.testing.assert_array_equal(model.run({"x": fitting})["y"], expected)
    for value in beyond:
        with pytest.raises(cloister.InputError, match=f"out of range for {dtype}"):
            model.run({"x": [value] * 3})
    for wrong in [1, [2], 3], [[1, 2], [3]], [10**400] * 3:
        with pytest.raises(cloister.InputError):
            model.run({"x": wrong})


def test_a_call_can_name_how_to_prepare_a_photo(small):
    Image.fromarray((noise(20, 24, 3) * 40 + 128).astype(np.uint8)).save("p.png")
    named = cloister.Model(cloister.seal("m.onnx", "named.sealed", preprocess="imagenet"))
    expected, plain = named.run({"x": "p.png"}), cloister.Model("m.sealed")
    with pytest.raises(cloister.InputError, match="how to prepare a photo"):
        plain.run({"x": "p.png"})
    assert_close(plain.run({"x": "p.png"}, preprocess="imagenet"), expected)
    with cloister.dev("m.onnx") as dev, dev.connect() as service:
        assert_close(service.infer("m", {"x": "p.png"}, preprocess="imagenet"), expected)


def test_outputs_come_in_graph_order_and_shapes_may_vary():
    nodes = [node("Relu", ["x"], ["a"]), node("Neg", ["x"], ["z"])]
    path = models.save("m.onnx", nodes, {"x": ["n", 2]}, outputs=["z", "x", "a"])
    model = cloister.Model(cloister.seal(path, dims={"n": 5}))
    for rows in 5, 0, 1:
        assert_close(model.run({"x": noise(rows, 2)}), models.judge(path, {"x": noise(rows, 2)}))
    with pytest.raises(cloister.InputError, match="at most 5"):
        model.run({"x": noise(6, 2)})


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: cloister.seal("absent.onnx"), "absent.onnx"),
        (lambda: cloister.seal("m.onnx", dims={"n": 2}), "no dynamic dimension"),
        (lambda: cloister.seal("m.onnx", dims={"n": -2}), "positive"),
        (lambda: cloister.seal("m.onnx", cipher="rot13"), "unknown cipher"),
        (lambda: cloister.Model("m.onnx"), "cloister seal"),
        (lambda: cloister.Model("m.sealed", memory="plenty"), "not a size"),
        (lambda: cloister.Model("m.sealed", threads=0), "positive"),
        (lambda: cloister.Model("m.sealed").run(noise(1, 3, 16, 16)), "dict"),
        (lambda: cloister.Model("m.sealed").run({}), "missing"),
        (lambda: cloister.Model("m.sealed").run({"z": noise(1)}), 'no input "z"'),
        (lambda: cloister.Model("m.sealed").run({"x": None}), "wrong type"),
        (lambda: cloister.Model("m.sealed").run({"x": [[1], [1, 2]]}), "not an array"),
        (lambda: cloister.connect("https://127.0.0.1:1"), "cloister init"),
        (lambda: cloister.connect("not a url"), "not a URL"),
    ],
)
def test_mistakes_are_input_errors(small, mistake, cause):
    with pytest.raises(cloister.InputError, match=cause) as caught:
        mistake()
    assert isinstance(caught.value, cloister.Error)


def test_connect_warns_and_outlives_a_restart(small, site):
    site.deploy("m.sealed")
    flags = ["serve", *site.flags(), "--platform", "simulated", "--listen"]
    with running(*flags, "127.0.0.1:0") as server:
        with pytest.warns(cloister.SimulationWarning):
            service = cloister.connect(server["url"], trust="trust.toml")
        assert (service.id, service.models) == (site.service, ("m",))
        assert service.metadata("m") == cloister.Model("m.sealed").metadata
        assert_close(service.infer("m", {"x": np.load("x.npy")}), small)
    with running(*flags, f"127.0.0.1:{address(server['url'])[1]}"), service:
        assert_close(service.infer("m", {"x": np.load("x.npy")}), small)
        with pytest.raises(cloister.InputError, match="no such model"):
            service.infer("other", {})
    with pytest.raises(cloister.NetworkError, match="closed"):
        service.metadata("m")


def test_the_gil_is_released(small, site):
    """With switching all but off, the other thread runs only if a call lets go of the GIL."""
    site.deploy("m.sealed")
    url, inputs = site.serve(), {"x": np.load("x.npy")}
    model, service = cloister.Model("m.sealed"), cloister.connect(url)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        for work in (
            lambda: cloister.seal("m.onnx", "n.sealed"),
            lambda: cloister.Model("m.sealed"),
            lambda: model.run(inputs),
            lambda: cloister.connect(url),
            lambda: service.infer("m", inputs),
        ):
            go, ran = threading.Event(), threading.Event()
            other = threading.Thread(target=lambda go=go, ran=ran: (go.wait(), ran.set()))
            other.start()
            go.set()
            released = any(work() and ran.is_set() for _ in range(1000))
            other.join()
            assert released
    finally:
        sys.setswitchinterval(interval)


def test_dev_runs_for_a_block(small):
    with (
        cloister.dev("m.onnx", memory="1MiB", labels="labels.txt") as dev,
        dev.connect() as service,
    ):
        models.assert_close(service.infer("m", {"x": "x.npy"}), small)
        assert service.metadata("m").labels[1] == "secret label 1" and dev.certificate.exists()
    assert not dev.trust.exists()
    with (
        pytest.raises(cloister.BudgetError, match="does not fit"),
        cloister.dev("m.onnx", memory=1000),
    ):
        pass


def test_deploy_and_failover(small, site):
    deployed = cloister.deploy("svc", "m.sealed", names=["models.example"], certificate_age=3600)
    assert (
        cli("services", "show", "svc").items()
        >= {
            "service": deployed.service,
            "version": deployed.version,
            "certificate_age": 3600,
        }.items()
    )
    with pytest.raises(cloister.InputError, match="no key"):
        cloister.deploy("svc", "m.sealed", key="missing.key")
    site.service, away = deployed.service, f"127.0.0.1:{free_port()}"
    with running("serve", *HOSTING, *site.flags()) as last:
        with running("serve", *HOSTING, *site.flags()) as first:
            service = cloister.connect([away, site.keys, first["url"], last["url"]])
            models.assert_close(service.infer("m", {"x": "x.npy"}), small)
        models.assert_close(service.infer("m", {"x": "x.npy"}), small)
        cli("infer", f"{away},{last['url']}", "--input", "x.npy")
    with pytest.raises(cloister.Error, match="all 4 addresses"):
        service.infer("m", {"x": "x.npy"})


def test_asyncio_calls_overlap_and_a_cancelled_one_leaves_the_server(small):
    weights = {"w": models.noise(64, 64, 3, 3) / 30}
    layers = [models.node("Conv", [f"x{n}", "w"], [f"x{n + 1}"], pads=[1] * 4) for n in range(150)]
    models.save("long.onnx", layers, {"x0": [1, 64, 256, 256]}, weights, outputs=["x150"])
    inputs = [{"x": models.noise(1, 3, 16, 16, seed=seed)} for seed in range(20)]

    async def main(dev):
        async with await cloister.aio.connect(dev.url, dev.trust) as service:
            long = asyncio.create_task(
                service.infer("long", {"x0": np.zeros((1, 64, 256, 256), np.float32)})
            )
            await asyncio.to_thread(eventually, lambda: gauges(dev.metrics)["running_requests"])
            assert (await service.metadata("m")).name == "m"
            long.cancel()
            return await asyncio.gather(*(service.infer("m", each) for each in inputs))

    with cloister.dev("m.onnx", "long.onnx") as dev:
        for found, each in zip(asyncio.run(main(dev)), inputs, strict=True):
            models.assert_close(found, models.judge("m.onnx", each))
        assert gauges(dev.metrics, model="long", outcome="abandoned")["requests_total"] == 1
