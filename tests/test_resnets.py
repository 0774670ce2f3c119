"""Trained ResNets against ONNX Runtime."""

from pathlib import Path

import numpy as np
import pytest
import resnet
from models import assert_close, judge
from PIL import Image
from product import cli, refused

import cloister


def prepared(name):
    image = Image.open(resnet.photo(name)).convert("RGB").resize((224, 224))
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return {"input": pixels.transpose(2, 0, 1)[None].astype(np.float32)}


def top_five(outputs):
    return list(np.argsort(-outputs["logits"][0])[:5])


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_every_budget_from_the_minimum_up_gives_onnx_runtimes_answer(trained, name):
    model = trained(name)
    sealed = cloister.seal(model, "m.sealed")
    plan = cli("plan", sealed)
    least, most = plan["minimum_bytes"], plan["pool_bytes"]
    photos = [prepared(photo) for photo in ("chelsea.png", "coffee.png", "astronaut.png")]
    expected = [judge(model, photo) for photo in photos]
    budgets = [least, least + 1, *np.geomspace(least + 70_000, most - 1, 12).astype(int), most]
    for number, budget in enumerate(budgets):
        found = cloister.Model(sealed, memory=int(budget)).run(photos[number % 3])
        assert_close(found, expected[number % 3])
        assert top_five(found) == top_five(expected[number % 3])
    with pytest.raises(cloister.BudgetError, match=f"{least} bytes"):
        cloister.Model(sealed, memory=least - 1)


@pytest.mark.parametrize("cipher", ["aegis-128l", "aes-256-gcm"])
def test_the_portable_kernels_and_both_ciphers_agree(trained, monkeypatch, cipher):
    monkeypatch.setenv("CLOISTER_ISA", "portable")
    sealed = cloister.seal(trained("resnet18"), "m.sealed", cipher=cipher)
    photo = prepared("chelsea.png")
    assert_close(cloister.Model(sealed, "8MiB").run(photo), judge(trained("resnet18"), photo))


def test_dev_names_the_cat_in_32_mib(trained):
    model = trained("resnet50")
    labels, preprocess, cat = map(
        model.with_name, ["labels.json", "resnet50-preprocess.json", "cat.png"]
    )
    flags = ["--labels", labels, "--preprocess", preprocess, "--input", cat]
    [top] = cli("dev", model, *flags, "--memory", "32MiB")["top"]
    assert len(top) == 5
    assert {best["label"] for best in top[:3]} == {"Egyptian cat", "tabby, tabby cat", "tiger cat"}


def test_a_server_runs_in_the_minimum_that_plan_gives(trained, site):
    sealed = cloister.seal(trained("resnet50"), "resnet50.sealed")
    least = cli("plan", sealed)["minimum_bytes"]
    site.deploy(sealed)
    photo = prepared("coffee.png")
    found = cloister.connect(site.serve("--memory", least)).infer("resnet50", photo)
    assert_close(found, judge(trained("resnet50"), photo))


def test_plan_explains_the_same_before_and_after_sealing(trained):
    model = trained("resnet50")
    plan = cli("plan", model, "--memory", "32MiB")
    sealed = cli("plan", cloister.seal(model, "resnet50.sealed"), "--memory", "32MiB")
    assert plan == sealed | {"identity": None}
    assert plan["minimum_bytes"] < 6 << 20 and 31 << 20 < plan["pool_bytes"] <= 32 << 20
    weights = plan["resident_bytes"] + plan["streamed_bytes"]
    assert weights == pytest.approx(Path("resnet50.sealed").stat().st_size, rel=0.002)
    assert "BatchNormalization" not in {layer["operator"] for layer in plan["layers"]}
    causes = [str(plan["minimum_bytes"]), plan["minimum_layer"]]
    refused(4, causes, "plan", model, "--memory", "2MiB")


def test_unseal_gives_a_model_that_onnx_runtime_runs(trained):
    cli("unseal", cloister.seal(trained("resnet18"), "m.sealed"), "-o", "back.onnx")
    photo = prepared("chelsea.png")
    assert_close(judge("back.onnx", photo), judge(trained("resnet18"), photo))
