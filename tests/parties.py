"""Writing policies, and playing their parties."""

import functools
import http.client
import json
import re
import ssl
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import guests
from product import HOSTING, address, cli, running

import cloister

TRUST = guests.HERE / "trust.toml"
SIMULATED = re.findall(r"simulated:\w+", TRUST.read_text())[0]
ENCLAVE = {"simulated": True, "measurements": [SIMULATED]}
NATIVES = ["infer", "train", "average", "unseal"]
# WASI's numbers.
ACCESS, EXISTS, FAULT, LOOP, ABSENT, NO_SPACE, NOT_SOCKET = 2, 20, 21, 32, 44, 51, 57
NOT_PERMITTED, NOT_CAPABLE = 63, 76

_BUILT = tempfile.TemporaryDirectory()


@functools.cache
def probe(native=False):
    """The path of guests/probe.c, built."""
    module = Path(_BUILT.name, f"{native}.wasm")
    guests.build(module, Path(__file__).parent / "guests/probe.c", *["-DNATIVE"] * native)
    return module


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def write(path="policy.toml", **terms):
    """A party gets a key, unless it is given `key=None`."""
    terms = {"version": 1, "name": "test", "enclave": ENCLAVE, **terms}
    terms["parties"] = {
        name: present({"key": cloister.jobs.identity(f"{name}.identity"), **party})
        for name, party in terms["parties"].items()
    }
    Path(path).write_text("".join(f"{k} = {toml(v)}\n" for k, v in present(terms).items()))
    return path


def present(entries):
    return {key: value for key, value in entries.items() if value is not None}


def program(module, **terms):
    return {"sha256": guests.digest(Path(module)), **terms}


@contextmanager
def instance(*flags, policy="policy.toml", **options):
    with running("job", "serve", policy, *HOSTING, *flags, **options) as started:
        yield started


def join(started, name):
    return cloister.jobs.connect(started["url"], identity=f"{name}.identity")


def as_party(name, verb, started, *arguments):
    """The words of a party's command."""
    return "job", verb, started["url"], *arguments, "--identity", f"{name}.identity"


@contextmanager
def stock(started, certificate=None, authority=None):
    """Python's own client, which makes none of the checks that ours does."""
    context = ssl.create_default_context(cafile=authority)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    if not authority:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        context.load_cert_chain(certificate)
    with closing(http.client.HTTPSConnection(*address(started["url"]), context=context)) as line:

        def call(method, path, body=None):
            line.close()
            line.request(method, f"/v1{path}", body)
            answer = line.getresponse()
            return answer.status, answer.read()

        call.line = line
        yield call


def pem(name):
    cli("job", "identity", f"{name}.identity", "--export", f"{name}.pem")
    return f"{name}.pem"


class Bench:
    """A job of one party, who may put in and read everything, and of the probe."""

    def __init__(self, party):
        self.party = party

    def run(self, *script):
        """Gives the outcome of each line."""
        self.party.put("/script", "".join(f"{line}\n" for line in script).encode())
        (self.exit,) = self.party.run(check=False)
        self.errors = self.party.get("/run/probe/stderr").decode()
        lines = self.party.get("/run/probe/stdout").decode().splitlines()
        return [int(line) if line.isdigit() else line for line in lines]


@contextmanager
def bench(inputs=(), limits=(), native=(), read=(), write_to=(), module=None):
    module = module or probe(bool(native))
    rights = {"read": ["/script", *read], "write": [*write_to], "native": [*native]}
    write(
        limits={"runs": 100, **dict(limits)},
        parties={"me": {"write": ["/"], "read": ["/"], "run": ["probe"]}},
        programs={"probe": program(module, stdin="/script", **rights)},
        files={"/script": {"rewritable": True}},
    )
    with instance() as started:
        party = join(started, "me")
        for path, source in {"/programs/probe.wasm": module, **dict(inputs)}.items():
            party.put(path, source)
        ready = Bench(party)
        ready.pid = started["pid"]
        yield ready
