"""The unprotected engines, each on one thread with the plaintext model and all that it wants."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
Run = Callable[[], list[NDArray[Any]]]

RUNTIME, OPENVINO, LITERT = "ONNX Runtime", "OpenVINO", "LiteRT"
PACKAGES = {RUNTIME: "onnxruntime", OPENVINO: "openvino", LITERT: "ai-edge-litert"}

# Without this package, OpenVINO reports nothing to its makers.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def versions() -> str:
    return ", ".join(f"{name} {version(package)}" for name, package in PACKAGES.items())


def session(model: Path, batch: int = 1, threads: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.add_free_dimension_override_by_name("batch", batch)
    return onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])


def runtime(model: Path, inputs: Arrays) -> Run:
    return partial(session(model, len(next(iter(inputs.values())))).run, None, inputs)


def openvino(model: Path, inputs: Arrays) -> Run:
    from openvino import Core

    core = Core()
    graph = core.read_model(model)
    graph.reshape({name: list(array.shape) for name, array in inputs.items()})
    # Pinning would bind this process, and so the others, to one core.
    options = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
    compiled = core.compile_model(graph, "CPU", {**options, "INFERENCE_PRECISION_HINT": "f32"})
    request = compiled.create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True).values())


def litert(model: Path, inputs: Arrays, reference: bool = False) -> Run:
    """With XNNPACK, or with its reference kernels."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
    interpreter = Interpreter(str(model), num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    [source], [result] = interpreter.get_input_details(), interpreter.get_output_details()

    def run() -> list[NDArray[Any]]:
        interpreter.set_tensor(source["index"], inputs[source["name"]])
        interpreter.invoke()
        return [interpreter.get_tensor(result["index"])]

    return run
