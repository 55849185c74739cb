"""What the monitor's process and the processes that it follows say to each other."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from everyrank._core.model.spec import WorldSpec
from everyrank._core.system import framing

if TYPE_CHECKING:
    from everyrank._launch.fast_spawn.commands import PythonCommand

# The descriptors that a fork gets after the three standard ones. The first is a pipe that its parent, or its
# proxy, holds open. Only a process of multiprocessing's gets the second.
TETHER, TRACKER = 3, 4
_MOST_AT_ONCE = 200

inherited: list[int] = []


@dataclass(frozen=True)
class StartRequest:
    environment: dict[str, str]
    ignores: dict[int, bool]
    """Whether to ignore each signal, where that differs from the fork server."""
    target: bytes | PythonCommand
    """The bytes are the two pickles that `spawn` sends: the preparation, then the Process."""
    parent: int
    spec: WorldSpec
    """It says how to check. The process's launcher chooses the rest."""


@dataclass(frozen=True)
class InheritedDescriptor:
    """Stands for a descriptor in a pickle, since its number is another in the fork."""

    index: int

    def detach(self) -> int:
        return inherited[self.index]


@dataclass(frozen=True)
class StacksAvailable:
    """From now on the process answers the signal that asks for its stacks, which would have killed it."""


@dataclass(frozen=True)
class GroupJoined:
    rank: int
    size: int
    epoch: int
    store: object
    fake: bool = False
    """Its backend only pretends to have peers, so there is nothing to check."""
    restarted: bool = False
    """Its launcher has started it in place of an earlier process."""


@dataclass(frozen=True)
class ProgramEnded:
    """After sending this a rank waits briefly for any answer, which lets it exit."""

    code: int


def send_request(channel: socket.socket, request: StartRequest, descriptors: Sequence[int]) -> None:
    framing.send(channel, (request, len(descriptors)))
    for start in range(0, len(descriptors), _MOST_AT_ONCE):
        socket.send_fds(channel, [b"."], descriptors[start : start + _MOST_AT_ONCE])


def receive_request(channel: socket.socket) -> tuple[StartRequest, list[int]]:
    request, count = framing.receive(channel)
    descriptors: list[int] = []
    while len(descriptors) < count:
        _, more, _, _ = socket.recv_fds(channel, 1, _MOST_AT_ONCE)
        if not more:
            raise EOFError
        descriptors += more
    return request, descriptors
