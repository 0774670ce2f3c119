"""Training as its users run it, and as its hosts break it."""

import json
import os
import random
import re
import resource
import shutil
import signal
import time
from pathlib import Path

import models
import numpy as np
import pytest
import training
from PIL import Image
from product import HOSTING, ROOT, Site, attempt, cli, refused
from training import NETS, command, seal, train

import cloister

pytestmark = pytest.mark.usefixtures("files")


@pytest.fixture
def files():
    training.prepare()


def digest(*flags, **options):
    return train(*flags, **options)[-1]["weights_sha256"]


def stored(folder="state"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def interrupt(after, *flags, **places):
    """Leaves a state that has so many steps, or one less."""
    with training.start(*command(*flags, **places)) as run:
        while json.loads(run.stdout.readline())["step"] < after:
            pass
        run.kill()


def test_the_result_has_learnt_serves_and_exports(site):
    *steps, result = train("--validation=v.sealed", "--validate-every=20")
    assert [line["step"] for line in steps if line["validation"]] == [20, 30]
    assert result["steps"] == 30 and result["loss"] == steps[-1]["loss"] < steps[0]["loss"] / 5

    x, y = training.stripes(50, 1)
    inputs = {"input": np.float32(x[:, None] / 255)}
    training.weights()
    expected = models.judge("out.onnx", inputs)
    chances = expected["output"][np.arange(50), y]
    assert result["validation"]["loss"] == pytest.approx(
        -np.log(chances).mean(), rel=1e-3, abs=1e-6
    )
    assert result["validation"]["accuracy"] == pytest.approx(
        (expected["output"].argmax(1) == y).mean()
    )
    assert result["validation"]["accuracy"] > 0.9
    site.deploy("out.sealed")
    models.assert_close(cloister.connect(site.serve()).infer("out", inputs), expected)
    Image.fromarray(x[1]).save("photo.png")
    assert (
        "secret middle"
        in attempt("run", "out.sealed", "--input", "photo.png").stdout.split("secret top")[0]
    )
    assert not any(
        b"secret" in data for data in [*stored().values(), Path("d.sealed").read_bytes()]
    )


@pytest.mark.parametrize("name", NETS)
def test_budget_threads_and_instruction_set_change_no_bit(name):
    net = NETS[name]()
    seal(*training.noise(net))
    flags, model = (
        ["--steps=3", "--batch=19", "--optimizer=adamw", "--validation=d.sealed"],
        net.save(),
    )
    text = refused(4, "raise the memory budget", *command(*flags, "--memory=1", model=model))
    least = int(re.search(r"\((\d+) bytes\)", text)[1])
    refused(4, str(least), *command(*flags, "--memory", least - 1, model=model))
    offered = attempt(*command(), env={"CLOISTER_ISA": "?"}).stderr.split("runs only ")[1].split()
    ways = [("1GiB", 1, ""), *((least * times, 1 + times % 2, "") for times in (1, 2, 3, 6))]
    ways += [("1GiB", 2, isa.strip(",")) for isa in offered]
    results = [
        train(
            *flags,
            "--memory",
            memory,
            "--threads",
            threads,
            model=model,
            state=f"s{at}",
            env={"CLOISTER_ISA": isa},
        )[-1]
        for at, (memory, threads, isa) in enumerate(ways)
    ]
    assert len({(found["weights_sha256"], found["validation"]["loss"]) for found in results}) == 1


def test_fifty_kills_lose_only_the_steps_in_flight():
    flags, chance, seen = (
        ["--steps=500", "--validation=v.sealed", "--plot=loss.svg"],
        random.Random(0),
        0,
    )
    expected = train(*flags, state="unbroken")
    for _ in range(50):
        means = ["--threads", chance.choice([1, 2]), "--memory", chance.choice(["2MiB", "1GiB"])]
        with training.start(*command(*flags, *means)) as run:
            lines = [run.stdout.readline() for _ in range(chance.randrange(7))]
            time.sleep(chance.random() / 200)
            run.kill()
            steps = [found for found in map(json.loads, [*lines, *run.stdout]) if "step" in found]
        if steps:
            assert steps[0]["step"] >= seen - 1
            assert steps == expected[steps[0]["step"] - 1 : steps[-1]["step"]]
            seen = max(seen, steps[-1]["step"])
    result = train(*flags)[-1]
    assert result["weights_sha256"] == expected[-1]["weights_sha256"]
    assert 10 < result["restarts"] == Path("loss.svg").read_text().count('class="restart"')
    Path("out.sealed").unlink()
    [again] = train(*flags)
    assert (again["weights_sha256"], again["resumed_at"]) == (result["weights_sha256"], 500)
    assert Path("out.sealed").exists() and set(stored()) == {"state", "lock"}


def test_a_longer_run_goes_on_with_the_optimizers_state():
    flags = ["--optimizer=adamw", "--schedule=step:7:0.5", "--validation=v.sealed"]
    *whole, expected = train(*flags, "--steps=40", state="whole")
    train(*flags, "--steps=10")
    interrupt(20, *flags, "--steps=400000")
    refused(2, "--steps 400000, not 40", *command(*flags, "--steps=40"))
    train(*flags, "--steps=10", state="short")
    *rest, found = train(*flags, "--steps=40", state="short")
    assert rest == whole[10:] and found["weights_sha256"] == expected["weights_sha256"]
    assert set(stored("short")) == {"state", "lock"}


def test_a_longer_run_keeps_the_learning_rates_of_its_earlier_lengths():
    lines = []
    for steps, schedule in [(10, "cosine"), (16, "cosine@10"), (30, "cosine@10,16")]:
        *done, found = train("--steps", steps, "--schedule", schedule)
        lines += done
    lengths = [10] * 10 + [16] * 6 + [30] * 14
    rates = 0.05 * (1 + np.cos(np.pi * np.arange(30) / lengths)) / 2
    assert [line["lr"] for line in lines] == pytest.approx(rates)
    assert found["weights_sha256"] == digest("--schedule=cosine@10,16", state="whole")
    for wrong in ["cosine@30", "cosine@16,10", "cosine@", "cosine@0", "constant@10"]:
        refused(2, "--schedule must be", *command("--schedule", wrong, state="other"))


def test_a_refusal_lists_all_that_cannot_be_trained():
    net = training.Net(1, 12, 12)
    for _ in range(2):
        net.conv(1, 1, pads=[1] * 4)
        net.add("Mod", 0.7, fmod=1)
    net.add("ReduceProd", axes=[1], keepdims=0)
    net.add("Transpose", perm=[1, 0, 2])
    net.add("RNN", net.draw(1, 16, 12), net.draw(1, 16, 16), hidden_size=16)
    net.add("Transpose", perm=[2, 0, 1, 3])
    net.dense(12 * 16, 3)
    line = command("--preprocess=unit", model=net.save())
    assert re.findall(r'node "(\w+)" \(\w+\)(.*) cannot be', refused(2, "no gradient", *line)) == [
        ("mod1", " and 1 more"),
        ("reduceprod4", ""),
        ("rnn6", ""),
    ]


def test_layers_without_a_gradient_may_come_before_the_trained_ones():
    net = training.Net(1, 12, 12)
    net.conv(1, 2, pads=[2] * 4)
    net.add("ReduceProd", axes=[1])
    net.dense(14 * 14, 3)
    flags = "--preprocess=unit", "--steps=40", "--optimizer=adamw", "--lr=0.1"
    refused(2, "freeze the layers before it", *command(*flags, model=net.save()))
    *steps, _ = train(*flags, "--freeze=conv0", model="net.onnx")
    assert steps[-1]["loss"] < steps[0]["loss"] / 2


def test_another_run_is_refused_and_the_state_stays():
    train()
    before = stored()
    seal(*training.stripes(seed=2), "same-key", "--key", "d.key", "--labels", "names.txt")
    Path("other.cfg").write_text(training.CFG.replace("leaky", "relu"))
    for cause, line in {
        "--lr 0.05, not 0.1": command("--lr=0.1"),
        "--seed 0, not 1": command("--seed=1"),
        "--steps 30, not 29": command("--steps=29"),
        "--steps 30, not 31 (to train that run for longer, add --schedule poly:2@30)": command(
            "--steps=31"
        ),
        "--batch 24, not 8": command("--steps=31", "--batch=8"),
        "other data, or another key": command(data="v.sealed"),
        "other data;": command("--data-key=d.key", data="same-key.sealed"),
        "other validation data": command("--validation=v.sealed"),
        "another model": command(model="other.cfg"),
    }.items():
        refused(2, cause, *line)
    assert stored() == before


def test_a_second_process_is_refused():
    with training.start(*command("--steps=1000000")) as first:
        try:
            first.stdout.readline()
            os.kill(first.pid, signal.SIGSTOP)
            refused(1, "another process is training", *command("--steps=1000000"))
        finally:
            first.kill()


def test_an_older_state_gives_the_same_weights_under_new_salts():
    flags = ["--steps=300"]
    interrupt(5, *flags)
    shutil.copytree("state", "moved")
    assert digest(*flags) == digest(*flags, state="moved")
    salts = [
        salt
        for name in ("state", "moved")
        for salt in re.findall(b"CLOISTER.{32}(.{32})", stored(name)["state"], re.S)
    ]
    assert len(set(salts)) == 4


def test_damage_to_the_state_is_found():
    train()
    whole = stored()["state"]
    flipped = bytes(byte ^ (at > 20_000 and at % 9000 == 0) for at, byte in enumerate(whole))
    for broken in (
        flipped,
        whole[:-1],
        b"",
        bytes(8192) + whole[8192:],
        whole[:8192] + bytes(len(whole)),
    ):
        Path("state/state").write_bytes(broken)
        refused(3, "state/state", *command())
        assert stored()["state"] == broken


def test_a_full_disk_loses_nothing():
    def room(size):
        def limit():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        return attempt(*command("--steps=300"), preexec_fn=limit)

    expected = digest("--steps=300", state="unbroken")
    size = Path("unbroken/state").stat().st_size
    assert room(size - 1).returncode == 1 and set(stored()) == {"lock"}
    interrupt(5, "--steps=300")
    # The limit cuts a write to the second copy short.
    failed = room(size - 1000)
    assert failed.returncode == 1 and "cannot write state/state" in failed.stderr
    result = train("--steps=300")[-1]
    assert result["weights_sha256"] == expected and result["resumed_at"] >= 3


def test_each_epoch_has_every_example_once_in_a_new_order():
    # The model gives zero and hardly learns, so a loss names its example.
    net = training.Net(1)
    net.add("MatMul", [[0.0]])
    seal(np.zeros((37, 1)), np.arange(37), "d", "--regression")
    lines = train("--batch=1", "--epochs=3", model=net.save())[:-1]
    epochs = np.sqrt([line["loss"] for line in lines]).reshape(3, 37)
    assert (np.sort(epochs) == np.arange(37)).all()
    assert len({tuple(order) for order in [*epochs, range(37)]}) == 4


def test_a_sealed_model_is_tuned_with_a_new_head_and_frozen_layers():
    net = training.residual()
    cli("seal", net.save())
    x, _ = training.noise(net)
    seal(x, np.arange(40) % 7)
    refused(2, ["7 classes", "--new-head"], *command(model="net.sealed"))
    refused(
        2, ["names no layer", "conv0"], *command("--new-head", "--freeze=conv", model="net.sealed")
    )
    refused(2, "nothing is left", *command("--new-head", "--freeze=*", model="net.sealed"))
    train("--new-head", "--train-only=gemm*,conv7", "--steps=2", model="net.sealed")
    before, after = training.weights("net.sealed"), training.weights()
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"conv7.0", "conv7.1", "gemm13.0", "gemm13.1"}
    assert cloister.Model("out.sealed").run({"x": x[:2]}).popitem()[1].shape == (2, 7)


def test_what_cannot_be_trained_is_named():
    net = training.Net(1, 12, 12)
    net.conv(1, 4)
    net.add("ReduceProd", axes=[1])
    net.dense(100, 3)
    seal(np.zeros((4, 5, 5)), np.arange(4) % 3, "small")
    seal(*training.stripes(), "unnamed")
    for cause, line in {
        '"reduceprod1" (ReduceProd) cannot be trained': command(
            "--preprocess=unit", model=net.save()
        ),
        "[5, 5], but the model takes [1, 12, 12]": command(data="small.sealed"),
        "cloister data seal": command(data="d.npz"),
        "holds a data set, not a model": command(model="v.sealed"),
        "same --labels": command("--validation=unnamed.sealed"),
        "would be overwritten": command(output="d.sealed"),
        "holds a data set, which": command(output="v.sealed"),
        "end in .svg": command("--plot=loss.png"),
        "cannot write": command(output="nowhere/out.sealed"),
        "is a file": command(state="names.txt"),
        "--batch must": command("--batch=0"),
        "--lr must": command("--lr", "-1"),
        "--schedule must": command("--schedule=step:0:1"),
        "cross-entropy": command("--loss=mse"),
    }.items():
        refused(2, cause, *line)
    diverged = attempt(*command("--lr=1e30"))
    assert diverged.returncode == 2 and "lower --lr" in diverged.stderr


def test_a_table_trains_a_flat_network():
    Path("net.cfg").write_text(
        "[net]\ninputs=3\n[connected]\noutput=4\nactivation=linear\n[softmax]"
    )
    rows = "1,0,0,cat\n0,1,0,dog\n0,0,1,elk\n"
    for name, header in {"d": "a,b,c,kind\n", "v": "a,x,c,kind\n"}.items():
        Path(f"{name}.csv").write_text(header + rows)
        cli("data", "seal", f"{name}.csv")
    refused(2, 'no column "b"', *command("--validation=v.sealed"))
    train("--steps=50", "--lr=1", "--batch=3")
    model = cloister.Model("out.sealed")
    assert list(model.metadata.labels) == ["cat", "dog", "elk", "unused class 3"]
    assert model.run({"input": np.float32([[0, 1, 0]])})["output"].argmax() == 1


def test_only_the_owner_hears_of_divergence(site):
    service = cli("runs", "deploy", "job", "--model=net.cfg", "--data=d.sealed", "--lr=1e30")
    hosting = [*HOSTING[:2], "--keys", site.keys, "--service", service["service"]]
    assert cli("runs", "start", *hosting, "--files=.", "--state=there")["steps"] == 30
    assert "lower --lr" in attempt("runs", "report", "there/report.sealed", "--key=job.key").stderr


def test_python_names_a_wrong_argument():
    for name, value in {"scale": "1/255", "labels": ["a"], "size": "16x16"}.items():
        with pytest.raises(cloister.InputError, match=f"^{name} "):
            cloister.seal_data("d.npz", **{name: value})
    for name, value in {"lr": float("nan"), "steps": -1, "plot": True}.items():
        with pytest.raises(cloister.InputError, match=f"^{name} "):
            cloister.train("net.cfg", "d.sealed", state="s", output="o.sealed", **{name: value})


def test_python_resumes_after_an_exception():
    def stop(step):
        if step.step == 12:
            raise KeyboardInterrupt

    data = cloister.seal_data("d.npz", output="p.sealed", labels="names.txt")
    options = {
        "state": "p",
        "output": "p-out.sealed",
        "validation": "v.sealed",
        "batch": np.int64(24),
    }
    with pytest.raises(KeyboardInterrupt):
        cloister.train("net.cfg", data, on_step=stop, **options)
    result = cloister.train("net.cfg", data, memory="2MiB", **options)
    assert (result.resumed_at, len(result.history), result.weights_sha256) == (11, 30, digest())
    assert result.validation.accuracy > 0.9 and result.sealed.exists()
    with pytest.raises(cloister.InputError, match="--lr"):
        cloister.train("net.cfg", data, lr=0.5, **options)


def test_a_host_trains_without_a_key_and_learns_nothing(site):
    recipe = ["--model=net.cfg", "--data=d.sealed", "--validation=v.sealed", "--steps=300"]
    deployed = cli("runs", "deploy", "job", *recipe)
    Path("host").mkdir()
    start = ["runs", "start", *HOSTING[:2], "--keys", site.keys, "--files=host", "--state=there"]
    start += ["--service", deployed["service"]]
    for number, name in enumerate(deployed["files"]):
        refused(2, "none of the files", *start)
        shutil.copy(name, f"host/{number}")
    with training.start(*start) as run:
        while not Path("there/report.sealed").exists():
            assert run.poll() is None
        run.kill()
    done = attempt(*start, "--json")
    shown = json.loads(done.stdout)
    assert set(shown.pop("seconds")) == {"restoring", "steps", "loading", "mirroring", "validating"}
    assert shown == {"steps": 300, "sealed": "there/trained.sealed"}
    assert not re.search("loss|accuracy|secret", done.stderr)
    assert not any(
        b"secret" in data for folder in ("host", "there") for data in stored(folder).values()
    )

    report, expected = (
        cli("runs", "report", "there/report.sealed", "--key=job.key"),
        train(*recipe[2:])[-1],
    )
    for name in ("weights_sha256", "loss", "validation"):
        assert report[name] == expected[name]
    assert cloister.Model("there/trained.sealed", key="job.key").metadata.labels[0] == "secret top"
    refused(3, "wrong key", "runs", "report", "there/report.sealed", "--key=d.key")

    cli("runs", "deploy", "job", *recipe, "--lr=0.0123")
    refused(2, "run file", *start)
    shutil.copy("job.run", "host"), shutil.copy("job.start.sealed", "host")
    assert "0.0123" not in refused(2, "other settings", *start)
    refused(3, "", *start[:3], "simulated:" + "ab" * 32, *start[4:])
    site.deploy("out.sealed")
    assert "serves models" in attempt("runs", "deploy", "svc", *recipe).stderr


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").glob("training-v*")), ids=lambda path: path.name
)
def test_a_run_of_an_earlier_release_ends_with_the_same_bits(fixture):
    shutil.copytree(fixture, ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    result = train(*expected["flags"])[-1]
    assert (result["resumed_at"], result["weights_sha256"]) == (
        expected["resumed_at"],
        expected["weights_sha256"],
    )
    assert digest(*expected["flags"], state="anew") == expected["weights_sha256"]
    assert (
        cli("runs", "report", "report.sealed", "--key=job.key")["weights_sha256"]
        == expected["weights_sha256"]
    )
    with Site() as site:
        hosting = [*HOSTING[:2], "--keys", site.start().keys, "--service", expected["service"]]
        cli("runs", "start", *hosting, "--files=.", "--state=there")
    assert (
        cli("runs", "report", "there/report.sealed", "--key=job.key")["weights_sha256"]
        == expected["weights_sha256"]
    )
