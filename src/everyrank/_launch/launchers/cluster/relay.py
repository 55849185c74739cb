"""Carries one rank's streams over a link."""

from __future__ import annotations

import io
import queue
import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from everyrank._core.system import framing
from everyrank._launch.launchers.cluster.node_link import FrameKind, NodeLink
from everyrank._launch.supervisor.rank_process import RankProcess

WINDOW = 1 << 20
"""How far a rank may write ahead of the supervisor's reading. Then it waits, as it would on a pipe."""

_CHUNK = 1 << 18
_MOST_CHUNKS = 64
# The tap writes for every collective, and to wake up each time would take a core from the ranks.
_CALLS_MILLISECONDS = 10


def background(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name="everyrank-cluster", daemon=True)
    thread.start()
    return thread


class Relay:
    """An agent's end."""

    def __init__(self, link: NodeLink, number: int, process: RankProcess) -> None:
        self._link, self._number, self._process = link, number, process
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._state = threading.Condition()
        self._ahead = 0
        self._ended = self._dropped = False
        # A rank writes its calls and its output before its messages, and the supervisor relies on that.
        streams = {
            FrameKind.LIFE: process.life,
            FrameKind.CHANNEL: process.channel,
            FrameKind.STACKS: process.stacks,
            FrameKind.STDERR: process.stderr,
            FrameKind.STDOUT: process.stdout,
            FrameKind.CALLS: process.calls,
        }
        self._open = {kind: stream for kind, stream in streams.items() if stream is not None}
        self._threads = background(self._pass_down), background(self._pass_up)

    def tell(self, message: object) -> None:
        self._inbox.put(framing.frame(message))

    def taken(self, count: int) -> None:
        with self._state:
            self._ahead -= count
            self._state.notify()

    def signal(self, number: int) -> None:
        if not self._ended:
            self._process.signal(number)

    def frozen(self) -> bool:
        return not self._ended and self._process.frozen()

    def kill(self) -> None:
        self._process.kill()

    def drop(self) -> None:
        """Kills the rank, and returns when its streams may be closed."""
        self.kill()
        with self._state:
            self._dropped = True
            self._state.notify()
        self._inbox.put(b"")
        with suppress(OSError):
            self._process.channel.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()

    def _pass_down(self) -> None:
        with suppress(OSError):
            while data := self._inbox.get():
                self._process.channel.sendall(data)

    def _pass_up(self) -> None:
        busy = False
        while FrameKind.LIFE in self._open:
            poll = select.poll()
            for kind, stream in self._open.items():
                if kind is not FrameKind.CALLS or not busy:
                    poll.register(stream, select.POLLIN)
            poll.poll(_CALLS_MILLISECONDS if busy else None)
            with self._state:
                self._state.wait_for(lambda: self._ahead < WINDOW or self._dropped)
                if self._dropped:
                    return
            arrived = {kind: self._read(kind) for kind in list(self._open)}
            busy = bool(arrived.get(FrameKind.CALLS))
            if pieces := arrived[FrameKind.LIFE]:
                if not pieces[0] and not self._ended:
                    self._process.kill_group()
                self._ended = True
            for kind, pieces in reversed(arrived.items()):
                for piece in pieces:
                    self.taken(-len(piece))
                    self._link.send(kind, self._number, piece)

    def _read(self, kind: FrameKind) -> list[bytes]:
        """What has arrived. An empty piece is the stream's end."""
        stream, pieces = self._open[kind], []
        # One read empties a pipe.
        for _ in range(_MOST_CHUNKS if isinstance(stream, socket.socket) else 1):
            if (piece := _read_now(stream)) is None:
                break
            pieces.append(piece)
            if not piece:
                del self._open[kind]
                break
        return pieces


def _read_now(stream: socket.socket | io.RawIOBase) -> bytes | None:
    try:
        return (
            stream.recv(_CHUNK, socket.MSG_DONTWAIT)
            if isinstance(stream, socket.socket)
            else stream.read(_CHUNK)
        )
    except BlockingIOError:
        return None
    except OSError:
        return b""
