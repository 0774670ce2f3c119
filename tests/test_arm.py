"""The build for aarch64, under QEMU, beside this machine's own. `make test-arm` builds it."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import models
import numpy as np
import product
import pytest
import training
from images import answers, booted, script, settings, trusted
from parties import join
from product import CACHE, HOSTING, ROOT, Site, cli, eventually, running, shared, tool

import cloister

pytestmark = pytest.mark.slow

BUILD = Path(os.environ.get("CARGO_TARGET_DIR", "")) / "aarch64-unknown-linux-gnu/emulated"
SYSTEM = CACHE / "tools/arm"
ARM = ["--arch=aarch64", "--simulated"]
SETS = ["neoni8mm", "neondot", "neon", "portable"]


@contextmanager
def on_arm(cpu=None):
    """Within it, `cli` and `running` use the program for Arm. They start it at once."""
    qemu = f"{tool('qemu-aarch64-static')} {f'-cpu {cpu}' if cpu else ''}"
    (path := Path(f"on-{cpu}").absolute()).write_text(
        f'#!/bin/sh\nexec {qemu} "{BUILD}/cloister" "$@"\n'
    )
    path.chmod(0o755)
    with patch.object(product, "BINARY", path), patch.object(training, "BINARY", path):
        yield


@pytest.fixture
def guest():
    return next(SYSTEM.glob("boot/vmlinuz-*")), next(SYSTEM.glob("**/lib/modules/*"))


@pytest.mark.parametrize(
    ("cpu", "sets"), [(None, SETS), ("neoverse-n1", SETS[1:]), ("cortex-a72", SETS[2:])]
)
def test_each_cpu_gets_the_kernels_that_it_has(cpu, sets):
    from language import tiny_llama

    ask = ["run", cli("seal", tiny_llama("m"), "--quantize=q4_0")["sealed"], "--input=ids.npy"]
    np.save("ids.npy", np.arange(5, 16)[None])
    cli(*ask, "-o", "x86.npz")
    with on_arm(cpu):
        assert cli("doctor")["kernels"] == sets
        cli(*ask, "-o", "arm.npz")
    found, expected = (np.load(name)["logits"] for name in ("arm.npz", "x86.npz"))
    assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()


@pytest.mark.parametrize("cipher", ["aegis-128x2", "aegis-128l", "aes-256-gcm"])
def test_sealed_files_pass_both_ways_and_the_cpu_does_the_aes(small, cipher):
    seal, run = ["seal", "m.onnx", "--cipher", cipher], ["--input=x.npy", "-o", "y.npz"]
    cli(*seal, "-o", "x86.sealed")
    with on_arm(), patch.dict(os.environ, QEMU_LOG="in_asm", QEMU_LOG_FILENAME="executed"):
        cli(*seal, "-o", "arm.sealed")
        cli("run", "x86.sealed", *run)
    models.assert_close(dict(np.load("y.npz")), small)
    # QEMU lists each instruction that it translates, as a word or as bytes. These are `aese`.
    executed = Path("executed").read_text()
    assert re.search(r"4e284[89ab]\w\w|OBJD-T: (\w{8})*\w\w4[89ab]284e", executed)
    cli("run", "arm.sealed", *run)
    models.assert_close(dict(np.load("y.npz")), small)


def test_an_attested_resnet_and_smollm_answer_as_on_x86(trained):
    import smollm

    resnet, chat = trained("resnet18"), smollm.fetch(CACHE / "models/SmolLM2-135M-Instruct")
    cli("seal", resnet, "-o", "resnet.sealed", "--preprocess=imagenet")
    cli("seal", chat, "-o", "chat.sealed", "--quantize=q8_0")
    with Site() as site:
        with on_arm():
            site.start().deploy("resnet.sealed", "chat.sealed", "--audit")
            urls = [site.serve("--memory=64MiB", "--audit=log")]
        urls.append(site.serve("--memory=64MiB", "--audit=log"))
        photo = {"input": resnet.with_name("cat.png")}
        arm, x86 = (cloister.connect(url, receipts=True) for url in urls)
        answer = arm.infer("resnet", photo)
        models.assert_close(answer, x86.infer("resnet", photo))
        assert cloister.check_receipt(answer.transcript)[0].model == "resnet"
        prompt = "The capital of France is"
        texts = [
            "".join(
                token.text for token in it.generate("chat", prompt, max_tokens=4, temperature=0)
            )
            for it in (arm, x86)
        ]
        assert texts[0] == texts[1] and "Paris" in texts[0]
    assert len(cli("audit", "log", "--offline")["records"]) == 4


def test_a_run_that_is_killed_on_x86_ends_on_arm_with_the_same_bits():
    training.prepare()
    flags = ["--steps=200", "--optimizer=adamw", "--schedule=cosine", "--lr=0.003"]
    expected = training.train(*flags, state="unbroken")
    with training.start(*training.command(*flags)) as run:
        while json.loads(run.stdout.readline())["step"] < 150:
            pass
        run.kill()
    with on_arm():
        *steps, result = training.train(*flags, "--threads=2", "--memory=2MiB")
    assert len(steps) > 10 and steps == expected[-len(steps) - 1 : -1]
    assert result["weights_sha256"] == expected[-1]["weights_sha256"]


def test_a_job_finds_objects_in_a_video():
    import clips
    import tomllib
    import video

    cfg, labels = shared("darknet/yolo-fastest-1.1.cfg"), shared("darknet/coco.names")
    tool("ffmpeg"), tool("minio")
    clips.film(clip := Path("clip.h264").absolute(), frames=3, height=360)
    function = video.package(Path().absolute(), cfg, labels)
    expected, _ = video.detect(Path().absolute(), function, clip)
    # The function service would start a program for x86, so the maker takes its part.
    policy = Path("policy.toml").read_text()
    service = tomllib.loads(policy)["parties"]["function-service"]["key"]
    Path("policy.toml").write_text(
        policy.replace(service, cloister.jobs.identity("maker.identity"))
    )
    with on_arm(), running("job", "serve", "policy.toml", *HOSTING) as instance:
        maker, fetcher, camera = (join(instance, it) for it in ("maker", "fetcher", "camera"))
        maker.put("/programs/detect.wasm", Path("detect.wasm"))
        for name in "yolo.sealed", "yolo.key":
            maker.put(f"/model/{name}", Path(name))
        fetcher.put("/in/clip.sealed", Path("clip.sealed"))
        camera.put("/in/clip.key", Path("clip.key"))
        camera.run()
        found = [json.loads(it)["boxes"] for it in camera.get("/run/detect/stdout").splitlines()]
    assert len(found) == 3 and all(found)
    for own, theirs in zip(found, expected, strict=True):
        assert own == [pytest.approx(box, abs=0.01, rel=1e-3) for box in theirs]


def test_the_python_package(small, site):
    site.deploy("m.sealed")
    version = next(SYSTEM.glob("usr/bin/python3.*")).name.removeprefix("python")
    wheels = ["--platform=manylinux_2_28_aarch64", "--python-version", version, "--no-deps"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "-t", "site", *wheels, "numpy"], check=True
    )
    shutil.copytree(ROOT / "python/cloister", "site/cloister")
    shutil.copy(BUILD / "libcloister_native.so", "site/cloister/_native.abi3.so")
    program = """if True:
        import cloister, numpy, platform, sys
        assert platform.machine() == "aarch64"
        x = {"x": numpy.load("x.npy")}
        numpy.savez("local.npz", **cloister.Model(cloister.seal("m.onnx", "n.sealed")).run(x))
        numpy.savez("served.npz", **cloister.connect(sys.argv[1]).infer("m", x))
    """
    line = [tool("qemu-aarch64-static"), "-L", SYSTEM, SYSTEM / f"usr/bin/python{version}"]
    variables = os.environ | {"PYTHONPATH": "site"}
    subprocess.run([*line, "-c", program, site.serve()], env=variables, check=True)
    for name in "local.npz", "served.npz":
        models.assert_close(dict(np.load(name)), small)


def test_the_enclave_boots_and_serves(built, guest, small, site):
    site.deploy("m.sealed")
    given = {"keys": site.keys, "service": site.service, "models": ".", "memory": "200KiB"}
    path = settings(listen="127.0.0.1:0", **given)
    with booted(built("serve", *ARM), guest, "serve", path, "aarch64") as server:
        connected = eventually(lambda: answers(server["url"]), 200)
        models.assert_close(connected.infer("m", {"x": "x.npy"}), small)


@pytest.fixture
def measurable(built):
    """The test build without its mark, since the scripts refuse to measure that."""
    content = built("serve", *ARM).read_bytes()
    Path("serve").write_bytes(content.replace(b"this is a test build", b"only a stand-in here"))
    return "serve"


def test_the_image_for_graviton(measurable, guest):
    kernel, modules = guest
    for name in "a.eif", "b.eif":
        script(
            "nitro.py", "build", measurable, "--kernel", kernel, "--modules", modules, "-o", name
        )
    image = Path("a.eif").read_bytes()
    assert image == Path("b.eif").read_bytes() and image[7] & 1, "the flag for aarch64"
    assert trusted(script("nitro.py", "measure", "a.eif")).startswith("serve=nitro:")
    assert "aarch64" in script("nitro.py", "build", measurable, "--kernel=a.eif", "-o=c", code=2)
    assert "no sgx on aarch64" in script("build.py", "keys", *ARM, "--gramine", "-o=c", code=2)


def test_the_measurement_of_a_realm(measurable, guest):
    kernel, modules = guest
    script("vm.py", "build", measurable, "--modules", modules, "-o", "whole")
    script("vm.py", "build", measurable, "-o", "bare")
    # Debian's kernel is too old for a realm, which only matters to booting it.
    Path("Image").write_bytes(kernel.read_bytes().replace(b"version 6.12.", b"version 6.13."))

    def measure(image="whole", vcpus=2, kernel="Image", code=0):
        shape = ["--kernel", kernel, "--vcpus", vcpus, "--memory=512M", "--dtb=realm.dtb"]
        return script("vm.py", "cca", image, *shape, code=code)

    assert re.fullmatch(r"serve=cca:\w{64}(\.0{64}){4}\+0{128}", trusted(measure()))
    assert (ROOT / "deploy/kernel-cmdline").read_bytes().strip() in Path("realm.dtb").read_bytes()
    assert len({measure(), measure(), measure(vcpus=4), measure("bare")}) == 3
    assert "6.13" in measure(kernel=kernel, code=2)
    flags = ["--firmware=x", "--kernel=x", "--vcpus=1", "--vcpu-type=x"]
    assert "no snp on aarch64" in script("vm.py", "snp", "whole", *flags, code=2)


def test_one_container_image_for_both_architectures():
    script("container.py", "tools", product.BINARY, "-o", "x86.tar")
    script("container.py", "tools", BUILD / "cloister", "-o", "arm.tar")
    assert "two of" in script("container.py", "join", "arm.tar", "arm.tar", "-o=no.tar", code=2)
    script("container.py", "join", "x86.tar", "arm.tar", "-o", "both.tar")
    for arch in "amd64", "arm64":
        copy = ["--insecure-policy", "--override-arch", arch, "copy", "oci-archive:both.tar"]
        subprocess.run([tool("skopeo"), *copy, f"dir:{arch}"], check=True)
        [layer] = json.loads(Path(arch, "manifest.json").read_text())["layers"]
        shutil.unpack_archive(Path(arch, layer["digest"][7:]), arch, "tar", filter="data")
    assert Path("amd64/cloister/cloister").read_bytes() == Path(product.BINARY).read_bytes()
    line = [tool("qemu-aarch64-static"), "-L", "arm64", "arm64/cloister/cloister", "doctor"]
    assert "neon" in subprocess.check_output(line, text=True)
