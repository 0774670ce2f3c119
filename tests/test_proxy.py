"""Whom the proxy lends its credential to."""

import os
import socket
from contextlib import contextmanager

import pytest
from product import refused, running, unavailable

OTHER = 54321


@contextmanager
def as_user(user):
    """A socket belongs to the user who makes it."""
    if os.geteuid() != 0:
        unavailable("only root can act as another user")
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def ask(proxy, user):
    with as_user(user):
        connection = socket.socket()
    with connection, connection.makefile("rb") as answer:
        connection.settimeout(60)
        connection.connect(("127.0.0.1", int(proxy["grpc"].split(":")[1])))
        connection.sendall(
            b"GET /v2/models/m HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"
        )
        return int(answer.readline().split()[1]), answer.read().decode()


@pytest.mark.parametrize(
    ("flags", "statuses"),
    [
        ([], [200, 403, 403]),
        (["--allow-user", OTHER], [200, 200, 403]),
        (["--allow-user", "any"], [200, 200, 200]),
    ],
)
def test_only_its_own_user_and_those_that_are_named_may_call(site, small, flags, statuses):
    site.deploy("m.sealed")
    with running("proxy", url := site.serve(), "--listen", "127.0.0.1:0", *flags) as proxy:
        answers = [ask(proxy, user) for user in (0, OTHER, OTHER + 1)]
    assert [status for status, _ in answers] == statuses
    for status, text in answers:
        assert ("secret label" if status == 200 else "--allow-user 5432") in text
    refused(2, "id -u NAME", "proxy", url, "--allow-user", "ann")
