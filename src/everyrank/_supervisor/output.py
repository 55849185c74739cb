"""One stream of one rank's output."""

from __future__ import annotations

import codecs
from collections.abc import Callable

KEPT_BYTES = 512 * 1024
"""Half from the head, and half from the tail."""

_LONGEST_LINE = 64 * 1024


class Output:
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
