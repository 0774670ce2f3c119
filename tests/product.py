"""Driving the `cloister` program as its users do. Everything listens on loopback."""

import http.client
import json
import os
import select
import shutil
import socket
import ssl
import subprocess
import threading
import time
import urllib.request
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from prometheus_client.openmetrics.parser import text_string_to_metric_families

ROOT = Path(__file__).parent.parent
CACHE = Path(os.environ["CLOISTER_CACHE"])
BINARY = os.environ["CLOISTER_BIN"]
HOSTING = ["--platform", "simulated", "--listen", "127.0.0.1:0"]
OTHER_CODE = "simulated:" + "ab" * 32


def unavailable(reason):
    """Skips a test whose outside data is missing. In CI nothing may be skipped."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_emulated_epc():
    if os.sysconf("SC_PAGE_SIZE") != 4096:
        pytest.skip("an emulated EPC needs pages of 4 KiB, and some Arm kernels have larger ones")


def shared(path):
    found = ROOT.parent / "shared" / "data" / path
    if not found.exists():
        unavailable(f"../shared/data/{path} is not there")
    return found


def tool(name):
    return shutil.which(name) or unavailable(f"{name} is not on the PATH; `.ci/tools` installs it")


def eventually(check, seconds=60):
    """Waits for `check` to give something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := check()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.05)
    return found


def attempt(*arguments, **options):
    line = [BINARY, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, **options)


def cli(*arguments, **options):
    """Runs a command that must succeed, and returns its JSON."""
    done = attempt(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refused(code, causes, *arguments):
    """Runs a command that must exit with `code`, name `causes`, and print and write nothing."""
    before = set(Path().iterdir())
    done = attempt(*arguments)
    assert (done.returncode, done.stdout) == (code, ""), done.stderr
    for cause in [causes] if isinstance(causes, str) else causes:
        assert cause in done.stderr
    assert (
        {path for path in Path().iterdir() if path.suffix != ".seen"}
        <= before
        <= set(Path().iterdir())
    )
    return done.stderr


@contextmanager
def running(*arguments, log=None, wrapper=(), **options):
    """Starts a long-running command, and yields its first line with its `pid`."""
    line = [*wrapper, BINARY, *map(str, arguments), "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log, **options) as process:
        try:
            assert select.select([process.stdout], [], [], 60)[0], "it did not start"
            yield {**json.loads(process.stdout.readline()), "pid": process.pid}
        finally:
            process.terminate()
        assert process.wait(10) == 0


@contextmanager
def background(*line, **options):
    with subprocess.Popen(list(map(str, line)), stdin=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.kill()


class Site(ExitStack):
    """A key service in the current folder, with an owner who trusts it."""

    def start(self, log=None, through=lambda url: url):
        self.log, self.key_service = log, self.enter_context(ExitStack())
        self.keys = through(self.start_keys("127.0.0.1:0")["url"])
        cli("init", "--keys", self.keys, "--simulated", "--force")
        return self

    def start_keys(self, listen=None):
        """By default, at the address that it had."""
        hosting = ["--platform", "simulated", "--listen", listen or self.keys.split("//")[1]]
        started = running("keys", *hosting, "--store", "store", log=self.log)
        return self.key_service.enter_context(started)

    def stop_keys(self):
        self.key_service.close()

    def role(self, command, *arguments):
        return self.enter_context(running(command, *HOSTING, *arguments, log=self.log))

    def deploy(self, *arguments):
        self.service = cli("deploy", "svc", *arguments)["service"]
        return self.service

    def flags(self, models="."):
        return ["--models", models, "--keys", self.keys, "--service", self.service]

    def serve(self, *arguments, models="."):
        return self.role("serve", *self.flags(models), *arguments)["url"]

    def serve_with_metrics(self, *arguments):
        return self.role("serve", *self.flags(), "--metrics", "127.0.0.1:0", *arguments)

    def serve_for_stock_clients(self, *arguments):
        """Also with metrics. It leaves the service's certificate in service.pem."""
        server = self.serve_with_metrics(*arguments)
        cli("verify", server["url"], "--export", "service.pem")
        return server


def drain(server):
    urllib.request.urlopen(server["metrics"].replace("/metrics", "/drain"), b"").close()


def address(url):
    host, port = url.removeprefix("https://").split(":")
    return host, int(port)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def status(url, token=None, certificate=None, authority="service.pem", path="/v2/models/m"):
    """What a stock client gets that has the service's exported certificate."""
    context = ssl.create_default_context(cafile=authority)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    if certificate:
        context.load_cert_chain(certificate)
    with closing(http.client.HTTPSConnection(*address(url), context=context)) as connection:
        connection.request(
            "GET", path, headers={"authorization": f"Bearer {token}"} if token else {}
        )
        return connection.getresponse().status


def gauges(url, **labels):
    """The sums of the samples at `url` that have `labels`, as Prometheus's client reads them."""
    with closing(http.client.HTTPConnection(url.split("/")[2])) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    found = defaultdict(float)
    for sample in (sample for family in families for sample in family.samples):
        if labels.items() <= sample.labels.items():
            found[sample.name.removeprefix("cloister_")] += sample.value
    return found


def self_signed(path):
    """Writes a certificate and its key."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=x")
    dates = datetime(2020, 1, 1), datetime(2040, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
    pem = serialization.Encoding.PEM
    Path(path).write_bytes(
        certificate.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return path


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


@contextmanager
def wiretap(url, streams):
    """A TCP relay in front of `url`. Adds each direction of each connection to `streams`."""

    def pump(source, sink):
        seen = bytearray()
        streams.append(seen)
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                seen += piece
                sink.sendall(piece)
        # Also after a reset. Closing a socket that another thread reads tells its peer nothing.
        hang_up(sink)

    def hang_up(end):
        with suppress(OSError):
            end.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError), ExitStack() as sockets:
            while True:
                near = sockets.enter_context(listener.accept()[0])
                far = sockets.enter_context(socket.create_connection(address(url)))
                sockets.callback(hang_up, near)
                for ends in (near, far), (far, near):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def tls_payload(stream):
    """The bytes within a tapped stream's TLS records. Timing decides which writes share one."""
    position = total = 0
    while position < len(stream):
        length = int.from_bytes(stream[position + 3 : position + 5], "big")
        position, total = position + 5 + length, total + length - 17
    return total
