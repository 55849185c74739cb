"""Tells from a thread's stack whether it might still make a call."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from everyrank._checker.state import Wait

Stack = Sequence[tuple[str, str]]
"""The file and the function of each frame, innermost first."""

_SERVICES = (
    "/everyrank/_rank/",
    "/tqdm/_monitor.py",
    "/multiprocessing/queues.py",
    "/multiprocessing/resource_sharer.py",
    "/torch/utils/data/_utils/pin_memory.py",
    "/torch/_inductor/compile_worker/",
    "/tensorboard/summary/writer/",
)
"""Threads that start in these files never run the user's code."""

_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-fA-F]+)")
_FRAME = re.compile(r'\s+File "(.*)", line \S+ in (.*)')
_MOST_THREADS = 100
"""faulthandler stops after this many."""


def parse(dump: str) -> dict[int, Stack]:
    """The threads in a dump of faulthandler's."""
    threads: dict[int, list[tuple[str, str]]] = {}
    frames: list[tuple[str, str]] = []
    for line in dump.splitlines():
        if header := _THREAD.match(line):
            frames = threads[int(header[1], 16)] = []
        elif frame := _FRAME.match(line):
            frames.append((frame[1], frame[2]))
    return dict(threads)


def is_idle(stack: Stack) -> bool:
    """Whether this is a library's service thread, or a pool's worker that has nothing to do."""
    frames = [(file.replace("\\", "/"), function) for file, function in stack]
    if not frames:
        return True
    if frames[-1][1] != "_bootstrap":
        return False
    own = [frame for frame in frames if not frame[0].endswith("/threading.py")]
    if not own:
        return False
    file, function = own[-1]
    if file.endswith("/concurrent/futures/thread.py") and function == "_worker":
        return len(own) == 1
    return any(service in file for service in _SERVICES)


def all_waiting(threads: Mapping[int, Stack], waits: Mapping[int, Wait]) -> bool:
    """Whether a rank is really in the waits that it reported, and has no other thread that could act."""
    real = {thread: wait for thread, wait in waits.items() if thread >= 0}
    return (
        0 < len(threads) < _MOST_THREADS
        and all(
            threads.get(thread) and wait.frame in ("", threads[thread][0][1]) for thread, wait in real.items()
        )
        and all(thread in real or is_idle(stack) for thread, stack in threads.items())
    )
