"""Replicas on a real MinIO, which is reached through a proxy that fails now and then."""

import http.client
import http.server
import json
import os
import random
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from product import BINARY, HOSTING, attempt, cli, free_port, refused, running

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small")]

STORE = ["--store", "s3://keys/cloister"]
WRITERS, WRITES = 8, 1000


@contextmanager
def proxy(port, mishap):
    """`mishap` says of each request whether it is `refused`, `unanswered` once it has taken
    effect, answered with `failed` all the same, or passed on `unconditional`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def relay(self):
            body, fate = self.rfile.read(int(self.headers.get("content-length", 0))), mishap()
            if fate == "refused":
                return self.send_error(503)
            if fate == "unconditional" and self.headers["if-match"]:
                self.send_response(200)
                self.send_header("etag", '"0"')
                self.send_header("content-length", 0)
                return self.end_headers()
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as real:
                real.request(self.command, self.path, body, dict(self.headers))
                answer = real.getresponse()
                content = answer.read()
            if fate == "failed":
                return self.send_error(500)
            self.close_connection = fate == "unanswered"
            if not self.close_connection:
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                        self.send_header(name, value)
                self.send_header("content-length", len(content))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_PUT = do_DELETE = relay

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.server_port}")
            yield
        server.shutdown()


class Replicas(ExitStack):
    """Three, each on a chip of its own."""

    def __init__(self, chips="abc"):
        super().__init__()
        self.chips, self.processes = chips, {}
        self.urls = [f"https://127.0.0.1:{free_port()}" for _ in chips]
        self.callback(lambda: [self.kill(number) for number in list(self.processes)])

    def start(self, number):
        url = self.urls[number]
        peers = [f"--peer={other}" for other in self.urls if other != url]
        line = [
            BINARY,
            "keys",
            "--json",
            "--platform",
            "simulated",
            "--listen",
            url.split("//")[1],
            *STORE,
            *peers,
        ]
        env = {**os.environ, "CLOISTER_SIMULATED_CHIP": self.chips[number]}
        with Path("replicas.log").open("a") as log:
            self.processes[number] = subprocess.Popen(
                line, stdout=subprocess.PIPE, stderr=log, env=env
            )

    def identity(self, number):
        line = self.processes[number].stdout.readline()
        assert line, Path("replicas.log").read_text()[-3000:]
        return json.loads(line)["identity"]

    def start_all(self):
        for number in range(len(self.chips)):
            self.start(number)
        return {self.identity(number) for number in range(len(self.chips))}

    def kill(self, number):
        with self.processes.pop(number) as process:
            process.kill()


@pytest.mark.parametrize("chips", ["abc", ["none"] * 3], ids=["sealing", "not sealing"])
@pytest.mark.parametrize("again", range(3))
def test_replicas_that_start_at_once_agree_on_one_key(minio, chips, again):
    with Replicas(chips) as replicas:
        [identity] = replicas.start_all()
        for version, url in enumerate(replicas.urls, 1):
            cli("init", "--keys", url, "--simulated", "--key-service", identity, "--force")
            assert cli("deploy", "svc", "m.sealed")["version"] == version


def test_no_acknowledged_write_is_lost_to_kills_and_storage_errors(minio):
    chance, events, done = random.Random(5), Counter(), threading.Event()

    def mishap():
        fate = chance.choices([None, "refused", "unanswered", "failed"], [91, 3, 3, 3])[0]
        events[fate] += 1
        return fate

    def kill_at_random():
        while not done.wait(chance.uniform(0.1, 0.6)):
            replicas.kill(number := chance.randrange(3))
            events["killed"] += 1
            replicas.start(number)
            assert replicas.identity(number) == identity

    def write(writer):
        """Each write invites a client. Two writers share each service, and all share the head."""
        acknowledged, own = [], random.Random(writer)
        for number in range(2 * WRITES):
            name = f"c{writer}-{number}"
            trust = [
                "--trust",
                f"writer{writer}/{own.randrange(3)}.toml",
                "--identity",
                "owner.identity",
            ]
            result = attempt(
                "services",
                "invite",
                f"s{writer // 2}",
                name,
                "-o",
                f"writer{writer}/{name}",
                *trust,
            )
            assert result.returncode in (0, 1), result.stderr
            acknowledged += [name] * (result.returncode == 0)
            if len(acknowledged) == WRITES // WRITERS:
                return acknowledged
        pytest.fail("nearly all writes failed")

    with proxy(minio, mishap), Replicas() as replicas:
        [identity] = replicas.start_all()
        cli("init", "--keys", replicas.urls[0], "--simulated", "--key-service", identity)
        for service in range(WRITERS // 2):
            cli("deploy", f"s{service}", "m.sealed")
        for writer in range(WRITERS):
            Path(f"writer{writer}").mkdir()
            for number, url in enumerate(replicas.urls):
                text = Path("trust.toml").read_text().replace(replicas.urls[0], url)
                Path(f"writer{writer}/{number}.toml").write_text(text)

        with ThreadPoolExecutor(WRITERS + 1) as pool:
            killer = pool.submit(kill_at_random)
            try:
                written = list(pool.map(write, range(WRITERS)))
            finally:
                done.set()
            killer.result()
        print(events)
        assert min(events[event] for event in ("killed", "refused", "unanswered", "failed")) > 0

        for number in range(3):
            replicas.kill(number)
        assert replicas.start_all() == {identity}
        for number in range(3):
            flags = ["--trust", f"writer0/{number}.toml", "--identity", "owner.identity"]
            services = cli("services", "list", *flags)["services"]
            for writer, names in enumerate(written):
                service = services[writer // 2]
                assert set(names) <= {client["name"] for client in service["clients"]}
                assert service["version"] > len(service["clients"])
        service = ["--models", ".", "--keys", replicas.urls[1], "--service", services[0]["service"]]
        with running("serve", *HOSTING, *service) as server:
            cli(
                "infer",
                server["url"],
                "--input",
                "x.npy",
                "--trust",
                f"writer0/{written[0][0]}/trust.toml",
            )


def test_a_store_that_cannot_be_used_says_why(minio, monkeypatch):
    refused(2, "no bucket", "keys", *HOSTING, "--store", "s3://other/cloister")
    with proxy(minio, lambda: "unconditional"):
        refused(2, "ignores If-Match", "keys", *HOSTING, *STORE)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    refused(2, "refuses the credentials", "keys", *HOSTING, *STORE)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    refused(2, "needs AWS_SECRET_ACCESS_KEY", "keys", *HOSTING, *STORE)
