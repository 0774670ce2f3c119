"""Driving the `cloister` program as its users do. Everything listens on loopback."""

import json
import os
import select
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CACHE = Path(os.environ["CLOISTER_CACHE"])
BINARY = os.environ["CLOISTER_BIN"]
HOSTING = ["--platform", "simulated", "--listen", "127.0.0.1:0"]


def unavailable(reason):
    """Skips a test whose outside data is missing. In CI nothing may be skipped."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared(path):
    found = ROOT.parent / "shared" / "data" / path
    if not found.exists():
        unavailable(f"../shared/data/{path} is not there")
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
    assert set(Path().iterdir()) == before
    return done.stderr


@contextmanager
def running(*arguments, log=None):
    """Starts a long-running command, and yields its first line with its `pid`."""
    line = [BINARY, *map(str, arguments), "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log) as process:
        try:
            assert select.select([process.stdout], [], [], 60)[0], "it did not start"
            yield {**json.loads(process.stdout.readline()), "pid": process.pid}
        finally:
            process.terminate()
        assert process.wait(10) == 0


class Site(ExitStack):
    """A key service in the current folder, with an owner who trusts it."""

    def start(self, log=None, through=lambda url: url):
        self.log = log
        self.keys = through(self.role("keys", "--store", "store")["url"])
        cli("init", "--keys", self.keys, "--simulated", "--force")
        return self

    def role(self, command, *arguments):
        return self.enter_context(running(command, *HOSTING, *arguments, log=self.log))

    def deploy(self, *arguments):
        self.service = cli("deploy", "svc", *arguments)["service"]
        return self.service

    def flags(self, models="."):
        return ["--models", models, "--keys", self.keys, "--service", self.service]

    def serve(self, *arguments, models="."):
        return self.role("serve", *self.flags(models), *arguments)["url"]


def address(url):
    host, port = url.removeprefix("https://").split(":")
    return host, int(port)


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
            sink.shutdown(socket.SHUT_WR)

    def accept():
        with suppress(OSError), ExitStack() as sockets:
            while True:
                near = sockets.enter_context(listener.accept()[0])
                far = sockets.enter_context(socket.create_connection(address(url)))
                for ends in (near, far), (far, near):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)
