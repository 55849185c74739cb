"""A fork of a warm server as `multiprocessing` holds it."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import util
from multiprocessing.connection import wait

from everyrank._launch.fast_spawn.monitored import MonitoredProcess


class ForkedPopen:
    """What `multiprocessing.Process` asks of a start method."""

    method = "spawn"

    def __init__(
        self, child: MonitoredProcess, tether: int, before_signal: Callable[[MonitoredProcess], None]
    ) -> None:
        """The child sees its parent alive while `tether` is open."""
        self.child = child
        self.pid = child.process.pid
        # Readable from the moment that the exit code arrives.
        self.sentinel = os.dup(child.process.life.fileno())
        self.finalizer = util.Finalize(self, _close, (self.sentinel, tether))
        self._before_signal = before_signal
        self._launcher = os.getpid()

    @property
    def returncode(self) -> int | None:
        return self.child.exit_code

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        # A forked copy of the launcher must not take the exit code from it.
        return self.child.poll() if os.getpid() == self._launcher else self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        if self.poll() is None:
            wait([self.sentinel], timeout)
        return self.poll()

    def terminate(self) -> None:
        self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)

    def interrupt(self) -> None:
        self._send_signal(signal.SIGINT)

    def _send_signal(self, number: int) -> None:
        if os.getpid() == self._launcher and self.poll() is None:
            self._before_signal(self.child)
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def close(self) -> None:
        self.finalizer()


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
