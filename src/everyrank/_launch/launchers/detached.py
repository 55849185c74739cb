"""Ranks as plain child processes that connect back on loopback, for systems that cannot pass descriptors."""

from __future__ import annotations

import io
import secrets
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import IO

from everyrank._core.system import framing
from everyrank._core.system.process_trees import kill_tree
from everyrank._launch.launchers.forkserver.client import python_command
from everyrank._launch.supervisor.clock import Clock
from everyrank._launch.supervisor.rank_process import RankProcess, StartError
from everyrank._rank.worker import entry

_CONNECT_SECONDS = 120.0
_ROLES = 3


def start(environments: Sequence[Mapping[str, str]]) -> list[RankProcess]:
    tickets = [secrets.token_hex(entry.TICKET_LENGTH // 2) for _ in environments]
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as undo:
        children = []
        for ticket, environment in zip(tickets, environments, strict=True):
            child = subprocess.Popen(
                python_command(entry.__name__, listener.getsockname()[1]),
                env={**environment, entry.TICKET: ticket},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
            )
            undo.enter_context(child)
            undo.callback(kill_tree, child.pid)
            children.append(child)
        found = accept(listener, tickets, lambda: all(child.poll() is None for child in children))
        undo.pop_all()
    return [_hold(child, *connections) for child, connections in zip(children, found, strict=True)]


def accept(
    listener: socket.socket, tickets: Sequence[str], alive: Callable[[], bool]
) -> list[list[socket.socket]]:
    """Each ticket's channel, calls and tether. A connection without a ticket is dropped unread."""
    expected = [[ticket.encode() + bytes([role]) for role in range(_ROLES)] for ticket in tickets]
    wanted = {greeting for greetings in expected for greeting in greetings}
    found: dict[bytes, socket.socket] = {}
    clock = Clock()
    listener.settimeout(0.1)
    while len(found) < len(wanted):
        if not alive() or clock.now() > _CONNECT_SECONDS:
            for connection in found.values():
                connection.close()
            raise StartError("a rank's interpreter ended or hung before it had connected")
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            continue
        greeting = b""
        with suppress(OSError), connection.makefile("rb", buffering=0) as stream:
            connection.settimeout(5)
            while piece := stream.read(entry.TICKET_LENGTH + 1 - len(greeting)):
                greeting += piece
        if greeting in wanted and greeting not in found:
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            found[greeting] = connection
        else:
            connection.close()
    return [[found[greeting] for greeting in greetings] for greetings in expected]


def _hold(
    child: subprocess.Popen[bytes], channel: socket.socket, calls: socket.socket, tether: socket.socket
) -> RankProcess:
    """Threads do for this rank what a fork server does for its own."""
    life, ours = socket.socketpair()

    def report_death() -> None:
        with tether, suppress(OSError):
            framing.send(ours, child.wait())
            ours.shutdown(socket.SHUT_WR)

    def kill_on_request() -> None:
        with ours:
            with suppress(OSError):
                ours.recv(1)
            if child.poll() is None:
                kill_tree(child.pid)
            reporter.join()

    reporter = threading.Thread(target=report_death, daemon=True)
    reporter.start()
    threading.Thread(target=kill_on_request, daemon=True).start()
    assert child.stdout is not None and child.stderr is not None
    return RankProcess(life, channel, calls, relay(child.stdout), relay(child.stderr), None, child.pid)


def relay(pipe: IO[bytes]) -> io.RawIOBase:
    """The pipe's bytes on a socket, which Windows can wait for together with the others."""
    reader, writer = socket.socketpair()

    def copy() -> None:
        with pipe, writer, suppress(OSError):
            while data := pipe.read(1 << 16):
                writer.sendall(data)

    threading.Thread(target=copy, daemon=True).start()
    with reader:
        reader.setblocking(False)
        return reader.makefile("rb", buffering=0)
