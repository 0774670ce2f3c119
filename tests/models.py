"""Small ONNX models, and ONNX Runtime as the judge of their answers."""

import importlib.metadata

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

node = helper.make_node


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def save(path, nodes, inputs, weights=None, outputs=("y",), opset=17, **fields):
    """`inputs` maps each name to a shape of floats, or to a NumPy type and a shape."""

    def info(name, spec):
        dtype, shape = spec if isinstance(spec, tuple) else (np.float32, spec)
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return helper.make_tensor_value_info(name, element, shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [info(*item) for item in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()],
    )
    fields = {"opset_imports": [helper.make_opsetid("", opset)], "ir_version": 10, **fields}
    onnx.save(helper.make_model(graph, **fields), path)
    return path


def small_weights(seed):
    shapes = {"stem": (24, 3, 3, 3), "body": (96, 24, 5, 5), "head": (10, 96), "shift": (10,)}
    return {f"secret_{k}": noise(*shape, seed=seed) / 8 for k, shape in shapes.items()}


def small(path, seed=1, shape=(1, 3, 16, 16)):
    """A classifier of ten classes, whose largest layer takes four chunks."""
    nodes = [
        node("Conv", ["x", "secret_stem"], ["a"], "secret_node", pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "secret_body"], ["c"], "body", strides=[2, 2]),
        node("GlobalAveragePool", ["c"], ["d"]),
        node("Flatten", ["d"], ["e"]),
        node("Gemm", ["e", "secret_head", "secret_shift"], ["y"], transB=1),
    ]
    return save(path, nodes, {"x": list(shape)}, small_weights(seed))


def judge(path, inputs, optimized=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_close(found, expected, tolerance=1e-4):
    """Each output is within `tolerance` of the largest expected value."""
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape), name
        difference = np.abs(found[name].astype(float) - wanted.astype(float)).max(initial=0)
        assert difference <= tolerance * np.abs(wanted.astype(float)).max(initial=0), name


def photo(name):
    """One of scikit-image's freely licensed photos."""
    return importlib.metadata.distribution("scikit-image").locate_file(f"skimage/data/{name}.png")


def cosine(a, b):
    a, b = np.ravel(a).astype(float), np.ravel(b).astype(float)
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)
