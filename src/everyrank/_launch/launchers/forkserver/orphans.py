"""Inside a fork server and its reaper: kills the processes that have lost their parents."""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Collection
from contextlib import suppress

import psutil

from everyrank._core.system import oscalls

ENDING = (signal.SIGTERM, signal.SIGINT)
# A child that the user forked from the supervisor keeps our socket open after the supervisor's death.
PARENT_CHECK_SECONDS = 0.5


def fork_reaper(control: socket.socket) -> None:
    """Returns in a child, which is to be the server. This process stays behind as its reaper.

    Ranks die with their server, and what they started then falls to the reaper, which kills it. If it is the
    reaper that dies, the server notices and does the same.
    """
    if not oscalls.LINUX:
        return
    supervisor, awaited = os.getppid(), {signal.SIGCHLD, *ENDING}
    oscalls.adopt_orphans()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    server = os.fork()
    if server == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    try:
        control.close()
        while os.getppid() == supervisor and not os.waitid(os.P_PID, server, os.WEXITED | os.WNOHANG):
            received = signal.sigtimedwait(awaited, PARENT_CHECK_SECONDS)
            if received is not None and received.si_signo in ENDING:
                break
    finally:
        try:
            sweep()
            oscalls.remove_openmp_file(server)
        finally:
            os._exit(0)


def sweep(spared: Collection[int] = ()) -> None:
    """Kills this process's children, and then theirs as they fall to it."""
    while strays := children().difference(spared):
        for pid in strays:
            kill(pid)
        for pid in strays:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
            oscalls.remove_openmp_file(pid)


def children() -> set[int]:
    pid = os.getpid()
    try:
        # psutil reads every process of the machine.
        with open(f"/proc/{pid}/task/{pid}/children", "rb") as listed:
            return set(map(int, listed.read().split()))
    except OSError:
        return {child.pid for child in psutil.Process().children()}


def kill(pid: int) -> None:
    """A child that has not been reaped, and the process group that it leads."""
    for send in (os.killpg, os.kill):
        with suppress(OSError):
            send(pid, signal.SIGKILL)
