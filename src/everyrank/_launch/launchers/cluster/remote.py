"""The leader's view of another node, and of the ranks on it."""

from __future__ import annotations

import io
import itertools
import pickle
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._core.model.messages import Assignment
from everyrank._core.system import framing
from everyrank._launch.launchers.cluster.handshake import Hello
from everyrank._launch.launchers.cluster.node_link import FrameKind, NodeLink
from everyrank._launch.launchers.cluster.relay import WINDOW, background
from everyrank._launch.launchers.cluster.relocation import StartState
from everyrank._launch.supervisor.rank_process import RankProcess

SILENCE_SECONDS = 7.0
"""An agent that has sent no heartbeat for so long is lost."""

_STREAMS = (
    FrameKind.LIFE,
    FrameKind.CHANNEL,
    FrameKind.CALLS,
    FrameKind.STDOUT,
    FrameKind.STDERR,
    FrameKind.STACKS,
)


class RemoteNode:
    def __init__(self, hello: Hello, link: NodeLink, start_state: StartState) -> None:
        self.name = f"node {hello.node} ({hello.machine}, {link.there})"
        self.link = link
        self.start_state = start_state
        self.lost: str | None = None
        """How it was lost."""
        self.tell: Callable[[str], None] = print
        """Takes the agent's lines for the user."""
        self._place = f"on node {hello.node}"
        self.numbers = itertools.count(1)
        self.ranks: dict[int, RemoteProcess] = {}
        self._asked: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        link.socket.settimeout(SILENCE_SECONDS)
        self._listener = background(self._listen)

    @property
    def loss(self) -> str:
        return f"N{self.name[1:]} was lost: {self.lost}."

    def check(self) -> None:
        if self.lost is not None:
            raise UsageError(f"{self.loss} No world can be spread over the cluster; launch it again.")

    def ask(self, request: str, *arguments: object) -> Future[Any]:
        """Calls a method of the agent. The future's only error is a UsageError that names the node."""
        body = pickle.dumps((request, arguments))
        number, future = next(self.numbers), Future[Any]()
        with self._lock:
            self._asked[number] = future
        self.link.send(FrameKind.REQUEST, number, body)
        if self.lost is not None:
            self._fail_requests()
        return future

    def wait_until_gone(self) -> None:
        """To close on unread heartbeats would reset the connection, and might discard our last message."""
        self._listener.join(SILENCE_SECONDS)

    def _listen(self) -> None:
        try:
            while True:
                kind, number, body = self.link.receive()
                if kind is FrameKind.REPLY:
                    self._answer(number, *pickle.loads(body))
                elif kind is FrameKind.NEWS:
                    self.tell(pickle.loads(body).replace("everyrank: ", f"everyrank: {self._place}, ", 1))
                elif (process := self.ranks.get(number)) is not None:
                    process.arrivals.put((kind, body))
        except TimeoutError:
            self.lost = f"it was silent for {SILENCE_SECONDS:g} s"
        except Exception as error:
            self.lost = (getattr(error, "strerror", None) or str(error)).lower()
        self.link.cut()
        self._fail_requests()
        for process in list(self.ranks.values()):
            process.lose()

    def _answer(self, number: int, value: object, error: str | None) -> None:
        with self._lock:
            future = self._asked.pop(number)
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(UsageError(f"On {self.name}: {error}"))

    def _fail_requests(self) -> None:
        with self._lock:
            asked, self._asked = self._asked, {}
        for future in asked.values():
            future.set_exception(UsageError(self.loss))


class RemoteProcess(RankProcess):
    """Its sockets lead to two threads, which stand in for the rank."""

    def __init__(self, node: RemoteNode) -> None:
        pairs = [socket.socketpair() for _ in _STREAMS]
        life, channel, calls, *outputs = self._near = [near for near, _ in pairs]
        stdout, stderr, stacks = map(_as_pipe, outputs)
        super().__init__(life, channel, calls, stdout, stderr, stacks)
        self.number = next(node.numbers)
        self.arrivals: queue.SimpleQueue[tuple[FrameKind, bytes] | None] = queue.SimpleQueue()
        self._node = node
        self._far = {kind: far for kind, (_, far) in zip(_STREAMS, pairs, strict=True)}
        self._killed = False
        node.ranks[self.number] = self
        self._sender = background(self._pass_down)
        background(self._pass_up)

    def frozen(self) -> bool:
        with suppress(Exception):
            return bool(self._node.ask("frozen", self.number).result(timeout=1))
        return False

    def signal(self, number: int | None) -> None:
        if number is not None:
            self._node.link.send(FrameKind.SIGNAL, self.number, b"%d" % number)

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            self._node.link.send(FrameKind.KILL, self.number)

    def kill_group(self) -> None:
        """Nothing to do: its agent does that, and without the agent nobody can."""

    def wait(self) -> None:
        # Its exit code would wait behind output that nobody reads any more.
        _hang_up(self._near[1:])
        super().wait()

    def close(self) -> None:
        if self._node.ranks.pop(self.number, None) is not None:
            _hang_up(self._near)
            self.arrivals.put(None)
            super().close()
            for near in self._near:
                near.close()

    def lose(self) -> None:
        self.lost_with = self._node.name
        self.arrivals.put((FrameKind.LIFE, b""))

    def _pass_down(self) -> None:
        decoder = framing.Decoder()
        with suppress(OSError):
            while data := self._far[FrameKind.CHANNEL].recv(1 << 18):
                for message in decoder.feed(data):
                    if isinstance(message, Assignment):
                        message = self._node.start_state.send(message)
                    self._node.link.send(FrameKind.MESSAGE, self.number, pickle.dumps(message))

    def _pass_up(self) -> None:
        taken = 0
        while (arrival := self.arrivals.get()) is not None:
            kind, data = arrival
            with suppress(OSError):
                if data:
                    self._far[kind].sendall(data)
                else:
                    self._far[kind].shutdown(socket.SHUT_WR)
            if (taken := taken + len(data)) >= WINDOW // 4:
                self._node.link.send(FrameKind.TAKEN, self.number, b"%d" % taken)
                taken = 0
        self._sender.join()
        for far in self._far.values():
            far.close()


def _as_pipe(connection: socket.socket) -> io.RawIOBase:
    connection.setblocking(False)
    return connection.makefile("rb", buffering=0)


def _hang_up(connections: list[socket.socket]) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
