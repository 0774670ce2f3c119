"""Clients that fall silent before their first request, at each stage of a connection."""

import os
import signal
import socket
import ssl
import urllib.request
from contextlib import suppress

import pytest
from product import address, cli, eventually, gauges

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
SETTINGS = b"\0\0\0\4\0\0\0\0\0"
BEFORE_TLS = [b"", b"\x16\3\1"]
AFTER_TLS = [b"", b"GET /v2 HT", PREFACE[:9], PREFACE, PREFACE + SETTINGS]
# Under every limit that would end such a connection anyway.
PATIENCE = 8


@pytest.fixture
def server(site, small):
    site.deploy("m.sealed", "--public")
    server = site.serve_with_metrics()
    cli("verify", server["url"], "--export", "service.pem")
    eventually(lambda: gauges(server["metrics"])["connections"] == 0)
    return server


def connect(server):
    return socket.create_connection(address(server["url"]), PATIENCE)


def secure(connection):
    context = ssl.create_default_context(cafile="service.pem")
    return context.wrap_socket(connection, server_hostname="127.0.0.1")


def silent(server, plain, secured):
    connections = [connect(server) for _ in plain] + [secure(connect(server)) for _ in secured]
    for connection, beginning in zip(connections, plain + secured, strict=True):
        connection.sendall(beginning)
    eventually(lambda: gauges(server["metrics"])["connections"] == len(connections))
    return connections


def is_ended(connection):
    with connection, suppress(ConnectionResetError):
        try:
            while connection.recv(1 << 16):
                pass
        except TimeoutError:
            return False
    return True


def test_they_do_not_keep_a_server_from_stopping(server):
    connections = silent(server, BEFORE_TLS, AFTER_TLS)
    os.kill(server["pid"], signal.SIGTERM)
    assert list(map(is_ended, connections)) == [True] * len(connections)


def test_they_lose_their_places_when_the_server_asks_for_them(server):
    connections = silent(server, [], AFTER_TLS)
    urllib.request.urlopen(server["metrics"].replace("/metrics", "/drain"), b"").close()
    assert list(map(is_ended, connections)) == [True] * len(connections)
    eventually(lambda: gauges(server["metrics"])["connections"] == 0)
