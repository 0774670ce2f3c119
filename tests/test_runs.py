"""What the owner of an attested run gives its host, and accepts back."""

import shutil
import time
from pathlib import Path

import pytest
import training
from product import HOSTING, OTHER_CODE, attempt, cli, refused

import cloister

RECIPE = ["--model=net.cfg", "--data=d.sealed"]
KEY = "--key=job.key"


@pytest.fixture
def start(site):
    """Deploys the run `job` with more flags, and gives the command that a host starts it with."""
    training.prepare()

    def deploy(*flags):
        service = cli("runs", "deploy", "job", *RECIPE, *flags)["service"]
        hosting = [*HOSTING[:2], "--keys", site.keys, "--service", service]
        return ["runs", "start", *hosting, "--files=."]

    return deploy


def test_only_the_last_orders_own_finished_model_is_collected(site, start):
    cli(*start("--lr=0.01"), "--state=earlier")
    cli(*start(), "--state=run")
    shutil.copytree("run", "good")
    collect, foreign = ["runs", "collect", "run", KEY], "is not from the run that job.run describes"
    for handed in "job.start.sealed", "earlier/trained.sealed":
        shutil.copy(handed, "run/trained.sealed")
        refused(3, ["trained.sealed", foreign], *collect)
    shutil.copy("earlier/report.sealed", "run")
    refused(3, ["report.sealed", foreign], *collect)
    refused(3, foreign, "runs", "report", "run/report.sealed", KEY)
    assert cli("runs", "report", "run/report.sealed", KEY, "--any-run")["steps"] == 30
    refused(3, "wrong key", "plan", "job.start.sealed", KEY)

    refused(
        2, "not listed", "runs", "deploy", "job", *RECIPE, "--steps=6", "--measurement", OTHER_CODE
    )
    for _ in range(2):
        collected = cli("runs", "collect", "good", KEY)
    assert collected["sealed"] == "job.sealed"
    assert collected["weights_sha256"] == training.train()[-1]["weights_sha256"]
    found, expected = training.weights("job.sealed"), training.weights()
    assert all((found[name] == expected[name]).all() for name in expected)
    for sealed in "job.sealed", "good/trained.sealed":
        site.deploy(f"m={sealed}", KEY)
        assert cloister.connect(site.serve()).metadata("m").labels[0] == "secret top"

    cli(*start("--lr=0.01"), "--state=earlier")
    refused(2, "job.sealed exists", "runs", "collect", "earlier", KEY)


def test_a_longer_order_goes_on_from_the_hosts_checkpoint_even_after_a_wrong_one(start):
    cli(*start("--steps=20"), "--state=run")
    assert "--schedule poly:2@20" in attempt("runs", "deploy", "job", *RECIPE, "--steps=24").stderr
    for wrong in "--steps=24", "--lr=0.3":
        refused(2, "other settings", *start(wrong), "--state=run")
    longer = ["--steps=30", "--schedule=poly:2@20,24"]
    for _ in range(2):
        cli(*start(*longer), "--state=run")
    collected = cli("runs", "collect", "run", KEY)
    assert collected["weights_sha256"] == training.train(*longer)[-1]["weights_sha256"]
    assert cli("runs", "report", "run/report.sealed", KEY)["restarts"] == 1


def test_an_unfinished_run_is_not_collected_and_resumes_after_the_same_order(start):
    with training.start(*start("--steps=300"), "--state=run") as run:
        while not Path("run/report.sealed").exists():
            assert run.poll() is None
            time.sleep(0.005)
        run.kill()
    shutil.copy("run/report.sealed", "early.sealed")
    given = {name: Path(name).read_bytes() for name in ("job.run", "job.start.sealed")}
    cli(*start("--steps=300"), "--state=run")
    assert given == {name: Path(name).read_bytes() for name in given}
    shutil.copy("early.sealed", "run/report.sealed")
    refused(3, "before the run's end", "runs", "collect", "run", KEY)
