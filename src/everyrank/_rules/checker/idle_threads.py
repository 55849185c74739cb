"""Tells from a thread's stack whether it might still make a call."""

from __future__ import annotations

from collections.abc import Mapping

from everyrank._core.system.stacks import MOST_THREADS, Stack
from everyrank._rules.checker.state import RankState

_SERVICES = (
    "/everyrank/_rank/worker/",
    "/everyrank/_rank/tap/",
    "/everyrank/_core/system/",
    "/everyrank/_virtual_gpu/",
    "/tqdm/_monitor.py",
    "/multiprocessing/queues.py",
    "/multiprocessing/resource_sharer.py",
    "/torch/utils/data/_utils/pin_memory.py",
    "/torch/_inductor/compile_worker/",
    "/tensorboard/summary/writer/",
)
"""Threads that start in these files never run the user's code."""

_IN_BACKEND = "_in_backend"
"""The tap's function around an operator."""


def is_idle(stack: Stack) -> bool:
    """Whether this is a library's service thread, or a pool's worker that has nothing to do."""
    frames = [(file.replace("\\", "/"), function) for file, _, function in stack]
    if not frames:
        return True
    if frames[-1][1] != "_bootstrap":
        return False
    # The outermost frame tells which file is Python's own threading.py, wherever that is installed.
    own = [frame for frame in frames if frame[0] != frames[-1][0]]
    if not own:
        return False
    file, function = own[-1]
    if file.endswith("/concurrent/futures/thread.py") and function == "_worker":
        return len(own) == 1
    return any(service in file for service in _SERVICES)


def all_waiting(threads: Mapping[int, Stack], rank: RankState) -> bool:
    """Whether a rank is really in the waits and operators that it reported, with no other thread to act."""
    inside = [thread for thread, stack in threads.items() for _, _, name in stack if name == _IN_BACKEND]
    # A barrier on virtual GPUs is queued like any call, and then waited for inside its operator.
    inside = [thread for thread in inside if thread not in rank.waits or rank.waits[thread].line is None]
    waits = {thread: wait for thread, wait in rank.waits.items() if thread >= 0 and thread not in inside}
    return (
        0 < len(threads) < MOST_THREADS
        and len(inside) == len(rank.in_backend())
        and all(
            threads.get(thread) and wait.frame in ("", threads[thread][0].function)
            for thread, wait in waits.items()
        )
        and all(thread in waits or thread in inside or is_idle(stack) for thread, stack in threads.items())
    )
