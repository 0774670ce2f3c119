"""ONNX's own operator cases: each gives the right answer, or is refused by name."""

import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import judge
from onnx import numpy_helper
from product import CACHE

import cloister

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

LAST_WITH_FILES = "1.19.1"


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def generated():
    """Those of the installed onnx, up to the current opset."""
    from onnx.backend.test.case.node import collect_testcases

    for case in collect_testcases():
        inputs, outputs = case.data_sets[0]
        yield case.name, case.model, list(map(plain, inputs)), list(map(plain, outputs))


def shipped():
    """Those that an older wheel has as files, with older opsets."""
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", CACHE]
    subprocess.run([*download, f"onnx=={LAST_WITH_FILES}"], check=True)
    wheel = zipfile.ZipFile(next(CACHE.glob(f"onnx-{LAST_WITH_FILES}-*.whl")))

    def tensors(folder, kind, ports):
        for number, port in enumerate(ports):
            data = wheel.read(f"{folder}/test_data_set_0/{kind}_{number}.pb")
            is_tensor = port.type.HasField("tensor_type")
            yield plain(onnx.load_tensor_from_string(data)) if is_tensor else None

    for name in wheel.namelist():
        if name.startswith("onnx/backend/test/data/node/") and name.endswith("/model.onnx"):
            folder, model = Path(name).parent, onnx.load_from_string(wheel.read(name))
            inputs = list(tensors(folder, "input", model.graph.input))
            yield folder.name, model, inputs, list(tensors(folder, "output", model.graph.output))


def agree(found, expected):
    for ours, theirs in zip(found.values(), expected, strict=True):
        name = theirs.dtype.name
        if ours.shape != theirs.shape or ours.dtype.name != name.replace("bfloat16", "float32"):
            return False
        rtol, atol = {"float16": (4e-3, 1e-3), "bfloat16": (3e-2, 1e-2)}.get(name, (1e-3, 1e-6))
        if "float" not in name:
            same = np.array_equal(ours, theirs)
        else:
            same = np.allclose(ours, theirs.astype(float), rtol, atol, equal_nan=True)
        if not same:
            return False
    return True


def outcome(model, inputs, expected):
    onnx.save(model, "m.onnx")
    try:
        found = cloister.Model(cloister.seal("m.onnx")).run(inputs)
    except cloister.InputError as error:
        graph = model.graph
        inner = [n for node in graph.node for value in node.attribute for n in value.g.node]
        names = [node.op_type for node in [*graph.node, *inner]]
        names += [f'"{port.name}"' for port in [*graph.input, *graph.initializer]]
        assert any(name in str(error) for name in [*names, "opset", "weight"]), error
        return "refused", str(error)
    if agree(found, expected):
        return "passed", ""
    try:
        peer_is_right = agree(judge("m.onnx", inputs), expected)
    except Exception:
        # It cannot run the case at all, which excuses no wrong answer of ours.
        peer_is_right = True
    return "wrong" if peer_is_right else "ONNX Runtime is wrong too", ""


def with_constants(model, inputs):
    """The same case with all but its first input as weights, as real models have their shapes."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    first, *rest = inputs
    model.graph.initializer.extend(numpy_helper.from_array(inputs[name], name) for name in rest)
    return model, {first: inputs[first]}


@pytest.mark.parametrize("source", [generated, shipped])
def test_operator_cases(source):
    as_given, as_weights, wrong = Counter(), Counter(), []
    for name, model, values, expected in source():
        inputs = {port.name: value for port, value in zip(model.graph.input, values, strict=True)}
        attempts = [(as_given, (model, inputs))]
        if len(inputs) > 1 and all(isinstance(value, np.ndarray) for value in values):
            attempts.append((as_weights, with_constants(model, inputs)))
        for tally, case in attempts:
            result, reason = outcome(*case, expected)
            tally[result] += 1
            if result != "passed":
                print(result, name, "as given" if tally is as_given else "as weights", repr(reason))
            if result == "wrong":
                wrong.append(name)
    print(f"as given: {dict(as_given)}; with weights for inputs: {dict(as_weights)}")
    assert not wrong
    assert as_given["passed"] >= 650
