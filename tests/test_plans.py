"""Bands, threads, and the views of a plan and of a run."""

import os
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from models import assert_close, judge, node, noise, save
from product import attempt, cli, refused

import cloister

NAME = '<script>"&\x07 layer'
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def tall():
    """m.sealed, whose first two activations take 2 MiB each, and x.npy. Gives the answer."""
    shapes = {"a": (32, 3, 3, 3), "b": (32, 32, 3, 3), "c": (512, 32, 5, 5)}
    nodes = [
        node("Conv", ["x", "a"], ["first"], "first", pads=[1] * 4),
        node("LeakyRelu", ["first"], ["active"]),
        node("Conv", ["active", "b"], ["second"], NAME, pads=[1] * 4),
        node("MaxPool", ["second"], ["small"], "pool", kernel_shape=[8, 8], strides=[8, 8]),
        node("Conv", ["small", "c"], ["y"], "last", strides=[2, 2]),
    ]
    weights = {name: noise(*shape) / 8 for name, shape in shapes.items()}
    cli("seal", save("m.onnx", nodes, {"x": [1, 3, 256, 64]}, weights))
    np.save("x.npy", noise(1, 3, 256, 64))
    return judge("m.onnx", {"x": np.load("x.npy")})


@pytest.mark.parametrize("budget", ["1MiB", "2MiB", "4MiB", "1GiB"])
def test_any_budget_is_right_and_threads_change_no_bit(tall, budget):
    inputs = {"x": np.load("x.npy")}
    found = cloister.Model("m.sealed", budget).run(inputs)
    assert_close(found, tall)
    assert_close(cloister.Model("m.sealed", budget, threads=2).run(inputs), found, tolerance=0)
    cli("run", "m.sealed", "-i", "x.npy", "-o", "y.npz", "--memory", budget, "--threads", 10**6)
    assert_close(dict(np.load("y.npz")), found, tolerance=0)


def test_a_server_with_threads(tall, site):
    site.deploy("m.sealed")
    service = cloister.connect(site.serve("--memory", "2MiB", "--threads", 2))
    assert_close(service.infer("m", {"x": np.load("x.npy")}), tall)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_does_without_its_threads(tall):
    model, inputs = cloister.Model("m.sealed", threads=2), {"x": np.load("x.npy")}
    found = model.run(inputs)["y"]
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if np.array_equal(model.run(inputs)["y"], found) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_plan_names_its_bands_and_algorithms(tall):
    def layers(budget):
        plan = cli("plan", "m.sealed", "--memory", budget)
        assert plan["live_bytes"] <= plan["working_bytes"] <= 1.05 * plan["live_bytes"]
        return {layer["name"]: layer for layer in plan["layers"]}

    small, ample = layers("2MiB"), layers("1GiB")
    assert small["first"]["bands"] == small[NAME]["bands"] > 1
    assert small["last"]["sublayers"] > 1
    assert {layer["bands"] for layer in ample.values()} == {1}
    assert [layer["algorithm"] for layer in ample.values()] == [
        "direct",
        "winograd",
        None,
        "direct",
    ]


def test_a_picture_of_a_plan_keeps_names_as_text(tall):
    cli("plan", "m.sealed", "--memory", "2MiB", "--svg", "plan.svg")
    picture = ElementTree.parse("plan.svg").getroot()
    assert {part.tag.removeprefix(SVG) for part in picture.iter()} == {
        "svg",
        "rect",
        "text",
        "title",
    }
    notes = {part.text.strip().rpartition(":")[0] for part in picture.iter(f"{SVG}title")}
    assert notes == {"first", '<script>"&\\u{7} layer', "pool", "last"}
    refused(2, ".svg", "plan", "m.sealed", "--svg", "m.key")
    refused(4, "at least", "plan", "m.sealed", "--memory", "1KiB", "--svg", "other.svg")
    assert Path("m.key").read_text()[0] != "<"


def test_a_profile_accounts_for_operations_and_decryption(tall):
    run = ["run", "m.sealed", "-i", "x.npy", "-o", "y.npz", "--profile"]
    resident = cli(*run)["profile"]
    assert_close(dict(np.load("y.npz")), tall)
    assert (resident["decrypted_bytes"], resident["decrypt_seconds"]) == (0, 0)
    first = resident["layers"][0]
    assert first["gflops"] * first["seconds"] * 1e9 == pytest.approx(2 * 32 * 27 * 256 * 64)
    last = cli(*run, "--memory", "1MiB")["profile"]["layers"][-1]
    assert 1 << 20 < last["decrypted_bytes"] <= 512 * 32 * 25 * 4
    assert 0 < last["decrypt_seconds"] < last["seconds"]
    text = attempt(*run).stdout
    assert "GFLOP/s" in text and "winograd" in text and "\x07" not in text


def least(*flags):
    return cli("plan", "m.onnx", *flags)["minimum_bytes"]


def test_a_smaller_image_needs_no_more():
    nodes = [node("Conv", [f"x{n}", "w"], [f"x{n + 1}"], pads=[1] * 4) for n in range(6)]
    nodes.append(node("GlobalAveragePool", ["x6"], ["y"]))
    save("m.onnx", nodes, {"x0": [1, 32, "h", 128]}, {"w": noise(32, 32, 3, 3)})
    budgets = [least("--dim", f"h={height}") for height in range(50, 104)]
    assert budgets == sorted(budgets)


def test_a_large_output_is_not_held_twice():
    layer, weights = node("Conv", ["x", "w"], ["y"]), {"w": noise(20, 1, 3, 3)}
    save("m.onnx", [layer], {"x": [1, 1, 258, 258]}, weights)
    assert least() < 1.3 * 20 * 256 * 256 * 4
    inputs = {"x": noise(1, 1, 258, 258)}
    found = cloister.Model(cloister.seal("m.onnx"), least()).run(inputs)
    assert_close(found, judge("m.onnx", inputs))


@pytest.mark.parametrize(("depth", "is_charged"), [(300, False), (6000, True)])
def test_a_very_deep_graph_pays_for_its_plan(depth, is_charged):
    nodes = [node("Tanh", [f"x{n}"], [f"x{n + 1}"]) for n in range(depth)]
    save("m.onnx", nodes, {"x0": [4]}, outputs=[f"x{depth}"])
    plan = cli("plan", "m.onnx")
    assert (plan["minimum_bytes"] > plan["bookkeeping_bytes"] > 1 << 20) == is_charged
