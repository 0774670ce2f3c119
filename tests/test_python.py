"""The Python package."""

import sys
import threading
from pathlib import Path

import models
import numpy as np
import pytest
from models import assert_close, node, noise
from product import address, running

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
