"""`cloister-enclave` and its images. What runs here is the test build, with the simulator."""

import hashlib
import json
import os
import re
import shutil
import struct
import subprocess
import uuid
from pathlib import Path

import models
import pytest
import training
from images import answers, booted, script, settings, trusted
from product import (
    ROOT,
    attempt,
    background,
    cli,
    eventually,
    free_port,
    gauges,
    tool,
    unavailable,
)

pytestmark = pytest.mark.slow


def of_a_server(site, **more):
    usual = {"listen": "127.0.0.1:0", "keys": site.keys, "service": site.service, "models": "."}
    return settings(**{**usual, "memory": "16MiB", **more})


def test_two_builds_in_different_folders_are_identical(built, tmp_path):
    copy = tmp_path / "another place"
    listed = subprocess.check_output(
        ["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    env = {**os.environ, "CARGO_TARGET_DIR": str(copy / "out"), "RUSTFLAGS": "-Ctarget-cpu=native"}
    script("build.py", "keys", "-o", "again", root=copy, env=env)
    shutil.rmtree(copy)
    digests = {
        hashlib.sha256(path.read_bytes()).hexdigest() for path in (Path("again"), built("keys"))
    }
    assert len(digests) == 1


def test_a_real_build_is_static_and_has_no_simulator(built):
    real, test = built("keys"), built("keys", "--simulated")
    assert (
        "statically linked" in subprocess.run(["ldd", real], capture_output=True, text=True).stdout
    )
    for mark in b"CLOISTER_SIMULATED_CHIP", b"cloister/simulated":
        assert mark in test.read_bytes() and mark not in real.read_bytes()
    assert b"cloister/store/" not in built("serve", "--simulated").read_bytes()
    done = subprocess.run(
        [real, settings(listen="127.0.0.1:0", store="store")],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 1 and "this is not an enclave" in done.stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"platform": "simulated"}, "unknown field `platform`"),
        ({"public": True}, "unknown field `public`"),
        ({"store": "state"}, "`store` is not a setting of this image"),
        ({"memory": "lots"}, "`memory` is wrong"),
        ({"threads": 0}, "line 6"),
        ({"service": "svc"}, "not a service ID"),
    ],
)
def test_settings_are_strict(built, small, site, change, cause):
    site.deploy("m.sealed")
    line = [built("serve", "--simulated"), of_a_server(site, **change)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and cause in done.stderr


def test_an_enclave_trains_to_the_bits_of_a_local_run(built, site):
    training.prepare()
    service = cli("runs", "deploy", "job", "--model=net.cfg", "--data=d.sealed")["service"]
    path = settings(keys=site.keys, service=service, models=".", state="there", memory="2MiB")
    subprocess.run([built("train", "--simulated"), path], check=True, timeout=120)
    report = cli("runs", "report", "there/report.sealed", "--key=job.key")
    assert report["weights_sha256"] == training.train()[-1]["weights_sha256"]


def test_both_roles_boot_and_serve_under_qemu(built, guest, small, minio):
    s3 = {
        f"s3.{name}": os.environ[f"AWS_{name.upper()}"]
        for name in ("access_key_id", "secret_access_key")
    }
    s3["s3.endpoint"] = f"http://127.0.0.1:{minio}"
    path = settings("keys.toml", listen="127.0.0.1:0", store="s3://keys/vm", **s3)
    with booted(built("keys", "--simulated"), guest, "keys", path) as keys:
        cli("init", "--keys", keys["url"], "--simulated")
        eventually(lambda: attempt("verify", keys["url"]).returncode == 0, 200)
        service = cli("deploy", "svc", "m.sealed")["service"]
        path = settings(
            listen="127.0.0.1:0",
            metrics=f"127.0.0.1:{free_port()}",
            keys=keys["url"],
            service=service,
            models=".",
            memory="200KiB",
        )
        with booted(built("serve", "--simulated"), guest, "serve", path) as server:
            connected = eventually(lambda: answers(server["url"]), 200)
            models.assert_close(connected.infer("m", {"x": "x.npy"}), small)
            cli("services", "delete", "svc")
            eventually(lambda: gauges(server["metrics"])["ready"] == 0)


def test_a_vm_without_a_disk_trains_into_a_bucket(built, guest, site, minio):
    training.prepare()
    service = cli("runs", "deploy", "job", "--model=net.cfg", "--data=d.sealed", "--steps=3")[
        "service"
    ]
    given = settings(
        keys=site.keys, service=service, models=".", state="s3://keys/run", memory="2MiB"
    )
    cli("fleet", "settings", given, "-o", "complete.toml")
    with booted(built("train", "--simulated"), guest, "train", "complete.toml"):
        eventually(lambda: cli("fleet", "sync", "s3://keys/run", "results")["files"] == 2, 100)
    report = cli("runs", "report", "results/report.sealed", "--key=job.key")
    assert report["weights_sha256"] == training.train("--steps=3")[-1]["weights_sha256"]


def firmware(path):
    """Debian's OVMF, changed to claim a table for the hashes of the kernel and initramfs."""
    if not (source := Path("/usr/share/ovmf/OVMF.fd")).exists():
        unavailable("there is no OVMF; `.ci/tools` installs it")
    data = bytearray(source.read_bytes())
    entry = data.rindex(uuid.UUID("7255371f-3a3b-4b04-927b-1da6efa8d454").bytes_le)
    struct.pack_into("<II", data, entry - 10, 0x810C00, 0x400)
    metadata = data.rindex(b"ASEV")
    [count] = struct.unpack_from("<I", data, metadata + 12)
    struct.pack_into("<III", data, metadata + 16 + 12 * (count - 1), 0x810000, 0x1000, 0x10)
    Path(path).write_bytes(data)
    return source, path


def test_the_measurement_on_sev_snp(built, guest):
    tool("sev-snp-measure")
    (kernel, modules), (plain, checking) = guest, firmware("checking.fd")
    for name, binary in (
        ("real", built("keys")),
        ("again", built("keys")),
        ("test", built("serve", "--simulated")),
    ):
        script("vm.py", "build", binary, "--modules", modules, "-o", name)
    script("vm.py", "build", built("keys"), "-o", "bare")

    def measure(image="real", vcpus=2, firmware=checking, code=0):
        shape = ["--vcpus", vcpus, "--vcpu-type", "EPYC-v4"]
        return script(
            "vm.py", "snp", image, "--firmware", firmware, "--kernel", kernel, *shape, code=code
        )

    assert trusted(measure()) == trusted(measure("again"))
    assert re.fullmatch(r"keys=snp:\w{96}\+0{64}", trusted(measure()))
    assert len({measure(), measure(vcpus=4), measure("bare")}) == 3
    assert "test build" in measure("test", code=2)
    # This firmware would boot any kernel under the same measurement.
    assert "OVMF" in measure(firmware=plain, code=2)


def test_a_build_for_gramine_needs_only_its_glibc(built):
    import sgx

    path = built("keys", "--gramine", "--simulated")
    listing = subprocess.check_output(["readelf", "--dynamic", path], text=True)
    needed = {f"lib/{name}" for name in re.findall(r"Shared library: \[(.*)]", listing)}
    assert "lib/libc.so.6" in needed and needed <= set(sgx.LIBRARIES)
    assert "keys" in subprocess.check_output([path, "--version"], text=True)
    assert "--gramine" in script("vm.py", "build", path, "-o", "image", code=2)


def test_the_image_for_nitro(built, guest):
    tool("eif_build")
    kernel, modules = guest
    for name in "a.eif", "b.eif":
        # It compares its own PCR0 with that of AWS's tool.
        script(
            "nitro.py",
            "build",
            built("keys"),
            "--kernel",
            kernel,
            "--modules",
            modules,
            "-o",
            name,
        )
    assert trusted(script("nitro.py", "measure", "a.eif")).startswith("keys=nitro:")
    assert Path("a.eif").read_bytes() == Path("b.eif").read_bytes()
    Path("b.eif").write_bytes(Path("a.eif").read_bytes()[:-5000])
    assert "damaged" in script("nitro.py", "measure", "b.eif", code=2)
    Path("old").write_bytes(kernel.read_bytes().replace(b"6.12.", b"4.14.", 1))
    assert "deadlock" in script(
        "nitro.py", "build", built("keys"), "--kernel=old", "-o", "c", code=2
    )


def test_the_container_image(built, small, site):
    script("container.py", "build", built("serve", "--simulated"), "-o", "image.tar")
    assert "test build" in script("container.py", "measure", "image.tar", code=2)
    shutil.unpack_archive("image.tar", "image", filter="data")
    subprocess.run(
        [tool("umoci"), "unpack", "--rootless", "--image", "image:latest", "bundle"], check=True
    )
    program, *arguments = json.loads(Path("bundle/config.json").read_text())["process"]["args"]
    site.deploy("m.sealed")
    of_a_server(site, listen=f"127.0.0.1:{(port := free_port())}")
    with background(f"bundle/rootfs{program}", *arguments):
        connected = eventually(lambda: answers(f"https://127.0.0.1:{port}"))
        models.assert_close(connected.infer("m", {"x": "x.npy"}), small)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("sgx.debug = false", "sgx.debug = true", "sgx.debug"),
        (
            "loader.argv = ",
            "loader.insecure__use_cmdline_argv = true #",
            "insecure__use_cmdline_argv",
        ),
        ("loader.argv = ", "loader.env.LANG = { passthrough = true } #", "passthrough"),
        ('"file:host/"', '"file:/"', "sgx.allowed_files"),
        ('uri = "file:cloister-enclave"', 'uri = "file:host/other"', "fs.mounts"),
        ('"error"', '"trace"', "loader.log_level"),
    ],
)
def test_a_manifest_that_gramine_would_sign_may_still_be_refused(built, old, new, name):
    import sgx

    text = sgx.template("keys")
    shutil.copy(built("keys"), "cloister-enclave")
    Path("cloister.manifest.sgx").write_text(text)
    assert "not safe" not in script("sgx.py", "measure", ".", code=2)
    Path("cloister.manifest.sgx").write_text(text.replace(old, new))
    assert name in script("sgx.py", "measure", ".", code=2).partition("not safe")[2]


def test_only_a_server_maps_the_hosts_memory_and_only_its_models():
    import sgx
    import tomllib

    text = sgx.template("serve")
    sgx.check(tomllib.loads(text), "serve")
    for role, wrong in [
        ("keys", text),
        ("serve", sgx.template("keys")),
        ("serve", text.replace(f"dev:{sgx.MODELS}", "dev:/dev/shm")),
        # Gramine would copy a mapping of an ordinary mount into the enclave.
        ("serve", text.replace('"untrusted_shm"', '"chroot"')),
    ]:
        with pytest.raises(sgx.Refusal, match=r"fs\.mounts"):
            sgx.check(tomllib.loads(wrong), role)
    driver = (ROOT / "crates/platform/src/drivers/gramine.rs").read_text()
    assert all(f'"{path}"' in driver for path in (f"/{sgx.MODELS}", "/mapped"))
    assert 'path = "/mapped"' in text
