"""Random changes to training images, read back from what a model learns from them."""

import itertools

import numpy as np
import pytest
import training
from product import refused
from training import Net, command, seal, train

import cloister

SIDES = (6, 8)
PHOTO = np.random.default_rng(0).integers(30, 256, (3, *SIDES), np.uint8)


def seen(flags, seed, photo=PHOTO, count=1):
    """The mean of one batch. From zero weights, one step of SGD adds it to them."""
    shape = photo.shape if photo.shape[0] in (1, 3) else (3, *SIDES)
    net = Net(*shape)
    net.add("Flatten")
    net.add("Gemm", np.zeros((1, photo.size)), transB=1)
    seal(photo[None], np.float32([[0.5]]))
    found = cloister.train(
        net.save(),
        "d.sealed",
        state=f"state{flags}{seed}{photo.shape}{count}",
        output="out.sealed",
        preprocess="unit",
        augment=flags,
        **{"steps": 1, "batch": count, "lr": 1.0, "seed": seed},
    )
    [weights] = training.weights(found.sealed).values()
    return 255 * weights.reshape(shape)


def crops(most):
    padded = np.pad(PHOTO, [(0, 0), (most, most), (most, most)])
    for y, x in itertools.product(range(2 * most + 1), repeat=2):
        yield padded[:, y : y + SIDES[0], x : x + SIDES[1]]


@pytest.mark.parametrize("photo", [PHOTO, PHOTO.transpose(1, 2, 0)])
def test_an_image_is_one_of_its_crops_or_their_mirror_images(photo):
    np.testing.assert_allclose(seen("", 0, photo), PHOTO, atol=1e-3)
    choices = [image for crop in crops(2) for image in (crop, crop[..., ::-1])]
    picked = set()
    for seed in range(8):
        image = seen("crop:2,flip", seed, photo)
        [index] = [at for at, it in enumerate(choices) if np.allclose(image, it, atol=1e-3)]
        picked.add(index)
    assert len(picked) > 4 and {index % 2 for index in picked} == {0, 1}


def test_each_example_of_a_batch_gets_its_own_draw():
    np.testing.assert_allclose(seen("crop", 0, count=4000), np.mean([*crops(1)], 0), atol=5)
    np.testing.assert_allclose(
        seen("flip", 0, count=4000), PHOTO / 2 + PHOTO[..., ::-1] / 2, atol=5
    )


@pytest.mark.slow
@pytest.mark.parametrize("photo", [PHOTO, PHOTO[:1]])
def test_colours_change_as_in_torchvision(photo):
    import torch
    from scipy.optimize import least_squares
    from torchvision.transforms import functional

    def jittered(factors):
        image = functional.adjust_brightness(torch.tensor(photo / 255), factors[0])
        image = functional.adjust_contrast(image, factors[1])
        return 255 * functional.adjust_saturation(image, factors[2]).numpy()

    def fit(image):
        found = least_squares(lambda it: (jittered(it) - image).ravel(), [1] * 3, bounds=(0.6, 1.4))
        assert abs(found.fun).max() < 0.01
        return found.x[: 2 if len(photo) == 1 else 3]

    factors = np.array([fit(seen("colour:0.4", seed, photo)) for seed in range(6)])
    assert (factors.min(0) < 1).all() and (factors.max(0) > 1).all()


def test_an_augmented_run_resumes_and_validates_on_plain_images():
    training.prepare()
    flags = ["--schedule=constant", "--validation=v.sealed", "--augment=crop,flip,colour"]
    whole = train(*flags, state="whole")[-1]
    train(*flags, "--steps=11", "--threads=1", "--memory=2MiB")
    refused(2, '--augment "crop,flip,colour:0.2"', *command(*flags[:2], "--steps=11"))
    resumed = train(*flags[:2], "--augment=Flip, color:0.2", "--augment=crop")[-1]
    assert (resumed["resumed_at"], resumed["weights_sha256"]) == (11, whole["weights_sha256"])
    assert train(*flags[:2], state="plain")[-1]["weights_sha256"] != whole["weights_sha256"]
    refused(2, "no --augment", *command(*flags, state="plain"))

    x, y = training.stripes(50, 1)
    train(*flags, state="whole", output="whole.sealed")
    [chances] = cloister.Model("whole.sealed").run({"input": np.float32(x[:, None] / 255)}).values()
    expected = -np.log(chances[np.arange(50), y]).mean()
    assert whole["validation"]["loss"] == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_what_cannot_be_augmented_is_refused():
    training.prepare()
    for entry in ["rotate", "crop:0", "crop:1.5", "crop,crop:2", "flip:1", "colour:2", "color:nan"]:
        refused(2, "--augment cannot take", *command(f"--augment={entry}"))
    refused(2, "below 12", *command("--augment=crop:12"))
    x, y = training.stripes()
    seal(np.float32(x), y)
    refused(2, "needs pixels", *command("--augment=colour"))
    net = Net(144)
    net.dense(144, 3)
    refused(2, "take images", *command("--augment=flip", model=net.save()))
