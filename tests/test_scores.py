"""What scores mean comes from the graph or the config, and never from their values."""

import json
from pathlib import Path

import models
import numpy as np
import pytest
import tflite_files
from models import node
from PIL import Image
from product import attempt, cli, refused

LOGITS = np.float32([3, 3, -3])
SIGMOID = 1 / (1 + np.exp(-LOGITS))
SOFTMAX = np.exp(LOGITS) / np.exp(LOGITS).sum()
NAMES = ["effusion", "oedema", "fracture"]
LEVELS = ["step", "zero"]


def chain(*operators):
    """Each is a name, or a name and its further inputs."""
    names = ["x", *(f"v{n}" for n in range(len(operators) - 1)), "y"]
    parts = [[each] if isinstance(each, str) else each for each in operators]
    return [node(op, [names[n], *more], [names[n + 1]]) for n, (op, *more) in enumerate(parts)]


def seal(nodes, config=None, **options):
    weights = {"step": np.float32(1 / 255), "zero": np.uint8(0), "hundred": np.float32(100)}
    Path("labels.json").write_text(json.dumps({"labels": NAMES, **(config or {})}))
    models.save("m.onnx", nodes, {"x": [1, 3]}, weights, **options)
    cli("seal", "m.onnx", "--labels", "labels.json")


def shown(x=LOGITS, command=("run", "m.sealed")):
    """The probabilities by class, or None if there are only scores."""
    np.save("x.npy", x[None])
    [top] = cli(*command, "--input", "x.npy")["top"]
    assert [best["score"] for best in top] == sorted((best["score"] for best in top), reverse=True)
    if not any("probability" in best for best in top):
        return None
    return [best["probability"] for best in sorted(top, key=lambda best: best["index"])]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        (chain("Sigmoid"), SIGMOID),
        (chain("Sigmoid", "Flatten", "Identity"), SIGMOID),
        (chain("Sigmoid", ["QuantizeLinear", *LEVELS], ["DequantizeLinear", *LEVELS]), SIGMOID),
        (chain("Softmax"), SOFTMAX),
        (chain("LogSoftmax"), SOFTMAX),
        (chain("LogSoftmax", "Exp"), SOFTMAX),
        (chain("Softmax", "Log"), SOFTMAX),
        (
            [
                node("Exp", ["x"], ["e"]),
                node("ReduceSum", ["e"], ["s"]),
                node("Div", ["e", "s"], ["y"]),
            ],
            SOFTMAX,
        ),
        (chain("Identity"), None),
        (chain("Exp"), None),
        (chain("Softmax", ["Mul", "hundred"]), None),
        (chain("Sigmoid", ["Div", "hundred"]), None),
    ],
)
def test_the_graph_says_what_scores_are(nodes, expected):
    seal(nodes)
    assert shown() == (None if expected is None else pytest.approx(expected, abs=2e-3))


@pytest.mark.parametrize(
    ("head", "config", "expected"),
    [
        ("Identity", {"problem_type": "single_label_classification"}, SOFTMAX),
        ("Identity", {"problem_type": "multi_label_classification"}, SIGMOID),
        ("Identity", {"architectures": ["ViTForImageClassification"]}, SOFTMAX),
        ("Identity", {"architectures": ["BertModel"], "problem_type": None}, None),
        ("Softmax", {"problem_type": "single_label_classification"}, SOFTMAX),
        ("Sigmoid", {"problem_type": "multi_label_classification"}, SIGMOID),
        ("Sigmoid", {"problem_type": "single_label_classification"}, None),
    ],
)
def test_the_config_says_what_scores_are(head, config, expected):
    seal(chain(head), config)
    expected = None if expected is None else pytest.approx(expected)
    assert shown() == expected
    cli("unseal", "m.sealed", "-o", "again.onnx")
    assert shown(command=("dev", "again.onnx")) == expected


def test_values_that_look_like_probabilities_prove_nothing():
    shares = np.float32([0.7, 0.2, 0.1])
    seal(chain("Identity"))
    assert shown(shares) is None
    said = attempt("run", "m.sealed", "--input", "x.npy").stdout
    assert "%" not in said and said.splitlines()[0].split() == ["score", "0.7000", "effusion"]
    seal(chain("Identity"), {"problem_type": "single_label_classification"})
    assert shown(shares) == pytest.approx(np.exp(shares) / np.exp(shares).sum())


@pytest.mark.parametrize("head", ["Identity", "Sigmoid"])
def test_a_regression_is_not_ranked(head):
    seal(chain(head), {"problem_type": "regression"})
    np.save("x.npy", LOGITS[None])
    assert "top" not in cli("run", "m.sealed", "--input", "x.npy")


@pytest.mark.parametrize("head", ["Softmax", "Sigmoid"])
def test_without_labels_a_sigmoid_may_be_a_regression(head):
    models.save("m.onnx", chain("GlobalAveragePool", "Flatten", head), {"x": [1, 3, 8, 8]})
    Image.new("RGB", (8, 8), (200, 50, 5)).save("a.png")
    np.save("x.npy", models.noise(1, 3, 8, 8))
    cli("seal", "m.onnx", "--preprocess=unit")
    for given in "a.png", "x.npy":
        assert ("top" in cli("run", "m.sealed", "--input", given)) == (head == "Softmax")


def test_an_embedding_of_a_photo_is_not_ranked():
    models.save("m.onnx", chain("GlobalAveragePool", "Flatten"), {"x": [1, 3, 8, 8]})
    Image.new("RGB", (8, 8), (200, 50, 5)).save("a.png")
    Path("p.json").write_text('{"size": 8, "do_normalize": false}')
    cli("seal", "m.onnx", "--preprocess", "p.json")
    assert "top" not in cli("run", "m.sealed", "--input", "a.png")


def test_the_head_is_ranked_and_not_features_of_the_same_length():
    seal([node("Neg", ["x"], ["features"]), *chain("Softmax")], outputs=["features", "y"])
    assert shown() == pytest.approx(SOFTMAX)


def test_an_unknown_problem_type_is_refused():
    Path("c.json").write_text('{"problem_type": "ranking"}')
    refused(2, ["ranking", "regression"], "seal", models.small("m.onnx"), "--labels", "c.json")


@pytest.mark.parametrize("loss", ["cross-entropy", "squared-error", "amounts"])
def test_a_trained_model_has_the_meaning_of_its_loss(loss):
    weights = {"w": np.eye(3, dtype=np.float32)}
    models.save("m.onnx", [node("Gemm", ["x", "w"], ["y"], transB=1)], {"x": [1, 3]}, weights)
    Path("labels.txt").write_text("\n".join(NAMES))
    x = models.noise(6, 3)
    np.savez("d.npz", x=x, y=x if loss == "amounts" else np.arange(6) % 3)
    cli("data", "seal", "d.npz", "--labels", "labels.txt")
    flags = ["--model=m.onnx", "--data=d.sealed", "--state=s", "--steps=1", "--lr=1e-9"]
    flags += [] if loss == "amounts" else ["--loss", loss]
    assert attempt("train", *flags, "-o", "m.sealed").returncode == 0
    if loss == "amounts":
        np.save("x.npy", x[:1])
        assert "top" not in cli("run", "m.sealed", "--input", "x.npy")
    else:
        assert shown() == (pytest.approx(SOFTMAX, abs=1e-5) if loss == "cross-entropy" else None)


@pytest.mark.parametrize("head", ["activation=logistic", "activation=linear\n[softmax]"])
def test_darknet(head):
    Path("m.cfg").write_text(f"[net]\ninputs=3\n[connected]\noutput=3\n{head}\n")
    header = np.int32([0, 2, 0, 0, 0]).tobytes()
    Path("m.weights").write_bytes(header + np.float32([[0, 0, 0], *np.eye(3)]).tobytes())
    Path("labels.txt").write_text("\n".join(NAMES))
    cli("seal", "m.cfg", "--labels", "labels.txt")
    assert shown() == pytest.approx(SOFTMAX if "softmax" in head else SIGMOID)


@pytest.mark.parametrize("head", ["SOFTMAX", "LOGISTIC", "RELU"])
@pytest.mark.parametrize("last", [None, "QUANTIZE", "DEQUANTIZE"])
def test_quantized_tflite(head, last):
    graph = tflite_files.Graph([1, 3], np.int8, 0.125)
    scores = graph.tensor([1, 3], np.int8, 1 / 256, -128)
    options = {"options": "Softmax", "beta": 1.0} if head == "SOFTMAX" else {}
    graph.operator(head, [graph.x], scores, **options)
    if last:
        form = (np.uint8, 1 / 256) if last == "QUANTIZE" else ()
        graph.operator(last, [graph.graph.outputs.pop()], graph.tensor([1, 3], *form))
    Path("labels.txt").write_text("\n".join(NAMES))
    cli("seal", graph.save(), "--labels", "labels.txt")
    expected = {"SOFTMAX": SOFTMAX, "LOGISTIC": SIGMOID}.get(head)
    found = shown(np.int8(8 * LOGITS))
    assert found == (None if expected is None else pytest.approx(expected, abs=1 / 256))
