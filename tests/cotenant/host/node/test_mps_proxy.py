"""A pod's way to MPS. The test is both the pod and the daemon."""

import socket
import threading
from contextlib import ExitStack

import pytest

from cotenant.base.address import open_folder
from cotenant.host.node.mps_proxy import connect_client

GREETING, CREDENTIALS, NEW_CLIENT = b"OUTBHELL\0", b"OUTBCRED\0", b"\2\0\0\0"


@pytest.fixture
def ends(tmp_path):
    """The pod's and the daemon's ends of a connection, after the greeting."""
    with ExitStack() as stack:
        pipes = stack.enter_context(open_folder(tmp_path))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(f"{pipes}/control"), listener.listen(), listener.settimeout(60)
        pod, accepted = socket.socketpair(type=socket.SOCK_SEQPACKET)
        (proxy := threading.Thread(target=connect_client, args=[str(pipes), accepted])).start()
        stack.callback(proxy.join)
        daemon = stack.enter_context(listener.accept()[0])
        daemon.send(GREETING)
        assert stack.enter_context(pod).recv(99) == GREETING
        yield pod, daemon


def received(end):
    return list(iter(lambda: end.recv(99), b""))


def test_a_client_gets_its_connection_to_the_server_and_can_ask_no_more(ends):
    pod, daemon = ends
    for message in (CREDENTIALS, NEW_CLIENT, bytes(4) + b"ps\n"):
        pod.send(message)
    server, given = socket.socketpair()
    with server, given:
        assert [daemon.recv(99), daemon.recv(99)] == [CREDENTIALS, NEW_CLIENT]
        socket.send_fds(daemon, [b"OUTBCUFD\0"], [given.fileno()])
        assert received(daemon) == [bytes(4)]
        message, (file,), *_ = socket.recv_fds(pod, 99, 1)
        with socket.socket(fileno=file) as own:
            server.send(b"work")
            assert (message, own.recv(99), received(pod)) == (b"OUTBCUFD\0", b"work", [])


@pytest.mark.parametrize("command", [b"\1\0\0\0", b"\3\0\0\0", NEW_CLIENT + b"ps\n", b"quit\n"])
def test_no_other_request_reaches_the_daemon(ends, command):
    pod, daemon = ends
    pod.send(CREDENTIALS), pod.send(command)
    assert (received(daemon), received(pod)) == ([CREDENTIALS], [])


def test_the_pod_is_turned_away_if_there_is_no_daemon(tmp_path):
    pod, accepted = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with pod:
        connect_client(str(tmp_path), accepted)
        assert received(pod) == []
