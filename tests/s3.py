"""MinIO, with its files in the current folder and a bucket called `keys`."""

import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from product import eventually, free_port, tool

USER, PASSWORD = "tester", "not a secret"


def listens(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


@contextmanager
def server(host="127.0.0.1"):
    """Yields its port, and the variables that lead to it."""
    port = free_port()
    own = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    own |= {f"MINIO_{name}": "off" for name in ["UPDATE", "BROWSER", "CALLHOME_ENABLE"]}
    Path("minio/keys").mkdir(parents=True)
    line = [tool("minio"), "server", "--quiet", "--certs-dir=certs", f"--address={host}:{port}"]
    with subprocess.Popen([*line, "minio"], env=os.environ | own) as process:
        try:
            eventually(lambda: listens(host, port))
            credentials = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}
            yield port, {**credentials, "AWS_ENDPOINT_URL_S3": f"http://{host}:{port}"}
        finally:
            process.kill()


def client(port, host="127.0.0.1"):
    from minio import Minio

    return Minio(f"{host}:{port}", USER, PASSWORD, secure=False, region="us-east-1")
