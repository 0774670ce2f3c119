"""Function instances and training runs as Kubernetes Jobs, and the chart for real platforms."""

import json
import shutil
from pathlib import Path

import pytest
import training
from node import POD_ID, get, kubectl, run
from parties import SIMULATED, probe, program, write
from product import attempt, cli, eventually

import cloister


def test_an_instance_of_a_function_is_a_job(release):
    key, registry = cloister.jobs.identity("user.identity"), str(release.home / "registry")
    volume = {"hostPath": {"path": registry}}
    release.upgrade(functions={"publishers": [key], "measurements": [SIMULATED], "volume": volume})
    shutil.copy(probe(), "probe.wasm")
    user = {"key": None, "write": ["/script"], "read": ["/run/probe/"], "run": ["probe"]}
    programs = {"probe": program(probe(), stdin="/script", read=["/script"])}
    write("echo.toml", name="echo", enclave=None, parties={"user": user}, programs=programs)

    def call(verb, *arguments):
        url = release.url("functions", 9443)
        return "functions", verb, url, *arguments, "--identity=user.identity"

    eventually(lambda: attempt(*call("register", "echo.toml")).returncode == 0)
    started = cli(*call("start", "echo.toml", "--party=user=me", "-o", "mine.toml"))
    assert started["url"] == release.url("functions", 9500) and len(release.pods("instance")) == 1
    party = cloister.jobs.connect(started["url"], "mine.toml", "user.identity")
    party.put("/script", b"read script")
    party.run()
    assert party.get("/run/probe/stdout") == b"read script 0\n"
    cli(*call("stop", started["id"]))
    eventually(lambda: not get("jobs") and not release.pods("instance"))

    cli(*call("start", "echo.toml", "--party=user=me", "-o", "other.toml"))
    assert release.evict(*release.pods("instance"))
    eventually(lambda: not cli(*call("list"))["instances"] and not get("jobs"))


def test_an_evicted_training_pod_resumes(release):
    training.prepare()
    recipe = ["--model=net.cfg", "--data=d.sealed", "--steps=3000"]
    ordered, volume = cli("runs", "deploy", "stripes", *recipe), release.home / "stripes"
    (volume / "files").mkdir(parents=True)
    for name in ordered["files"]:
        shutil.copy(name, volume / "files")
    run("chown", "-R", f"{POD_ID}:{POD_ID}", volume)
    it = {"service": ordered["service"], "volume": {"hostPath": {"path": str(volume)}}}
    release.upgrade(wait=False, training={"runs": {"stripes": it}})

    def report():
        done = attempt(
            "runs", "report", volume / "state/report.sealed", "--key=stripes.key", "--json"
        )
        return json.loads(done.stdout or "{}")

    eventually(lambda: report().get("steps"))
    assert release.evict(*release.pods("training"))
    kubectl("wait", "job/demo-run-stripes", "--for=condition=Complete", "--timeout=200s")
    assert "failed" not in get("job", "demo-run-stripes")["status"]
    assert sum(point["restarts"] for point in report()["history"]) == 1
    unbroken = training.train("--steps=3000")[-1]
    assert report()["weights_sha256"] == unbroken["weights_sha256"]


def test_a_training_pod_needs_no_volume(release):
    training.prepare()
    ordered = cli("runs", "deploy", "diskless", "--model=net.cfg", "--data=d.sealed")
    for name in ordered["files"]:
        release.bucket.fput_object("keys", f"run/files/{name}", name)
    it = {"service": ordered["service"], "bucket": "s3://keys/run"}
    release.upgrade(wait=False, training={"runs": {"diskless": it}})
    kubectl("wait", "job/demo-run-diskless", "--for=condition=Complete", "--timeout=200s")
    release.bucket.fget_object("keys", "run/state/report.sealed", "report.sealed")
    report = cli("runs", "report", "report.sealed", "--key=diskless.key")
    assert report["weights_sha256"] == training.train(state="local")[-1]["weights_sha256"]


def test_one_two_and_three_workers_give_the_same_bits_with_a_pod_evicted(release):
    training.prepare()
    unbroken = training.train("--steps=1000", "--mirror-every=0", state="unbroken")[-1]
    for workers in 1, 2, 3:
        name = f"by{workers}"
        recipe = ["--model=net.cfg", "--data=d.sealed", "--steps=1000", f"--workers={workers}"]
        ordered, volume = cli("runs", "deploy", name, *recipe), release.home / name
        (volume / "files").mkdir(parents=True)
        for file in ordered["files"]:
            shutil.copy(file, volume / "files")
            release.bucket.fput_object("keys", f"{name}/files/{file}", file)
        run("chown", "-R", f"{POD_ID}:{POD_ID}", volume)
        # With a bucket, the next pod starts with an empty folder.
        has_bucket, job = workers == 3, f"demo-run-{name}"
        place = {"volume": {"hostPath": {"path": str(volume)}}}
        place = {"bucket": f"s3://keys/{name}"} if has_bucket else place
        it = {"service": ordered["service"], "workers": workers, **place}
        release.upgrade(wait=False, training={"runs": {name: it}})
        if workers > 1:
            assert release.evict(training_pod(job, workers - 1))
        kubectl("wait", f"job/{job}", "--for=condition=Complete", "--timeout=280s")
        status = get("job", job)["status"]
        assert status["succeeded"] == workers and "failed" not in status
        for file in ["report.sealed", "trained.sealed"] * has_bucket:
            release.bucket.fget_object("keys", f"{name}/state/{file}", f"{volume}/state/{file}")
        collected = cli("runs", "collect", volume / "state", f"--key={name}.key")
        assert collected["weights_sha256"] == unbroken["weights_sha256"]
        assert (collected["restarts"] > 0) == (workers > 1)


def training_pod(job, index):
    """Waits until the pod with this index has begun to train, and gives its name."""
    labels = (
        f"-lbatch.kubernetes.io/job-name={job},batch.kubernetes.io/job-completion-index={index}"
    )

    def find():
        for pod in get("pods", labels):
            name, is_running = pod["metadata"]["name"], pod["status"]["phase"] == "Running"
            if is_running and "training from step" in kubectl("logs", name):
                return name
        return None

    return eventually(find, 120)


@pytest.mark.parametrize("platform", ["sgx", "tdx", "snp"])
def test_the_api_server_accepts_the_chart_for_real_platforms(release, platform):
    images = [
        f"images.{role}=it@sha256:{'0' * 64}" for role in ("tools", "keys", "serve", "train", "job")
    ]
    rest = ["sgx.groups={109}"]
    rest += [
        "training.runs.x.service=x",
        "training.runs.x.bucket=s3://x",
        "training.runs.x.workers=2",
    ]
    rest += ["confidentialVm.initData.serve=abc", *["controller.breaksAt=0"] * (platform != "sgx")]
    release.upgrade(wait=False, training={"runs": {}})
    text = release.render(",".join([f"platform={platform}", *images, *rest]))
    Path("real.yaml").write_text(text.replace("demo", "real").replace("v1beta2", "v1beta9"))
    made = json.loads(
        kubectl("create", "--dry-run=server", "-f", "real.yaml", "-o", "json")
        .replace("}\n{", "},{")
        .join("[]")
    )
    [pod] = [
        it["spec"]["template"]
        for it in made
        if (it["kind"], it["metadata"]["name"]) == ("Deployment", "real-server")
    ]
    [enclave] = [it for it in pod["spec"]["containers"] if it["name"] == "serve"]
    [job] = [it["spec"] for it in made if it["kind"] == "Job"]
    assert (job["completionMode"], job["template"]["spec"]["subdomain"]) == (
        "Indexed",
        "real-run-x",
    )
    assert "args" not in enclave and "envFrom" not in text
    if platform == "sgx":
        assert enclave["resources"]["limits"]["sgx.intel.com/epc"] == "256Mi"
    else:
        assert pod["spec"]["runtimeClassName"] == f"kata-qemu-{platform}"
        assert "subPath" not in text
        assert "abc" in pod["metadata"]["annotations"].values()


def test_a_mistaken_value_is_named(release):
    pinned = ",".join(
        f"images.{role}=it@sha256:0" for role in ("tools", "keys", "serve", "job", "train")
    )
    in_a_vm = f"platform=snp,controller.breaksAt=0,{pinned}"
    tagged = ",".join(f"images.{role}=it:1" for role in ("keys", "serve", "job", "train"))
    long = f"training.runs.{'x' * 53}"
    for values, cause in {
        "controller.breakAt=5": "breakAt",
        "server.replicas=2": "server",
        "servers.memory=33554432": "memory",
        "training.runs.x.workers=0": "workers",
        f"{long}.workers=2,{long}.bucket=s3://x": "shorter name",
        "training.runs.my_Run.service=x": "my_Run",
        f"platform=snp,controller.breaksAt=0,training.runs=null,{tagged}": "digest",
        f"{in_a_vm},training.runs.x.volume.emptyDir.medium=Memory": "would lose",
        "keys.volume.emptyDir.medium=Memory": "one of keys.store and keys.volume",
    }.items():
        with pytest.raises(AssertionError, match=cause):
            release.render(values)
