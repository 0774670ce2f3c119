"""haproxy.cfg, for servers on this machine."""

import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


def port_of(url: str) -> str:
    return str(re.findall(r":(\d+)", url)[0])


@contextmanager
def haproxy(
    folder: Path,
    servers: Mapping[str, tuple[str, str]],
    agent: str | None,
    balance: str = "leastconn",
) -> Iterator[str]:
    """Yields its URL. `servers` has the URL and the metrics of some of a, b and c."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    text = Path(__file__).with_name("haproxy.cfg").read_text()
    text = text.replace("bind :8443", f"bind 127.0.0.1:{port}").replace("leastconn", balance)
    for number, name in enumerate("abc", 1):
        if name in servers:
            url, metrics = map(port_of, servers[name])
            text = text.replace(f"192.0.2.{number}:8443", f"127.0.0.1:{url} port {metrics}")
    text = re.sub(r".*192\.0\.2\..*\n", "", text)
    if agent:
        text = text.replace("agent-port 9100", f"agent-port {port_of(agent)}")
    else:
        text = re.sub(r" agent-.*", "", text)
    (folder / "haproxy.cfg").write_text(text)
    with subprocess.Popen(["haproxy", "-q", "-db", "-f", folder / "haproxy.cfg"]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.02)
            yield f"https://127.0.0.1:{port}"
        finally:
            process.kill()
