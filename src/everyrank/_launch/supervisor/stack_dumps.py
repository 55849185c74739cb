"""Asks ranks for their stacks, and reads the answers."""

from __future__ import annotations

import linecache
import signal
import time
from collections.abc import Mapping

from everyrank._core.system import oscalls, stacks
from everyrank._core.system.frames import is_harness_file, is_users_file
from everyrank._launch.supervisor.connection import Connection

_MOST_FRAMES = 12
_MOST_THREADS = 4


def dump(connections: Mapping[int, Connection], *, thaw: bool = False) -> dict[int, str]:
    """faulthandler answers from a signal handler, so a rank that is stuck in C++ does too."""
    asked = {
        rank: connection for rank, connection in connections.items() if connection.process.stacks is not None
    }
    for connection in asked.values():
        connection.read_pipes()
        connection.take_dump()
        connection.process.signal(oscalls.STACKS_SIGNAL)
        if thaw:
            connection.process.signal(signal.SIGCONT)
    until = time.monotonic() + (2 if thaw else 0.3)
    sizes = [0] * len(asked)
    while asked and time.monotonic() < until:
        time.sleep(0.01)
        for connection in asked.values():
            connection.read_pipes()
        before, sizes = sizes, [len(connection.dump) for connection in asked.values()]
        if all(sizes) and sizes == before:
            break
    return {rank: connection.take_dump() for rank, connection in asked.items()}


def tidy(dump: str) -> str:
    """The main thread, then the others that run user's code, outermost frame first as in a traceback."""
    threads = [stack[::-1] for stack in reversed(stacks.parse(dump).values())]
    parts = []
    for at, frames in enumerate(threads):
        shown = [frame for frame in frames if not is_harness_file(frame.file)]
        if shown and (at == 0 or any(is_users_file(path) for path, _, _ in shown)):
            title = "Stack (most recent call last):" if at == 0 else "Another thread:"
            parts.append("\n".join((title, *_lines(shown))))
    if len(parts) > _MOST_THREADS + 1:
        parts[_MOST_THREADS:] = [f"[... {len(parts) - _MOST_THREADS} more threads ...]"]
    return "\n".join(parts)


def _lines(frames: stacks.Stack) -> list[str]:
    lines = []
    for path, number, function in frames:
        # From Python 3.13 faulthandler stops at a frame of the interpreter's own, under an optimised call.
        if path == "__init__":
            lines.append("  [... frames that Python could not list ...]")
            continue
        source = linecache.getline(path, number).strip()
        lines.append(f'  File "{path}", line {number}, in {function}' + (f"\n    {source}" if source else ""))
    if len(lines) > _MOST_FRAMES:
        half = _MOST_FRAMES // 2
        lines[half:-half] = [f"  [... {len(lines) - _MOST_FRAMES} frames ...]"]
    return lines


def waits_for_peers(dump: str) -> bool:
    """Whether the main thread is inside torch.distributed, or in a wait that the tap wraps."""
    main = next(reversed(stacks.parse(dump).values()), ())
    files = [frame.file.replace("\\", "/") for frame in main]
    return any("/torch/distributed/" in file or "/everyrank/_rank/tap/" in file for file in files)
