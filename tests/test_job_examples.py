"""The three examples, as `make examples` runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import guests
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from product import shared, tool

import cloister

pytestmark = pytest.mark.slow


def run(name, *flags):
    line = [sys.executable, guests.HERE / f"{name}.py", "-o", "kept", *flags]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0 and "protects nothing" in done.stderr, done.stderr
    return done.stdout


def test_train_then_predict():
    # Either clinic's data alone could give about half.
    assert int(re.findall(r"(\d+) of 1000 predictions", run("joint"))[0]) > 930
    learns = cloister.jobs.check("kept/policy.toml").learns
    assert [name for name, own in learns.items() if own["reads"] or own["derived"]] == ["reader"]


def test_federated_averaging():
    assert int(re.findall(r"gets (\d+) of 1000", run("federated"))[-1]) > 900
    mean, *sites = (
        {
            each.name: numpy_helper.to_array(each)
            for each in onnx.load(f"kept/{name}.onnx").graph.initializer
        }
        for name in ("mean", "east", "north", "west")
    )
    assert len(mean) == 4
    for name, found in mean.items():
        expected = np.average(
            np.array([site[name] for site in sites], np.float64), 0, [2000, 1200, 800]
        )
        np.testing.assert_array_max_ulp(found, expected.astype(np.float32))


def test_the_videos_boxes_are_the_engines_on_ffmpegs_frames():
    import clips

    tool("ffmpeg"), tool("minio"), shared("darknet/yolo-fastest-1.1.weights")
    said = run("video")
    assert "person in" in said and "cat in" in said and len([*Path("kept/frames").iterdir()]) == 8
    learns = cloister.jobs.check("kept/policy.toml").learns
    assert [name for name, own in learns.items() if own["reads"] or own["derived"]] == ["camera"]

    model, lines = (
        cloister.Model("kept/yolo.sealed"),
        Path("kept/boxes.jsonl").read_text().splitlines(),
    )
    sides, compared = ["left", "top", "right", "bottom"], 0
    for frame, line in zip(
        clips.frames(Path("kept/clip.h264").absolute(), Path("all")), lines, strict=True
    ):
        own, direct = json.loads(line)["boxes"], [vars(box) for box in model.detect(frame)]
        # The two round colours differently, so a box at the threshold may be in only one.
        for these, those in (own, direct), (direct, own):
            for box in (box for box in these if box["probability"] > 0.3):
                alike = [other for other in those if other["index"] == box["index"]]
                twin = min(
                    alike, key=lambda other: sum(abs(other[side] - box[side]) for side in sides)
                )
                assert twin["probability"] == pytest.approx(box["probability"], abs=0.04)
                assert [twin[side] for side in sides] == pytest.approx(
                    [box[side] for side in sides], abs=8
                )
                compared += 1
    assert compared > 2 * len(lines)
