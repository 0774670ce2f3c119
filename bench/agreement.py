"""How near int8 MiniLM's outputs are to ONNX Runtime's, and to the float model's."""

import statistics

import numpy as np
import onnxruntime
import zoo
from measure import Setting, Tables
from peers import session

import cloister


def main(setting: Setting) -> Tables:
    path, options = zoo.path("int8 MiniLM"), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = cloister.Model(zoo.seal("int8 MiniLM", setting))
    others = session(path), onnxruntime.InferenceSession(path, options), session(zoo.path("MiniLM"))
    cosines: dict[str, list[float]] = {}
    for part in range(setting.rounds(15)):
        inputs = zoo.inputs(model, part=part)
        [ours] = model.run(inputs).values()
        theirs, unoptimised, floats = (other.run(None, inputs)[0] for other in others)
        for name, pair in {
            "Cloister and ONNX Runtime": (ours, theirs),
            "ONNX Runtime with and without its graph optimisations": (theirs, unoptimised),
            "Cloister and the float model": (ours, floats),
            "ONNX Runtime and the float model": (theirs, floats),
        }.items():
            a, b = (side.astype(float).ravel() for side in pair)
            cosines.setdefault(name, []).append(a @ b / np.sqrt((a @ a) * (b @ b)))
    rows = [
        [name, f"{min(own):.4f}", f"{statistics.median(own):.4f}"] for name, own in cosines.items()
    ]
    return {"agreement": [["cosine of int8 MiniLM's outputs", "least", "median"], *rows]}
