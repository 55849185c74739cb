"""The supervisor's end of one rank's sockets and pipes. Nothing here ever waits: a rank may be frozen."""

from __future__ import annotations

import codecs
import io
import socket
from collections.abc import Callable
from typing import Any

from everyrank._core.system import framing
from everyrank._launch.supervisor.rank_process import RankProcess

KEPT_BYTES = 512 * 1024
"""Half from the head, and half from the tail."""

_LONGEST_LINE = 64 * 1024
_CHUNK = 1 << 18
# So that a rank that writes without end cannot keep the loop from its deadline.
_MOST_CHUNKS = 8

Source = socket.socket | io.RawIOBase


def drain(source: Source, take: Callable[[bytes], object]) -> bool:
    """Hands over what has arrived. Returns False when nothing more can."""
    for _ in range(_MOST_CHUNKS):
        try:
            data = source.recv(_CHUNK) if isinstance(source, socket.socket) else source.read(_CHUNK)
        except BlockingIOError:
            data = None
        except OSError:
            data = b""
        if not data:
            return data is None
        take(data)
    return True


class Output:
    """One stream of one rank's output."""

    def __init__(self, prefix: str = "", echo: Callable[[str], object] | None = None) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0
        self._prefix = prefix
        self._echo = echo
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._line = ""

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = KEPT_BYTES // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -KEPT_BYTES // 2]
        if self._echo is not None:
            *lines, self._line = (self._line + self._decoder.decode(data)).split("\n")
            if lines:
                self._echo("".join(f"{self._prefix}{line}\n" for line in lines))
            if len(self._line) > _LONGEST_LINE:
                self.flush()

    def flush(self) -> None:
        """Echoes a last line that has no end."""
        if self._echo is not None and self._line:
            self._echo(f"{self._prefix}{self._line}\n")
            self._line = ""

    def text(self) -> str:
        lost = self._total - len(self._head) - len(self._tail)
        gap = f"\n[... {lost:,} bytes left out ...]\n".encode() if lost else b""
        return (self._head + gap + self._tail).decode("utf-8", "replace")


class Connection:
    def __init__(self, process: RankProcess, stdout: Output, stderr: Output) -> None:
        self.process = process
        self.stdout = stdout
        self.stderr = stderr
        self.dump = bytearray()
        self.unsent = bytearray()
        self._decoder = framing.Decoder()
        for connection in (process.life, process.channel, process.calls):
            connection.setblocking(False)

    def pipes(self) -> dict[Source, Callable[[bytes], object]]:
        pipes: dict[Source, Callable[[bytes], object]] = {
            self.process.stdout: self.stdout.add,
            self.process.stderr: self.stderr.add,
        }
        if self.process.stacks is not None:
            pipes[self.process.stacks] = self.dump.extend
        return pipes

    def read_pipes(self) -> None:
        for pipe, take in self.pipes().items():
            drain(pipe, take)

    def finish(self) -> tuple[str, str]:
        """What is kept of the rank's standard output and error."""
        self.read_pipes()
        self.stdout.flush()
        self.stderr.flush()
        return self.stdout.text(), self.stderr.text()

    def take_dump(self) -> str:
        dump = self.dump.decode("utf-8", "replace")
        self.dump.clear()
        return dump

    def receive(self) -> tuple[list[Any], bool]:
        """The messages that have arrived, and whether the channel is still open."""
        messages: list[Any] = []
        still_open = drain(self.process.channel, lambda data: messages.extend(self._decoder.feed(data)))
        return messages, still_open

    def exit_code(self) -> int | None:
        """Call it when `life` is readable. None means that the server has died."""
        self.process.life.settimeout(1)
        try:
            return int(framing.receive(self.process.life))
        except (EOFError, OSError):
            return None

    def send(self, message: object) -> None:
        self.unsent += framing.frame(message)
        self.push()

    def push(self) -> None:
        try:
            del self.unsent[: self.process.channel.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            # The rank has died, which its life socket will report.
            self.unsent.clear()
