"""Starting the workers of an attested run, and a proxy to put between two of them."""

import re
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from product import BINARY, background, cli, eventually, free_port


class Worker:
    def __init__(self, process, log):
        self.process, self.path = process, log

    @property
    def log(self):
        return self.path.read_text()

    def starts(self):
        """The steps from which it has trained."""
        return [int(step) for step in re.findall(r"training from step (\d+)", self.log)]

    def await_log(self, text):
        def has_said():
            is_running = self.process.poll() is None
            found = text in self.log
            assert found or is_running, self.log
            return found

        eventually(has_said)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Run(ExitStack):
    """A run of `net.cfg` on `d.sealed`. All workers that it starts end with it."""

    def __init__(self, keys, name="job"):
        super().__init__()
        self.keys, self.name, self.numbers = keys, name, count()

    def deploy(self, workers, *flags, model="net.cfg"):
        recipe = [f"--model={model}", "--data=d.sealed", f"--workers={workers}", *flags]
        self.service = cli("runs", "deploy", self.name, *recipe)["service"]
        self.peers = [f"127.0.0.1:{free_port()}" for _ in range(workers)]
        return self

    def command(self, *flags, state="run", platform="simulated"):
        hosting = ["--platform", platform, "--keys", self.keys, "--service", self.service]
        return ["runs", "start", *hosting, "--files=.", "--state", state, *flags]

    def spawn(self, *arguments, **options):
        log = Path(f"{self.name}-{next(self.numbers)}.log")
        with log.open("w") as errors:
            started = background(
                BINARY, *arguments, stdout=subprocess.DEVNULL, stderr=errors, **options
            )
            return Worker(self.enter_context(started), log)

    def start(self, rank, *flags, peers=None, **places):
        place = [f"--rank={rank}", f"--peers={','.join(peers or self.peers)}"]
        flags = flags if any("--threads" in flag for flag in flags) else [*flags, "--threads=1"]
        return self.spawn(*self.command(*place, *flags, **places))

    def start_all(self, *flags, **places):
        return [self.start(rank, *flags, **places) for rank in range(len(self.peers))]

    def collect(self, folder="run"):
        output = f"{self.name}-{next(self.numbers)}.sealed"
        return cli("runs", "collect", folder, f"--key={self.name}.key", "-o", output)


def finish(workers):
    for worker in workers:
        assert worker.process.wait(200) == 0, worker.log


def await_checkpoints(folder):
    """Waits until the checkpoint in `folder` has been written to a few more times."""
    seen, deadline = set(), time.monotonic() + 60
    while len(seen) < 8:
        assert time.monotonic() < deadline, "the run makes no progress"
        with suppress(FileNotFoundError):
            seen.add(Path(folder, "state").stat().st_mtime_ns)
        time.sleep(0.005)


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)))


@contextmanager
def proxy(address, edit=lambda record: record):
    """Yields its own address, and the TLS records that each connection has sent towards `address`.
    What `edit` returns is sent in a record's place."""
    connections = []

    def forward(near, far):
        connections.append(records := [])
        with near.makefile("rb") as stream:
            while len(head := stream.read(5)) == 5:
                records.append(head + stream.read(int.from_bytes(head[3:], "big")))
                far.sendall(edit(records[-1]))

    def backward(near, far):
        while piece := far.recv(1 << 16):
            near.sendall(piece)

    def pump(direction, *ends):
        with suppress(OSError):
            direction(*ends)
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError), ExitStack() as sockets:
            while True:
                near = sockets.enter_context(listener.accept()[0])
                try:
                    far = sockets.enter_context(connect(address))
                except ConnectionRefusedError:
                    near.close()
                    continue
                far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for direction in forward, backward:
                    threading.Thread(target=pump, args=[direction, near, far], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", connections
        listener.shutdown(socket.SHUT_RDWR)
