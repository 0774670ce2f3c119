"""A cloud's VM under QEMU, with OVMF, swtpm and a mock of the metadata service.

The VM's network is restricted: it reaches only those of our ports that it is given, at `HOST`.
"""

import base64
import hashlib
import http.server
import json
import re
import shutil
import subprocess
import threading
import time
import urllib.request
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from pathlib import Path

import s3
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_der_public_key
from product import background, eventually, tool

HOST = "10.0.2.100"
METADATA = f"http://{HOST}:80"
FIRMWARE = Path("/usr/share/OVMF")
GOAL_STATE = "<Incarnation>7</Incarnation><ContainerId>c</ContainerId><InstanceId>i</InstanceId>"
ATTESTATION_KEY = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|sign"


@contextmanager
def metadata_service(settings, token=None):
    """Answers as the three clouds document. Yields its port, and the requests that it got."""
    requests, google = [], {"metadata-flavor": "Google"}
    aws, agent = {"x-aws-ec2-metadata-token": "session"}, {"x-ms-version": "2012-11-30"}

    def role():
        # They last so briefly that they must be renewed.
        expiry = datetime.fromtimestamp(time.time() + 2, timezone.utc).isoformat()
        keys = {"AccessKeyId": s3.USER, "SecretAccessKey": s3.PASSWORD, "Token": ""}
        return json.dumps({**keys, "Expiration": expiry})

    routes = {
        "GET /computeMetadata/v1/instance/attributes/cloister-settings": (google, lambda: settings),
        "GET /computeMetadata/v1/instance/service-accounts/default/token": (
            google,
            lambda: json.dumps({"access_token": token, "expires_in": 3600}),
        ),
        "GET /metadata/instance/compute/userData": (
            {"metadata": "true"},
            lambda: base64.b64encode(settings.encode()).decode(),
        ),
        "GET /machine": (agent, lambda: GOAL_STATE),
        "POST /machine": (agent, lambda: ""),
        "PUT /latest/api/token": ({"content-length": "0"}, lambda: "session"),
        "GET /latest/user-data": (aws, lambda: settings),
        "GET /latest/meta-data/iam/security-credentials/": (aws, lambda: "role"),
        "GET /latest/meta-data/iam/security-credentials/role": (aws, role),
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            route = f"{self.command} {self.path.split('?')[0]}"
            requests.append((route, self.rfile.read(int(self.headers.get("content-length", 0)))))
            headers, content = routes.get(route, ({"no such": "route"}, None))
            is_right = all(self.headers[name] == value for name, value in headers.items())
            body = content().encode() if is_right else b""
            self.send_response(200 if is_right else 400)
            self.send_header("content-length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()


def provision(folder, cloud, factory):
    """Makes the state of a TPM as `cloud` hands it over, with tpm2-tools. The mock vendors at
    `factory` vouch for its key."""
    folder.mkdir()
    subprocess.run(
        [tool("swtpm_setup"), "--tpm2", "--tpmstate", folder, "--pcr-banks=sha256,sha384"],
        check=True,
        capture_output=True,
    )
    if cloud == "aws":
        return
    sockets = ["--server=type=unixio,path=tpm", "--ctrl=type=unixio,path=tpm.ctrl"]
    line = [
        tool("swtpm"),
        "socket",
        "--tpm2",
        "--tpmstate=dir=.",
        "--flags=startup-clear",
        *sockets,
    ]

    def tpm2(command, *arguments):
        line = [tool("tpm2"), command, "--tcti=swtpm:path=tpm", *map(str, arguments)]
        subprocess.run(line, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    def store(index, data):
        (folder / "data").write_bytes(data)
        tpm2("nvdefine", index, "-Co", "-s", len(data), "-a", "ownerread|ownerwrite")
        tpm2("nvwrite", index, "-Co", "-i", "data")

    with background(*line, cwd=folder):
        eventually((folder / "tpm.ctrl").exists)
        kind = "ecc256:ecdsa-sha256:null" if cloud == "gcp" else "rsa2048:rsassa-sha256:null"
        outputs = ["-c", "key", "--template-data=template", "-f", "der", "-o", "public"]
        tpm2("createprimary", "-Ce", "-G", kind, "-a", ATTESTATION_KEY, *outputs)
        key = load_der_public_key((folder / "public").read_bytes())
        if cloud == "gcp":
            point = key.public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)
            store(0x01C10002, urllib.request.urlopen(f"http://{factory}/gcp", point).read())
            store(0x01C10003, (folder / "template").read_bytes())
        else:
            modulus = key.public_numbers().n.to_bytes(256, "big")
            report = urllib.request.urlopen(f"http://{factory}/azure", modulus).read()
            tpm2("evictcontrol", "-c", "key", 0x81000003)
            # swtpm has no room for the padding.
            store(0x01400001, report.rstrip(b"\0"))
        tpm2("shutdown", "--clear")


class Vm(ExitStack):
    """Boots `disk` in the folder `name`, which has the TPM's state. `reaches` lists the ports
    that the VM may call, and `port` leads to its port 8443."""

    def boot(self, name, disk, settings, reaches, port=None, token=None):
        self.folder = folder = Path(name).absolute()
        if not (variables := folder / "variables").exists():
            shutil.copy(FIRMWARE / "OVMF_VARS_4M.fd", variables)
        metadata, self.requests = self.enter_context(metadata_service(settings, token))
        ports = {80: metadata, **{it: it for it in reaches}}
        network = [
            f"guestfwd=tcp:{HOST}:{near}-cmd:{tool('socat')} - tcp:127.0.0.1:{far}"
            for near, far in ports.items()
        ]
        network += [f"hostfwd=tcp:127.0.0.1:{port}-:8443"] * bool(port)
        for old in "control", "tpm.log", "console":
            (folder / old).unlink(missing_ok=True)
        tpm = [
            "--tpm2",
            "--tpmstate=dir=.",
            "--ctrl=type=unixio,path=control",
            "--log=file=tpm.log,level=20",
        ]
        self.enter_context(background(tool("swtpm"), "socket", *tpm, cwd=folder))
        eventually((folder / "control").exists)
        machine = [
            *(
                tool("qemu-system-x86_64"),
                "-nodefaults",
                "-display",
                "none",
                "-no-reboot",
                "-M",
                "q35",
            ),
            # QEMU 7.2 computes the upper half of a 256-bit AES round wrongly.
            *("-accel", "tcg", "-cpu", "max,-vaes", "-m", "768M", "-serial", "file:console"),
            *("-drive", f"if=pflash,format=raw,readonly=on,file={FIRMWARE}/OVMF_CODE_4M.fd"),
            *("-drive", "if=pflash,format=raw,file=variables"),
            *("-drive", f"if=none,id=disk,format=raw,readonly=on,file={Path(disk).absolute()}"),
            *("-device", "virtio-blk-pci,drive=disk,bootindex=0"),
            *("-chardev", "socket,id=tpm,path=control", "-tpmdev", "emulator,id=tpm,chardev=tpm"),
            *("-device", "tpm-crb,tpmdev=tpm"),
            *("-netdev", ",".join(["user,id=net,restrict=on", *network])),
            # An option ROM would be code in PCR 2.
            *("-device", "virtio-net-pci,netdev=net,romfile="),
        ]
        self.process = self.enter_context(background(*machine, cwd=folder))
        return self

    def says(self, pattern):
        """Waits for `pattern` on the console, and returns its match."""

        def find():
            has_ended, path = self.process.poll() is not None, self.folder / "console"
            text = path.read_text(errors="replace") if path.exists() else ""
            found = re.search(pattern, text)
            assert found or not has_ended, text
            return found

        return eventually(find, 400)

    def extended(self, bank):
        """The digests that each PCR was extended with, from the TPM's log of its commands."""
        digests, size = defaultdict(list), hashlib.new(bank).digest_size
        log = (self.folder / "tpm.log").read_text()
        for dump in re.findall(r"SWTPM_IO_Read: length \d+\n((?: *(?:[0-9A-F]{2} )+\n)+)", log):
            command = bytes.fromhex(dump)
            if command[6:10] == b"\0\0\x01\x82":
                rest = command[18 + int.from_bytes(command[14:18], "big") + 4 :]
                while rest:
                    length = {4: 20, 11: 32, 12: 48, 13: 64}[rest[1]]
                    digests[command[13]] += [rest[2 : 2 + length]] * (length == size)
                    rest = rest[2 + length :]
        return digests
