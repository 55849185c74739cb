"""A rank that is not our fork. Only its parent can wait for it, so its exit code takes some finding out."""

from __future__ import annotations

import os
import signal
import struct
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

from everyrank._launch.supervisor.rank_process import RankProcess

# Of linux/pidfd.h. The kernel has kept a process's exit status since 6.15.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("Q52xi")
# Places in /proc/PID/stat, counted from the one after the name, and a flag of linux/sched.h.
_FLAGS, _EXIT_STATUS, _EXITING = 6, 49, 0x4
_FOR_DEATH = 1.0


@dataclass(eq=False)
class AttachedProcess(RankProcess):
    """It holds the other end of `life` itself, and sends its exit code there as its program ends."""

    running: bool = True
    """False once its program has ended. It is then left to exit in its own way."""
    _pidfd: int | None = None

    def __post_init__(self) -> None:
        with suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(self.pid)

    def kill(self) -> None:
        if self.running and self.pid != os.getpid():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def true_exit_code(self) -> int | None:
        """None while it runs, and on an older kernel once its parent has waited for it."""
        import fcntl

        # First, since it may be reaped meanwhile. An orphan may never be.
        with suppress(OSError), open(f"/proc/{self.pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
            if int(fields[_FLAGS]) & _EXITING:
                return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))
        if self._pidfd is not None:
            with suppress(OSError):
                answer = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                given, status = _PIDFD_INFO.unpack(answer)
                if given & _PIDFD_INFO_EXIT:
                    return os.waitstatus_to_exitcode(status)
        return None

    def lives_on(self) -> bool:
        """Its sockets also close when it replaces itself with another program."""
        return self._pidfd is not None and not wait([self._pidfd], _FOR_DEATH)

    def forget(self) -> None:
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
