"""The native modules, against ONNX Runtime, LiteRT, NumPy and `cloister train`."""

import json
import os
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from language import tiny_llama
from onnx import helper, numpy_helper
from parties import NATIVES, bench
from product import ROOT, cli, flipped, refused
from texts import chat, write_lines

import cloister

FLOAT32 = 1
INVALID, ENCODING, RUNTIME, UNSUPPORTED, TOO_LARGE, NOT_FOUND = 1, 2, 5, 6, 7, 8


def natives(*files, **options):
    inputs = {f"/in/{Path(file).name}": file for file in files} | options.pop("inputs", {})
    return bench(inputs, native=NATIVES, read=["/in/", "/out/"], write_to=["/out/"], **options)


def call(module, **request):
    return f"{module} {json.dumps(request)}"


def weights(model):
    return {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}


def test_inference_gives_onnx_runtimes_answer(small):
    Path("x").write_bytes(np.load("x.npy").tobytes())
    with natives("m.onnx", "m.sealed", "m.key", "x") as job:
        for model in "/in/m.onnx", "+in/m.onnx", "/in/m.sealed":
            assert job.run(f"infer {model} in/x out/y {FLOAT32} 1 3 16 16") == [0], job.errors
            found = np.frombuffer(job.party.get("/out/y"), np.float32)
            np.testing.assert_allclose(
                found, next(iter(small.values())).ravel(), rtol=1e-4, atol=1e-6
            )
        for line, code, cause in [
            ("/in/m.onnx in/x out/y 1 1 3 16 8", INVALID, "shape"),
            ("/in/m.onnx in/x out/y 3 1 3 16 16", INVALID, "type"),
            ("/in/m.onnx in/m.key out/y 1 1 3 16 16", INVALID, "takes 3072 bytes"),
            ("/in/x in/x out/y 1 1", ENCODING, "ONNX"),
            ("/in/none in/x out/y 1 1", NOT_FOUND, "no such file"),
        ]:
            assert job.run(f"infer {line}") == [code] and cause in job.errors, job.errors


def test_inference_refuses_a_model_with_a_tail():
    cloister.seal(models.save("m.onnx", [models.node("NonZero", ["x"], ["y"])], {"x": [1]}))
    with natives("m.onnx", "m.sealed", "m.key", inputs={"/in/x": bytes(4)}) as job:
        for model in "+in/m.onnx", "/in/m.sealed":
            assert job.run(f"infer {model} in/x out/y {FLOAT32} 1") == [UNSUPPORTED]
            assert "shapes depend on values" in job.errors


def test_inference_takes_tflite():
    from ai_edge_litert.interpreter import Interpreter

    judge = Interpreter(str(model := ROOT / "fuzz/seeds/tflite/float16.tflite"))
    judge.allocate_tensors()
    (port,), result = judge.get_input_details(), judge.get_output_details()[0]
    judge.set_tensor(port["index"], x := models.noise(*port["shape"]))
    judge.invoke()
    with natives(model, inputs={"/in/x": x.tobytes()}) as job:
        assert job.run(f"infer +in/{model.name} in/x out/y 1 {' '.join(map(str, x.shape))}") == [0]
        found = np.frombuffer(job.party.get("/out/y"), np.float32)
    np.testing.assert_allclose(found, judge.get_tensor(result["index"]).ravel(), atol=1e-4)


def test_native_modules_have_only_the_programs_rights(small):
    cloister.jobs.seal("x.npy")
    beside = onnx.load("m.onnx")
    onnx.save(
        beside, "split.onnx", save_as_external_data=True, location="split.data", size_threshold=0
    )
    hidden = {f"/secret/{name}": name for name in ("m.onnx", "m.key", "x.key")}
    with natives("m.onnx", "m.sealed", "x.sealed", "split.onnx", inputs=hidden) as job:
        job.run("symlink ../secret/m.onnx out/link")
        for line in [
            "infer /secret/m.onnx in/x out/y 1 1",
            "infer /out/link in/x out/y 1 1",
            "infer /in/../secret/m.onnx in/x out/y 1 1",
            f"infer {Path('m.onnx').absolute()} in/x out/y 1 1",
            call("unseal", input={"file": "/in/x.sealed", "key": "/secret/x.key"}, output="/out/x"),
            call("average", models=[{"file": "/secret/m.onnx"}], output="/out/x"),
            call("average", models=[{"file": "/in/m.onnx"}], output="/secret/x"),
            call("train", model="/in/m.onnx", data=["/secret/m.key"], output="/out/x", settings={}),
        ]:
            assert job.run(line) == [INVALID] and "does not allow it" in job.errors, job.errors
        # The host has this file, in the instance's own folder.
        assert job.run("infer +in/split.onnx in/x out/y 1 1") == [ENCODING]
        assert "in another file" in job.errors and job.party.files("/out") == {}
    with natives("m.onnx", limits={"native_memory": "4KiB"}) as job:
        assert (
            job.run("infer /in/m.onnx in/x out/y 1 1") == [TOO_LARGE]
            and "native_memory" in job.errors
        )


def test_sealed_files_open_whole_or_not_at_all(small):
    Path("clip").write_bytes(content := os.urandom(300_000))
    Path("empty").touch()
    sealed = Path(cli("job", "seal", "clip")["sealed"])
    cloister.jobs.seal("empty")
    assert content[:16] not in sealed.read_bytes()
    Path("bad.sealed").write_bytes(flipped(sealed.read_bytes(), 250_000))
    refused(3, "integrity", "job", "unseal", "bad.sealed", "--key", "clip.key", "-o", "back")
    refused(2, "overwritten", "job", "seal", "clip", "-o", "m.sealed")
    cloister.jobs.unseal(sealed, "back")
    assert Path("back").read_bytes() == content

    files = [f"{name}.{ending}" for name in ("clip", "empty", "m") for ending in ("sealed", "key")]
    with natives(*files, "bad.sealed") as job:
        assert (
            job.run(
                *(
                    call("unseal", input=f"/in/{n}.sealed", output=f"/out/{n}")
                    for n in ("clip", "empty", "m")
                )
            )
            == [0] * 3
        )
        assert (job.party.get("/out/clip"), job.party.get("/out/empty")) == (content, b"")
        job.party.save("/out/m", "opened.onnx")
        for file, key, cause in ("bad", "clip", "integrity"), ("clip", "m", "wrong key"):
            named = {"file": f"/in/{file}.sealed", "key": f"/in/{key}.key"}
            assert job.run(call("unseal", input=named, output="/out/x")) == [RUNTIME]
            assert cause in job.errors and "/out/x" not in job.party.files()
    for name, answer in models.judge("opened.onnx", {"x": np.load("x.npy")}).items():
        np.testing.assert_allclose(answer, small[name], rtol=1e-4, atol=1e-6)


def variant(seed, change=lambda model: None):
    """A model with weights of three types, stored in both of ONNX's ways."""
    draw = np.random.default_rng(seed).normal
    stored = [
        numpy_helper.from_array(draw(size=(300, 70)).astype(np.float32), "w"),
        helper.make_tensor("b", onnx.TensorProto.FLOAT, [70], draw(size=70)),
        numpy_helper.from_array(draw(size=70).astype(np.float16), "h"),
        numpy_helper.from_array(np.array([-1, 7, 10]), "shape"),
        numpy_helper.from_array(np.array(seed), "batches seen"),
    ]
    nodes = [
        helper.make_node("Gemm", ["x", "w", "b"], ["sum"], f"named by {seed}"),
        helper.make_node("Cast", ["h"], ["wide"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", ["sum", "wide"], ["flat"], doc_string="a secret path"),
        helper.make_node("Reshape", ["flat", "shape"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(n, FLOAT32, s)
        for n, s in (("x", [1, 300]), ("y", [1, 7, 10]))
    )
    graph = helper.make_graph(nodes, "g", [x], [y], stored)
    change(
        model := helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    )
    onnx.save(model, f"{seed}.onnx")
    return f"{seed}.onnx"


def average(shares, output="/out/mean"):
    return call(
        "average",
        models=[{"file": f"/in/{file}", "weight": w} for file, w in shares.items()],
        output=output,
    )


def test_averaging_matches_numpy():
    shares = {variant(0): 2000, variant(1): 0.5, variant(2): 800}
    with natives(*shares) as job:
        assert job.run(average(shares)) == [0], job.errors
        job.party.save("/out/mean", "mean.onnx")
    onnx.checker.check_model(mean := onnx.load("mean.onnx"), full_check=True)
    assert b"secret" not in Path("mean.onnx").read_bytes() and set(weights(mean)) == {
        "w",
        "b",
        "h",
        "shape",
    }
    for name, found in weights(mean).items():
        each = np.array([weights(onnx.load(file))[name] for file in shares], np.float64)
        expected = np.average(each, axis=0, weights=[*shares.values()])
        np.testing.assert_array_equal(
            found, (expected.round() if name == "shape" else expected).astype(found.dtype)
        )
    assert models.judge("mean.onnx", {"x": models.noise(1, 300)})["y"].shape == (1, 7, 10)


def test_averaging_refuses_graphs_that_differ():
    def stored(position, array, name):
        return lambda model: model.graph.initializer[position].CopyFrom(
            numpy_helper.from_array(array, name)
        )

    changes = {
        '"Add", differs': lambda model: setattr(model.graph.node[2], "op_type", "Add"),
        '"Gemm", differs': lambda model: model.graph.node[0].attribute.append(
            helper.make_attribute("alpha", 2.0)
        ),
        "3 nodes": lambda model: model.graph.node.pop(),
        "another version": lambda model: setattr(model.opset_import[0], "version", 18),
        "other inputs": lambda model: setattr(
            model.graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 2
        ),
        "another type or shape": stored(0, np.zeros((70, 300), np.float32), "w"),
        "other whole numbers": stored(3, np.array([-1, 10, 7]), "shape"),
        "not finite": stored(1, np.full(70, np.nan, np.float32), "b"),
    }
    files = {
        cause: variant(seed, change) for seed, (cause, change) in enumerate(changes.items(), 1)
    }
    with natives(variant(0), *files.values()) as job:
        for cause, file in files.items():
            assert job.run(average({"0.onnx": 1, file: 1})) == [ENCODING]
            assert cause in job.errors and file in job.errors and job.party.files("/out") == {}
        for shares in {}, {"0.onnx": 0}, {"0.onnx": 2, "1.onnx": -1}:
            assert job.run(average(shares)) != [0] and "weights from 0 up" in job.errors


@pytest.fixture
def data():
    import joint

    joint.network(Path("net.onnx"))
    random = np.random.default_rng(0)
    x, y = random.integers(0, 256, (100, 1, 28, 28), np.uint8), np.sort(random.integers(0, 10, 100))
    for name, own in {"all": slice(100), "a": slice(37), "b": slice(37, 100)}.items():
        np.savez(f"{name}.npz", x=x[own], y=y[own])
        cloister.seal_data(f"{name}.npz", scale=1 / 255)
    np.savez("raw.npz", x=x, y=y)
    cloister.seal_data("raw.npz")
    np.savez("other.npz", x=x.astype(np.float32), y=y)
    cloister.seal_data("other.npz")
    return [
        "net.onnx",
        *(f"{name}.{end}" for name in ("a", "b", "other", "raw") for end in ("sealed", "key")),
    ]


def train(*sets, **settings):
    sealed = [f"/in/{name}.sealed" for name in sets]
    return call(
        "train",
        model="/in/net.onnx",
        data=sealed,
        output="/out/net",
        log="/out/log",
        settings=settings,
    )


def test_training_on_two_owners_data_gives_the_bits_of_one_local_run(data):
    settings = {"steps": 12, "batch": 16, "seed": 5}
    cloister.train("net.onnx", "all.sealed", state="state", output="local.sealed", **settings)
    cli("unseal", "local.sealed", "-o", "local.onnx")
    with natives(*data) as job:
        assert job.run(train("a", "b", steps=12, batch=16, seed=5)) == [0], job.errors
        assert job.party.get("/out/net") == Path("local.onnx").read_bytes()
        assert [json.loads(line)["step"] for line in job.party.get("/out/log").splitlines()] == [
            *range(1, 13)
        ]


def test_a_job_augments_and_trains_for_longer(data):
    settings = {"batch": 8, "optimizer": "adamw", "augment": ["crop", "flip"], "clip": 0.5}
    settings |= {"accumulate": 2}
    cloister.train("net.onnx", "all.sealed", state="s", output="l.sealed", steps=7, **settings)
    cli("unseal", "l.sealed", "-o", "local.onnx")

    def part(steps, sets="ab", **files):
        sealed = [f"/in/{name}.sealed" for name in sets]
        files |= {"model": "/in/net.onnx", "output": f"/out/{steps}", "log": f"/out/{steps}.log"}
        return call("train", data=sealed, **files, settings=settings | {"steps": steps})

    state = "/out/state.sealed"
    with natives(*data) as job:
        calls = part(3, checkpoint=state), part(7, resume=state), part(8, "aa", resume=state)
        assert job.run(*calls) == [0, 0, INVALID]
        assert "is of a run with other data" in job.errors
        assert job.party.get("/out/7") == Path("local.onnx").read_bytes()
        assert len(job.party.get("/out/7.log").splitlines()) == 4


def test_a_language_model_is_tuned_and_sealed_under_a_new_key():
    model = cloister.seal(tiny_llama("m"))
    data = cloister.seal_data(write_lines([chat("hello", "the cat")]), model=model)
    settings = {"steps": 2, "batch": 1, "lora": 2}
    local = cloister.train(model, data, state="state", output="local.sealed", **settings)
    request = {"model": "/in/m.sealed", "data": ["/in/d.sealed"], "settings": settings}
    with natives("m.sealed", "m.key", "d.sealed", "d.key") as job:
        assert job.run(call("train", **request, output="/out/t.onnx")) == [INVALID]
        assert "end `output` in .sealed" in job.errors
        assert job.run(call("train", **request, output="/out/t.sealed")) == [0], job.errors
        for name in "t.sealed", "t.key":
            Path(name).write_bytes(job.party.get(f"/out/{name}"))
    folders = [
        cloister.unseal(it, it.stem, adapter=True) for it in (local.sealed, Path("t.sealed"))
    ]
    expected, found = [(it / "adapter_model.safetensors").read_bytes() for it in folders]
    assert found == expected


def test_training_is_refused_or_stopped_cleanly(data):
    with natives(*data, limits={"cpu": "2s"}) as job:
        for line, cause in [
            (train("a", "other"), "seal both alike"),
            (train("raw"), "the data with --scale"),
            (train(), "at least one"),
            (train("a", rate=1), "unknown field `rate`"),
            (train("a", lr=1e30), "not finite"),
        ]:
            assert job.run(line) != [0] and cause in job.errors, job.errors
        job.run(train("a", steps=10**9))
        assert job.exit.outcome == "out-of-time" and job.party.files("/out") == {}
    with natives(*data, limits={"native_memory": "256KiB"}) as job:
        assert job.run(train("a")) == [TOO_LARGE] and "`native_memory` is 256 KiB" in job.errors
