"""A real S3 server on loopback."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from minio import Minio

BUCKET = "clips"


@contextmanager
def served(folder: Path) -> Iterator[Minio]:
    """Yields its owner's client."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    endpoint, user, password = f"{address[0]}:{address[1]}", "camera", secrets.token_hex()
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    (folder / "data" / BUCKET).mkdir(parents=True)
    line = ["minio", "server", "--quiet", "--certs-dir", "certs", "--address", endpoint, "data"]
    with subprocess.Popen(
        line, cwd=folder, env=os.environ | settings, stdout=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None and not listens(address):
                time.sleep(0.05)
            yield Minio(
                endpoint=endpoint,
                access_key=user,
                secret_key=password,
                secure=False,
                region="us-east-1",
            )
        finally:
            server.kill()


def listens(address: tuple[str, int]) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0
