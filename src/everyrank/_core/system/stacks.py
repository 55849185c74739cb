"""Reads the stacks that faulthandler dumps."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

MOST_THREADS = 100
"""faulthandler stops after this many."""

_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-fA-F]+)")
_FRAME = re.compile(r'\s+File "(.*)", line (\S+) in (.*)')


class StackFrame(NamedTuple):
    file: str
    line: int
    """0 where faulthandler does not know it."""
    function: str


Stack = Sequence[StackFrame]
"""Innermost frame first."""


def parse(dump: str) -> dict[int, Stack]:
    """Each thread's stack by its identifier. The newest thread comes first, so the main thread is last."""
    threads: dict[int, Stack] = {}
    frames: list[StackFrame] = []
    for line in dump.splitlines():
        if header := _THREAD.match(line):
            threads[int(header[1], 16)] = frames = []
        elif frame := _FRAME.match(line):
            frames.append(StackFrame(frame[1], int(frame[2]) if frame[2].isdigit() else 0, frame[3]))
    return threads
