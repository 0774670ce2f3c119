"""The function service, and the client that does not trust it."""

import http.server
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from parties import SIMULATED, TRUST, instance, probe, program, write
from product import (
    BINARY,
    HOSTING,
    OTHER_CODE,
    attempt,
    cli,
    eventually,
    refused,
    running,
    self_signed,
)

import cloister

ROLES = {
    "user": {"key": None, "write": ["/script"], "read": ["/run/probe/"], "run": ["probe"]},
    "friend": {"key": None, "read": ["/run/probe/stdout"]},
}


def key(name):
    return cloister.jobs.identity(f"{name}.identity")


def function(path="echo.toml", **more):
    shutil.copy(probe(), "probe.wasm")
    shutil.copy(TRUST, "trust.toml")
    programs = {"probe": program(probe(), stdin="/script", read=["/script"])}
    return write(
        path, **{"name": "echo", "enclave": None, "parties": ROLES, "programs": programs, **more}
    )


def flags():
    people = [f"--publisher={key('maker')},{key('rival')}", f"--user={key('user')},{key('friend')}"]
    return ["functions", "serve", *HOSTING, "--registry=registry", *people]


def service(*more):
    return running(*flags(), *more)


def by(name, verb, served, *arguments):
    return "functions", verb, served["url"], *arguments, "--identity", f"{name}.identity"


def start(served, *more, name="echo.toml"):
    return by(
        "user", "start", served, name, "--party=user=me", f"--party=friend={key('friend')}", *more
    )


def children(served):
    return Path(f"/proc/{served['pid']}/task/{served['pid']}/children").read_text().split()


def test_register_restart_start_use_and_stop():
    with service() as served:
        published = cli(*by("maker", "register", served, function()))["function"]
        refused(2, "in use", *flags())
    assert published == cli("job", "check", "--function", "echo.toml")["function"]
    with service() as served:
        listed = {"function": published, "roles": ["friend", "user"], "publisher": key("maker")}
        assert cli(*by("user", "list", served)) == {"functions": [listed], "instances": []}
        assert cli(*by("user", "show", served, "echo"))["text"] == Path("echo.toml").read_text()
        first, second = (
            cli(*start(served, "-o", f"{n}.toml", name=name))
            for n, name in enumerate([published, "echo.toml"])
        )
        assert first["digest"] != second["digest"] and first["instance"] != second["instance"]
        assert len(children(served)) == 2

        user = cloister.jobs.connect(
            first["url"], "0.toml", "user.identity", instance=first["instance"]
        )
        user.put("/script", b"read script")
        user.run()
        friend = cloister.jobs.connect(first["url"], "0.toml", "friend.identity")
        assert friend.get("/run/probe/stdout") == b"read script 0\n"
        own = cloister.jobs.check("0.toml").learns["function-service"]
        assert own == {"reads": [], "through": [], "derived": []}

        assert len(cloister.functions.Client(served["url"], "friend.identity").instances()) == 2
        assert cloister.functions.Client(served["url"], "maker.identity").instances() == []
        refused(3, "only the user who started it", *by("friend", "stop", served, first["id"]))
        refused(2, "no instance", *by("maker", "stop", served, first["id"]))
        cli(*by("user", "stop", served, first["id"]))
        assert len(children(served)) == 1
        cli(*by("maker", "remove", served, "echo"))
        assert not [*Path("registry").glob("*/*")]
        refused(2, "no function", *start(served))


def test_a_stored_function_with_overlapping_rights_is_shown_but_not_started():
    with service() as served:
        cli(*by("maker", "register", served, function()))
        function(parties={**ROLES, "friend": {"key": None, "write": ["/script"]}})
        refused(2, "may both write", *by("maker", "register", served, "echo.toml"))
    record = Path("registry/functions/echo.json")
    text = Path("echo.toml").read_text()
    record.write_text(json.dumps({**json.loads(record.read_text()), "text": text}))
    with service() as served:
        shown = cli(*by("user", "show", served, "echo"))
        assert shown["text"] == text
        refused(2, "may both write", *start(served, name=shown["function"]))
        cli(*by("maker", "remove", served, "echo"))


def test_a_large_bundled_file_takes_no_memory_for_compiling():
    Path("table").write_bytes(bytes(4 << 20))
    function(files={"/table": program("table")})
    with service() as served:
        cli(*by("maker", "register", served, "echo.toml"))
        cli(*start(served))
        assert re.search(r'compile_memory = "\d+KiB"', Path("policy.toml").read_text())


def test_a_launcher_starts_the_enclaves_role():
    Path("launch").write_text(f'#!/bin/sh\nexec "{BINARY}" simulate job "$1"\n')
    Path("launch").chmod(0o755)
    function()
    with service("--launcher=./launch", "--enclave=trust.toml") as served:
        cli(*by("maker", "register", served, "echo.toml"))
        started = cli(*start(served))
        user = cloister.jobs.connect(started["url"], identity="user.identity")
        user.put("/script", b"read script")
        user.run()
        assert user.get("/run/probe/stdout") == b"read script 0\n"
        cli(*by("user", "stop", served, started["id"]))
        assert not children(served)
    Path("settings.toml").write_text('listen = "127.0.0.1:0"\nstore = "store"')
    refused(2, "not a setting of this image", "simulate", "job", "settings.toml")


def test_who_may_do_what():
    function()
    key("stranger")
    with service() as served:
        for verb in ("list",), ("show", "echo"), ("stop", "x"), ("remove", "echo"):
            refused(3, "not a user", *by("stranger", verb[0], served, *verb[1:]))
        refused(3, "may not register", *by("user", "register", served, "echo.toml"))
        old = cli(*by("maker", "register", served, "echo.toml"))["function"]
        refused(3, "another publisher's", *by("rival", "register", served, "echo.toml"))
        refused(3, "another publisher's", *by("rival", "remove", served, "echo"))
        refused(2, "NAME@DIGEST", *start(served, name="echo"))
        refused(2, "friend, user", *by("user", "start", served, "echo.toml", "--party=user=me"))
        refused(
            2,
            "the same key",
            *by("user", "start", served, "echo.toml", "--party=user=me", "--party=friend=me"),
        )
        refused(2, "from 1s to 1h", *start(served, "--lifetime=2h"))
        refused(2, "name another output", *start(served, "-o", "echo.toml"))

        cli(*by("maker", "register", served, function("new.toml", limits={"runs": 9})))
        for name in old, "echo.toml":
            refused(3, "read that one", *start(served, name=name))
        Path("probe.wasm").write_bytes(b"other")
        refused(3, "the function pins", *by("maker", "register", served, "echo.toml"))
        Path("trust.toml").write_text(f'simulated = true\nmeasurements = ["{OTHER_CODE}"]')
        refused(3, "trust file", *start(served, name="new.toml"))
        assert children(served) == []


def test_instances_share_the_budget_and_expire():
    with service("--memory=450MiB", "--wait=1s") as served:
        cli(
            *by(
                "maker",
                "register",
                served,
                function("big.toml", name="big", limits={"memory": "1GiB"}),
            )
        )
        refused(4, "raise --memory", *start(served, name="big.toml"))
        cli(*by("maker", "register", served, function()))
        with ThreadPoolExecutor() as pool:
            tried = [
                *pool.map(lambda n: attempt(*start(served, "-o", f"{n}.toml", "--json")), range(3))
            ]
        assert sorted(done.returncode for done in tried) == [0, 0, 1]
        assert any("try again later" in done.stderr for done in tried)
        first = next(json.loads(done.stdout) for done in tried if done.stdout)
        assert 3 * first["memory_bytes"] > 450 << 20 >= 2 * first["memory_bytes"]
        cli(*by("user", "stop", served, first["id"]))
        cli(*start(served, "--lifetime=2s"))
        eventually(lambda: len(cli(*by("user", "list", served))["instances"]) == 1)
        os.kill(int(children(served)[0]), signal.SIGKILL)
        eventually(lambda: not cli(*by("user", "list", served))["instances"])
        for _ in range(2):
            cli(*start(served))


def test_no_instance_outlives_a_service_that_is_killed():
    with subprocess.Popen([BINARY, *flags(), "--json"], stdout=subprocess.PIPE) as process:
        try:
            served = json.loads(process.stdout.readline())
            cli(*by("maker", "register", served, function()))
            url = cli(*start(served))["url"]
        finally:
            process.kill()
    eventually(lambda: attempt("job", "status", url, "--identity=user.identity").returncode == 1)


def test_the_python_package_starts_instances_too():
    function()
    with cloister.functions.dev("registry", publishers=[key("user")]) as url:
        client = cloister.functions.Client(url, "user.identity")
        assert [client.register("echo.toml")] == [each.function for each in client.functions()]
        started = client.start("echo.toml", {"user": "me", "friend": key("friend")}, lifetime=60)
        assert cloister.jobs.connect(
            started.url, started.policy, "user.identity"
        ).status().missing == ["/script"]
        client.stop(started)
        client.remove(started.function)
        assert client.instances() == client.functions() == []


@contextmanager
def liar(answer):
    """A service that starts nothing, and says what `answer` makes of the request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            fixed = {"id": "1", "function": "", "memory_bytes": 0, "seconds_left": 0}
            self.send_response(200)
            self.send_header(
                "content-length",
                len(body := json.dumps(request and fixed | answer(request["user"]))),
            )
            self.end_headers()
            self.wfile.write(body.encode())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(self_signed("liar.pem"))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield {"url": f"https://127.0.0.1:{server.server_port}"}
        server.shutdown()


@pytest.mark.parametrize(
    ("true", "false", "cause"),
    [
        ("", "", "another policy"),
        (
            '"/programs/probe.wasm"]',
            '"/programs/probe.wasm"], read = ["/"]',
            "not the function's part",
        ),
        (
            '"/programs/probe.wasm"]',
            '"/programs/probe.wasm", "/script"]',
            "not the function's part",
        ),
        ("FRIEND", "ab" * 32, "not the function's part"),
        ("NONCE", "an earlier one", "not the function's part"),
        ("version = 1", "version = 1\nlimits.runs = 2", "not the function's part"),
        (f'"{SIMULATED}"', f'"{SIMULATED}", "{OTHER_CODE}"', "trust file"),
    ],
)
def test_a_service_that_drafts_another_policy_is_found_out(true, false, cause):
    own = {"key": key("service"), "write": ["/programs/probe.wasm"], "quota": "1MiB"}
    roles = {name: {**role, "key": key(name)} for name, role in ROLES.items()}
    enclave = {"simulated": True, "measurements": [SIMULATED]}
    honest = Path(
        function(
            "honest.toml",
            nonce="NONCE",
            enclave=enclave,
            parties={**roles, "function-service": own},
        )
    )
    function()

    def answer(user):
        text = honest.read_text().replace(key("friend"), "FRIEND").replace(true, false)
        return {
            "url": started["url"],
            "policy": text.replace("NONCE", user["nonce"]).replace("FRIEND", key("friend")),
        }

    with instance(policy=honest) as started, liar(answer) as served:
        refused(3, cause, *start(served))
