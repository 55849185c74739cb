"""Where a rank that is a fresh interpreter begins."""

from __future__ import annotations

import os
import socket
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from everyrank._rank.worker.lifecycle import serve

TICKET = "EVERYRANK_TICKET"
TICKET_LENGTH = 32


def main() -> NoReturn:
    """The arguments are three inherited descriptors, or a port on loopback to connect to."""
    numbers = [int(argument) for argument in sys.argv[1:]]
    del sys.argv[1:]
    if len(numbers) == 1:
        connect(numbers[0], os.environ.pop(TICKET))
    for descriptor in numbers:
        os.set_inheritable(descriptor, False)
    channel, calls, stacks = numbers
    serve(socket.socket(fileno=channel), socket.socket(fileno=calls), stacks)


def connect(port: int, ticket: str) -> NoReturn:
    """The ticket tells the supervisor which rank this is, and that it is one of its own."""
    channel, calls, tether = (socket.create_connection(("127.0.0.1", port)) for _ in range(3))
    for role, connection in enumerate((channel, calls, tether)):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(ticket.encode() + bytes([role]))
    threading.Thread(target=_die_with, args=(tether,), name="everyrank-tether", daemon=True).start()
    serve(channel, calls, 2)


def _die_with(tether: socket.socket) -> None:
    """This rank has no fork server, so it ends itself and its children when the supervisor has gone."""
    with suppress(OSError):
        tether.recv(1)
    from everyrank._core.system.process_trees import kill_tree

    kill_tree(os.getpid())
    os._exit(1)
