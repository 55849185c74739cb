"""A start-up deadline does not count the time for which pytest was suspended."""

import socket
import threading
import time
from types import SimpleNamespace

import pytest

from everyrank._core.system import framing
from everyrank._launch.launchers import detached, mpi
from everyrank._launch.launchers.cluster import discovery, node_link
from everyrank._launch.launchers.forkserver import client
from everyrank._launch.supervisor import clock


@pytest.fixture
def after_a_day(monkeypatch):
    """Calls a function in a thread, once the clock has been read and has then jumped by a day."""
    readings = []

    def monotonic():
        readings.append(None)
        return time.monotonic() + 86400 * (len(readings) > 1)

    def later(action):
        def run():
            while len(readings) < 3 and time.monotonic() < until:
                time.sleep(0.01)
            action()

        until = time.monotonic() + 30
        threading.Thread(target=run, daemon=True).start()

    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=monotonic))
    yield later
    assert len(readings) >= 3


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def test_a_fork_servers_warm_up(after_a_day):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        after_a_day(lambda: framing.send(theirs, []))
        client.ForkServer(ours, 0).wait_until_warm()


def test_mpiruns_children(after_a_day, listener):
    after_a_day(lambda: socket.create_connection(listener.getsockname()).close())
    with mpi._accept(listener, SimpleNamespace(poll=lambda: None), None) as connection:
        assert connection.recv(1) == b""


def test_detached_ranks(after_a_day, listener):
    def connect():
        for role in range(3):
            with socket.create_connection(listener.getsockname()) as connection:
                connection.sendall(b"t" * 32 + bytes([role]))

    after_a_day(connect)
    [connections] = detached.accept(listener, ["t" * 32], lambda: True)
    assert len(connections) == 3
    for connection in connections:
        connection.close()


def test_a_clusters_followers(after_a_day, listener):
    after_a_day(lambda: node_link.enter(socket.create_connection(listener.getsockname()), b"secret").close())
    with discovery.Authenticator(listener, b"secret") as authenticator:
        authenticator.next(300).close()
