"""How a server takes connections, and ends them at each stage that a client may have reached."""

import http.client
import os
import signal
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest
from product import address, drain, eventually, gauges, status

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
SETTINGS = b"\0\0\0\4\0\0\0\0\0"
BEFORE_TLS = [b"", b"\x16\3\1"]
AFTER_TLS = [b"", b"GET /v2 HT", PREFACE[:9], PREFACE, PREFACE + SETTINGS]
# Under every limit that would end such a connection anyway.
PATIENCE = 8


@pytest.fixture
def server(site, small):
    site.deploy("m.sealed", "--public")
    server = site.serve_for_stock_clients()
    eventually(lambda: gauges(server["metrics"])["connections"] == 0)
    return server


def stop(server):
    os.kill(server["pid"], signal.SIGTERM)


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


def test_silent_clients_do_not_keep_a_server_from_stopping(server):
    connections = silent(server, BEFORE_TLS, AFTER_TLS)
    stop(server)
    assert list(map(is_ended, connections)) == [True] * len(connections)


def test_silent_clients_lose_their_places_when_the_server_asks_for_them(server):
    connections = silent(server, [], AFTER_TLS)
    drain(server)
    assert list(map(is_ended, connections)) == [True] * len(connections)
    eventually(lambda: gauges(server["metrics"])["connections"] == 0)


@pytest.mark.parametrize("end", [stop, drain])
@pytest.mark.parametrize("wish", ["close", "keep-alive"])
def test_a_refused_client_finishes_its_upload_and_learns_why(server, end, wish):
    body = bytes(16 << 20)
    head = f"POST /v2/models/other/infer HTTP/1.1\r\nhost: x\r\nconnection: {wish}\r\n"
    with secure(connect(server)) as connection:
        connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode())
        eventually(lambda: gauges(server["metrics"])["requests_total"] == 1)
        # Its end shows that the server has come to the other one too.
        witness = secure(connect(server))
        witness.sendall(PREFACE + SETTINGS)
        assert witness.recv(1)
        end(server)
        assert is_ended(witness)

        connection.sendall(body)
        with http.client.HTTPResponse(connection) as answer:
            answer.begin()
            assert answer.status == 404 and b"no such model" in answer.read()
        assert is_ended(connection)


def test_a_burst_of_clients_waits_to_be_accepted(server):
    with ExitStack() as burst:
        os.kill(server["pid"], signal.SIGSTOP)
        burst.callback(os.kill, server["pid"], signal.SIGCONT)
        for _ in range(500):
            burst.enter_context(connect(server))
    assert status(server["url"]) == 200
