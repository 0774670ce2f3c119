"""A real Kubernetes node that shares nothing with this machine, and the way into its network."""

import ctypes
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from argparse import Namespace
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from product import CACHE, ROOT, eventually, unavailable

ADDRESS = "10.200.0.1"
# The machine's user that is the node's root, and the one that is the chart's.
ROOT_ID = 200000
POD_ID = ROOT_ID + 65532
PAUSE = "#include <stdlib.h>\n#include <signal.h>\n#include <unistd.h>\n"
PAUSE += "int main(void) { signal(SIGTERM, _Exit); for (;;) pause(); }"


def run(*line, **options):
    done = subprocess.run([*map(str, line)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get(*arguments):
    found = json.loads(kubectl("get", *arguments, "-o", "json"))
    return found.get("items", found)


def describe():
    logs = "logs -lapp.kubernetes.io/name=cloister --all-containers --prefix --tail=3"
    lines = ["get pods,hpa,jobs -owide", "events --types=Warning", f"{logs} --ignore-errors"]
    done = [subprocess.run(["kubectl", *line.split()], capture_output=True) for line in lines]
    return "\n".join(it.stdout.decode()[-6000:] for it in done)


def pause_image(home):
    sys.path.insert(0, str(ROOT / "deploy"))
    import container

    run("cc", "-static", "-x", "c", "-", "-o", home / "pause", input=PAUSE)
    names = Namespace(name="localhost/pause:latest", output=home / "images/pause.tar")
    container.write(names, {"/pause": (home / "pause").read_bytes()}, ["/pause"], "/")


@cache
def service_address(service, namespace):
    return get("service", service, "-n", namespace)["spec"]["clusterIP"]


def address_of(labels):
    """Of [HOST.]SERVICE.NAMESPACE.svc.cluster.local. A host's changes with its pod."""
    match labels:
        case [service, namespace, "svc", "cluster", "local"]:
            return service_address(service, namespace)
        case [host, service, namespace, "svc", "cluster", "local"]:
            slices = get(
                "endpointslices", "-n", namespace, f"-lkubernetes.io/service-name={service}"
            )
            for end in (end for found in slices for end in found["endpoints"] or []):
                if end.get("hostname") == host and end["conditions"]["ready"]:
                    return end["addresses"][0]
    return None


def answer_names(server):
    """In place of CoreDNS, whose image cannot be pulled."""
    while True:
        query, asker = server.recvfrom(512)
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        address, record = None, b""
        with suppress(AssertionError):
            address = address_of(labels)
        if address and query[end + 1 : end + 3] == b"\0\1":
            record = bytes.fromhex("c00c 0001 0001 00000005 0004") + socket.inet_aton(address)
        head = bytes([0x85, 0x80 if address else 0x83, 0, 1, 0, bool(record), 0, 0, 0, 0])
        server.sendto(query[:2] + head + query[12 : end + 5] + record, asker)


@contextmanager
def started():
    """Yields the node's folder. This thread, and all that it starts, is then in its network."""
    if os.geteuid() or not (CACHE / "cluster/containerd").exists():
        unavailable("the node needs root, and what `.ci/tools` installs")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="node")))
        for name in "images", "tools":
            (home / name).mkdir()
        pause_image(home)
        shutil.copy(CACHE / "image.tar", home / "images")
        shutil.copy(Path(__file__).with_name("node.sh"), home)
        run("chown", "-R", f"{ROOT_ID}:{ROOT_ID}", home)
        home.chmod(0o755)

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen(["unshare", "--user", "cat"], **pipes))
        own = os.readlink("/proc/self/ns/user")
        eventually(lambda: os.readlink(f"/proc/{holder.pid}/ns/user") != own)
        for name in "uid_map", "gid_map":
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {ROOT_ID} 65536")
        # The cache may be in a folder that only this user can enter.
        line = ["unshare", "--mount", "sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"']
        line += ["-", CACHE / "cluster", home / "tools", "nsenter", "--user", f"-t{holder.pid}"]
        line += ["unshare", "-mnpui", "--kill-child", "--mount-proc", "bash", "node.sh", home]
        node = stack.enter_context(
            subprocess.Popen(line, cwd=home, env={"PATH": os.defpath}, **pipes)
        )
        assert node.stdout.readline() == b"ready\n", "".join(
            f"\n{log.name}:\n{log.read_text()[-1500:]}" for log in home.glob("*.log")
        )

        with open(f"/proc/{node.pid}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        os.environ["KUBECONFIG"] = str(home / "kubeconfig")
        os.environ["KUBECACHEDIR"] = os.environ["HELM_CACHE_HOME"] = str(home / "cache")
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        names = socket.socket(type=socket.SOCK_DGRAM)
        names.bind((ADDRESS, 53))
        threading.Thread(target=answer_names, args=[names], daemon=True).start()
        yield home
