"""A photo is prepared by steps that somebody named, at the precision of its file."""

import json
from pathlib import Path

import models
import numpy as np
import onnx
import pytest
from models import node, photo
from PIL import Image
from product import attempt, cli, eventually, refused

import cloister

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CLIP = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
TWELVE_BITS = np.arange(64, dtype=np.uint16).reshape(8, 8) * 65


def echo(shape, *flags, dtype=np.float32):
    models.save("m.onnx", [node("Identity", ["x"], ["y"])], {"x": (dtype, shape)})
    cli("seal", "m.onnx", *flags)


def tensor(path, *flags, command=("run", "m.sealed")):
    cli(*command, "--input", path, "--output", "y.npy", *flags)
    return np.load("y.npy")


def steps(**fields):
    usual = {"resize": "none", "filter": "bilinear", "scale": 1, "mean": [0], "std": [1]}
    Path("p.json").write_text(json.dumps(usual | fields))
    return "--preprocess=p.json"


def test_a_photo_without_steps_is_refused(site):
    echo([1, 3, 56, 56])
    site.deploy("m.sealed")
    commands = [("run", "m.sealed"), ("infer", site.serve()), ("dev", "m.onnx")]
    for command in commands:
        refused(2, ["--preprocess", "imagenet"], *command, "--input", photo("chelsea"))
    with pytest.raises(cloister.InputError, match="imagenet"):
        cloister.Model("m.sealed").run({"x": photo("chelsea")})

    found = [tensor(photo("chelsea"), "--preprocess=clip", command=each) for each in commands]
    model = cloister.Model(cloister.seal("m.onnx", "own.sealed", preprocess="clip"))
    assert all((each == model.run({"x": photo("chelsea")})["y"]).all() for each in found)


@pytest.mark.parametrize(
    ("preset", "resized", "mean", "std"),
    [
        ("imagenet", (96, 64), *(255 * np.array(IMAGENET))),
        ("inception", (96, 64), 127.5, 127.5),
        ("caffe", (96, 64), [103.939, 116.779, 123.68], 1),
        ("clip", (84, 56), *(255 * np.array(CLIP))),
        ("unit", (56, 56), 0, 255),
        ("raw", (56, 56), 0, 1),
    ],
)
def test_presets_match_pil(preset, resized, mean, std):
    echo([1, 56, 56, 3], "--preprocess", preset)
    left, top = ((edge - 56) // 2 for edge in resized)
    image = Image.open(photo("chelsea"))
    image = image.resize(resized, Image.BICUBIC if preset == "clip" else Image.BILINEAR)
    expected = np.asarray(image.crop((left, top, left + 56, top + 56)))
    expected = expected[..., ::-1] if preset == "caffe" else expected
    assert np.abs(tensor(photo("chelsea"))[0] * std + mean - expected).mean() < 0.3


def test_the_steps_of_the_call_replace_those_of_the_model():
    echo([1, 3, 8, 8], "--preprocess=unit")
    Image.new("RGB", (8, 8), "white").save("a.png")
    assert (tensor("a.png") == 1).all() and (tensor("a.png", "--preprocess=raw") == 255).all()


def test_steps_that_do_not_fit_are_refused():
    Image.new("RGB", (8, 8)).save("a.png")
    for shape, flag, cause in [
        ([1, 3, 8, 8], "--preprocess=imagnet", "the presets are imagenet"),
        ([1, 8], "--preprocess=imagenet", "clearly an image"),
        ([1, 1, 8, 8], "--preprocess=imagenet", "is grey"),
        ([1, 3, 3, 3], steps(resize={"exact": [3, 3]}), "first or last"),
    ]:
        echo(shape)
        refused(2, cause, "run", "m.sealed", "--input", "a.png", flag)


def test_the_size_tells_where_the_channels_are():
    echo([1, 3, 8, 1], steps(resize={"exact": [3, 8]}))
    Image.fromarray(levels := np.arange(24, dtype=np.uint8).reshape(3, 8)).save("a.png")
    assert (tensor("a.png")[0, ..., 0] == levels).all()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"image_mean": None}, "image_mean"),
        ({"size": None}, "size"),
        ({"do_center_crop": True}, "crop_size"),
        ({"image_processor_type": "CLIPImageProcessor"}, "resample"),
        ({"min_pixels": 3136}, "min_pixels"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "auto_map"),
    ],
)
def test_a_config_that_is_only_partly_understood_is_refused(config, cause):
    Path("p.json").write_text(json.dumps({"size": 16, "image_mean": 0, "image_std": 1} | config))
    refused(2, cause, "seal", models.small("m.onnx"), "--preprocess=p.json")


def test_a_quantized_input_gets_the_result_of_the_steps():
    models.save("m.onnx", [node("Identity", ["x"], ["y"])], {"x": (np.int8, [1, 16, 16, 3])})
    model = onnx.load("m.onnx")
    quantization = json.dumps({"x": {"scale": 0.02, "zero_point": -14}})
    onnx.helper.set_model_props(model, {"cloister.quantization": quantization})
    onnx.save(model, "m.onnx")
    cli("seal", "m.onnx")
    Image.fromarray(levels := np.arange(256, dtype=np.uint8).reshape(16, 16)).save("a.png")
    mean, std = IMAGENET
    found = tensor("a.png", steps(scale=1 / 255, mean=mean, std=std))
    assert np.abs((found[0] + 14.0) * 0.02 - (levels[..., None] / 255 - mean) / std).max() < 0.0101
    assert (tensor("a.png", "--preprocess=raw")[0, ..., 0] == levels - 128.0).all()


@pytest.mark.parametrize("filter", ["nearest", "linear", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bits_keep_every_level(filter, channels):
    Image.fromarray(TWELVE_BITS).save("a.png")
    echo([1, channels, 8, 8], steps(filter=filter, scale=257 / 4095))
    assert np.abs(tensor("a.png") - TWELVE_BITS / 4095).max() < 1e-6


def test_the_nearest_pixel_is_pils():
    sizes = range(1, 25)
    for side in sizes:
        Image.fromarray(np.uint8(np.indices((side, side, 3))[:2].sum(0) * 5)).save(f"{side}.png")
    for to in sizes:
        echo([1, 3, to, to + 7], steps(resize={"exact": [to, to + 7]}, filter="nearest"))
        model = cloister.Model("m.sealed")
        for side in sizes:
            expected = Image.open(f"{side}.png").resize((to + 7, to), Image.NEAREST)
            found = model.run({"x": f"{side}.png"})["y"][0].transpose(1, 2, 0)
            assert (found == np.asarray(expected)).all(), (side, to)


def test_a_kept_service_takes_up_the_steps_of_a_new_version(site):
    Image.new("RGB", (4, 4), (255, 255, 255)).save("a.png")
    echo([1, 3, 4, 4], "--preprocess=unit")
    cli("seal", "m.onnx", "--preprocess=raw", "-o", "raw.sealed")
    site.deploy("m.sealed")
    service = cloister.connect(site.serve())
    assert service.infer("m", {"x": "a.png"})["y"].max() == 1
    site.deploy("m=raw.sealed")
    eventually(lambda: service.infer("m", {"x": "a.png"})["y"].max() == 255, 20)


def test_training_given_weights_on_pixels_needs_the_steps(site):
    nodes = [node("Flatten", ["x"], ["flat"]), node("Gemm", ["flat", "w"], ["y"], transB=1)]
    models.save("m.onnx", nodes, {"x": [1, 3, 4, 4]}, {"w": models.noise(2, 48)})
    np.savez("d.npz", x=np.zeros((2, 3, 4, 4), np.uint8), y=[0, 1])
    cli("data", "seal", "d.npz")
    recipe = ["--model=m.onnx", "--data=d.sealed", "--steps=1", "--batch=2"]
    for command in ["train", "--state=s", "-o", "out.sealed"], ["runs", "deploy", "run"]:
        refused(2, ["--preprocess", "imagenet"], *command, *recipe)
        assert attempt(*command, *recipe, "--preprocess=unit").returncode == 0


def test_sixteen_bits_are_resized_in_sixteen_bits():
    Image.fromarray(TWELVE_BITS).save("a.png")
    echo([1, 1, 5, 5], "--preprocess=raw", dtype=np.uint16)
    expected = Image.fromarray(np.float32(TWELVE_BITS)).resize((5, 5), Image.BILINEAR)
    assert np.abs(tensor("a.png") - np.asarray(expected)).max() < 0.51


def test_training_tells_apart_photos_that_differ_below_eight_bits():
    for name, level in ("dark", 0), ("light", 100):
        Path("photos", name).mkdir(parents=True)
        Image.fromarray(np.full((4, 4), level, np.uint16)).save(f"photos/{name}/a.png")
    assert cli("data", "seal", "photos", "--scale=2.57")["dtype"] == "uint16"
    Path("m.cfg").write_text(
        "[net]\nchannels=1\nheight=4\nwidth=4\n[connected]\noutput=2\nactivation=linear\n[softmax]"
    )
    flags = ["--model=m.cfg", "--data=photos.sealed", "--state=s", "--steps=60", "--batch=2"]
    assert attempt("train", *flags, "--lr=0.2", "-o", "m.sealed").returncode == 0
    for name in "dark", "light":
        [[best, _]] = cli("run", "m.sealed", "--input", f"photos/{name}/a.png")["top"]
        assert best["label"] == name and best["probability"] > 0.9
