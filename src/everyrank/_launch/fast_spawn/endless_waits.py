"""Whether a test would wait for ever for ranks that hang. It may expect the hang, and end it itself."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import popen_fork
from types import FrameType

import psutil

from everyrank._core.compat import torch_harnesses
from everyrank._launch.fast_spawn.commands import names_launcher
from everyrank._launch.fast_spawn.forked_popen import ForkedPopen
from everyrank._launch.fast_spawn.monitored import MonitoredProcess

_WAITS_FOR_A_PROCESS = [
    method.__code__
    for method in (
        ForkedPopen.wait,
        popen_fork.Popen.wait,
        subprocess.Popen.wait,
        subprocess.Popen.communicate,
    )
]
_WAITING_MODULES = ("multiprocessing.", "concurrent.futures.")
_WAITS = ("join", "get", "recv", "recv_bytes", "wait", "result", "acquire", "map", "starmap", "apply")
# Like a launcher, these wait for their children with no time limit of their own.
_PATIENT_PROGRAMS = ("sh", "bash", "dash", "zsh", "make", "uv", "deepspeed")


@dataclass(frozen=True)
class Hang:
    held_up: frozenset[int]
    """The ids of the ranks, and of the processes that wait for them, as their parents know them."""
    launchers: tuple[psutil.Process, ...]
    """Those of them that would go on to restart the ranks, or to another command. Outermost first."""
    others_run: bool
    """Whether ranks of another world might still send the test something."""
    includes_us: bool
    """Whether this process is itself one of the ranks that hang."""

    @classmethod
    def of(
        cls, hung: Collection[MonitoredProcess], live: Collection[MonitoredProcess], *, others_run: bool
    ) -> Hang:
        forks = {child.process.pid: child for child in live if not child.attached}
        held_up, launchers = set(), {}
        with suppress(psutil.Error):
            for child in hung:
                for depth, process in enumerate(_lineage(child.process.pid, forks)):
                    name = process.name()
                    patient = name in _PATIENT_PROGRAMS or names_launcher([name, *process.cmdline()])
                    # Whatever started the ranks is a launcher. Any other program may have a time limit.
                    if depth and not patient and (depth > 1 or name == "timeout"):
                        break
                    held_up.add(process.pid)
                    if depth and patient:
                        launchers[process] = depth
        outermost_first = sorted(launchers, key=launchers.__getitem__, reverse=True)
        includes_us = any(child.process.pid == os.getpid() for child in hung)
        return cls(frozenset(held_up), tuple(outermost_first), others_run, includes_us)


def _lineage(pid: int, forks: Mapping[int, MonitoredProcess]) -> Iterator[psutil.Process]:
    """From a process up to this one's child. A fork appears as its proxy."""
    while pid > 1 and pid != os.getpid():
        fork = forks.get(pid)
        process = psutil.Process(fork.proxy if fork and fork.proxy else pid)
        yield process
        pid = os.getpid() if fork and not fork.proxy else process.ppid()


def endless(innermost: FrameType | None, hang: Hang) -> bool:
    """`innermost` is the frame of the test's thread, which is the main one."""
    frames = list(_outward(innermost))
    if any(map(torch_harnesses.awaits_all_ranks, frames)):
        return True
    # The outermost call is the test's own. The inner ones of a timed wait may have no timeout.
    for frame in reversed(frames):
        if frame.f_code in _WAITS_FOR_A_PROCESS:
            return frame.f_locals["timeout"] is None and frame.f_locals["self"].pid in hang.held_up
    if _blocked_in_the_kernel(hang.held_up):
        return True
    if hang.others_run:
        return False
    if len(frames) > 1 and _place(frames[1]) == ("asyncio.base_events", "_run_once"):
        # The loop has no timer, and one of our children holds it up.
        untimed = _place(frames[0])[1] == "select" and frames[1].f_locals["timeout"] is None
        return untimed and any(child.pid in hang.held_up for child in psutil.Process().children())
    called = [frame for frame in frames if _place(frame)[0].startswith(_WAITING_MODULES)]
    if not called or called[-1].f_code.co_name not in _WAITS:
        return False
    arguments = called[-1].f_locals
    blocks = arguments.get("block", True) and arguments.get("timeout") is None
    # Joining a process that is none of ours ends when that one does.
    return bool(blocks) and os.path.basename(called[-1].f_code.co_filename) != "process.py"


def _blocked_in_the_kernel(held_up: Collection[int]) -> bool:
    """For the waits that have no Python frame: `os.system`, `os.waitpid`, and reading a process's output."""
    task = f"/proc/self/task/{os.getpid()}"
    with suppress(OSError, IndexError), open(f"{task}/wchan") as wchan, open(f"{task}/syscall") as call:
        waits_in, first_argument = wchan.read(), int(call.read().split()[1], 16)
        if waits_in == "do_wait":
            return first_argument in held_up
        if waits_in.endswith("pipe_read"):
            outputs = {os.readlink(f"/proc/{pid}/fd/{number}") for pid in held_up for number in (1, 2)}
            return os.readlink(f"/proc/self/fd/{first_argument}") in outputs
    return False


def _place(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
