"""All that the host can see in a full run holds no key, weight or input."""

import base64
import os
import shutil
from pathlib import Path

import models
import numpy as np
from product import HOSTING, Site, attempt, cli, running, wiretap

import cloister


def needles(small):
    """Short pieces of each secret, in each form that it could leak in."""
    found = {"a name": [b"secret_"], "a label": [b"secret label"], "a TLS key": [b"PRIVATE KEY"]}
    # How every P-256 private key in PKCS #8 goes on after its algorithm.
    found["a TLS key"].append(bytes.fromhex("046d306b0201010420"))
    for path in "m.key", "owner.identity", "ann/client.token":
        digits = Path(path).read_text().strip().split(":")[1]
        raw = bytes.fromhex(digits)
        found[path] = [raw[:8], digits[:16].encode(), base64.b64encode(raw)[:12]]
    tensors = {**models.small_weights(1), "the input": np.load("x.npy"), "the output": small["y"]}
    for name, tensor in tensors.items():
        rows = tensor.reshape(len(tensor), -1)
        # Weights are sealed in panels, which run along the outputs.
        lines = [tensor.ravel(), rows.T.ravel()]
        starts = range(0, tensor.size - 2, max(2, tensor.size // 64 * 2))
        found[name] = [line[start : start + 2].tobytes() for line in lines for start in starts]
        found[name] += [f"{value:.8f}"[:-2].encode() for value in tensor.ravel()[:8]]
    return found


def leaks(secrets, view):
    return {
        (name, place)
        for name, pieces in secrets.items()
        for place, data in view.items()
        if any(piece in data for piece in pieces)
    }


def test_the_host_sees_no_secret(small, monkeypatch):
    host, streams, view = Path("host"), [], {}
    (host / "tmp").mkdir(parents=True)
    shutil.copy("m.sealed", host)
    monkeypatch.setenv("TMPDIR", str((host / "tmp").absolute()))
    monkeypatch.setenv("RUST_LOG", "trace")
    with (host / "log").open("wb") as log, Site() as site:
        site.start(log, through=lambda url: site.enter_context(wiretap(url, streams)))
        site.deploy("m.sealed")
        server = site.role("serve", *site.flags(host), "--memory", "200KiB")
        url = site.enter_context(wiretap(server["url"], streams))

        cli("verify", url)
        cli("services", "invite", "svc", "ann")
        cli("infer", url, "--input", "x.npy", "--trust", "ann/trust.toml")
        other = {**os.environ, "CLOISTER_SIMULATED_CHIP": "none"}
        replica = ["keys", *HOSTING, "--store", "store", "--peer", site.keys]
        site.enter_context(running(*replica, log=log, env=other))
        cli("infer", url, "--input", "x.npy", "--output", "y.npz")
        models.assert_close(cloister.connect(url).infer("m", {"x": "x.npy"}), small)
        # Failures are where secrets slip into logs.
        assert attempt("infer", url, "--input", "x.npy", "--model", "other").returncode == 2
        with (host / "m.sealed").open("ab") as file:
            file.write(b"!")
        assert attempt("infer", url, "--input", "x.npy").returncode == 3
        for part in "cmdline", "environ":
            view[part] = Path(f"/proc/{server['pid']}/{part}").read_bytes()

    files = [path for root in (host, Path("store")) for path in root.rglob("*") if path.is_file()]
    view |= {str(path): path.read_bytes() for path in files}
    view |= {f"stream {number}": bytes(stream) for number, stream in enumerate(streams)}
    assert b"integrity check" in view["host/log"] and b"releasing" in view["host/log"]
    kinds = {path.name.partition("-")[0] for path in Path("store").iterdir()}
    assert kinds - {"servers"} == {"head", "sealed", "record", "history"}
    assert len(streams) >= 20 and max(map(len, streams)) > Path("x.npy").stat().st_size

    secrets = needles({"y": np.load("y.npz")["y"]})
    assert leaks(secrets, view) == set()
    # The search does find them where they are in the clear.
    owners = ["m.onnx", "labels.txt", "m.key", "owner.identity", "x.npy", "y.npz"]
    owners.append("ann/client.token")
    plain = leaks(secrets, {path: Path(path).read_bytes() for path in owners})
    assert {name for name, _ in plain} == secrets.keys() - {"a TLS key"}
