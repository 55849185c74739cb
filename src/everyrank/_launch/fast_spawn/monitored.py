"""A process as the monitor holds it, whether it is our fork or has attached itself."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from everyrank._core.system.import_log import ImportLog
from everyrank._launch.supervisor.connection import Connection, Output
from everyrank._launch.supervisor.rank_process import RankProcess


def since_boot() -> float:
    """The clock by which Linux tells when a process started."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class AttachedProcess(RankProcess):
    """It holds the other end of `life` itself, and sends its exit code there as its program ends."""

    running = True
    """False once its program has ended. It is then left to exit in its own way."""

    def kill(self) -> None:
        if self.running and self.pid != os.getpid():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


@dataclass(eq=False)
class MonitoredProcess:
    process: RankProcess
    name: str
    started: float = field(default_factory=since_boot)
    on_import_log: Callable[[ImportLog], None] = lambda log: None
    on_exit: Callable[[int], None] = lambda code: None
    proxy: int | None = None
    """The id of the interpreter for which this fork works."""
    rank: int | None = None
    answers: bool = False
    """It can be asked for its stacks."""
    ended: float | None = None
    """When its program came to an end, which is before it exits."""
    failed: bool = False
    released: bool = False
    stopped: bool = False
    """Its launcher, or we, sent it a signal to end it."""
    stopped_earlier: bool = False
    """An earlier test stopped it, so its death says nothing about this one."""
    judged: bool = False
    """The test or its launcher has looked at how it ended, or we cannot tell whether one has."""
    stack: str = ""
    exit_code: int | None = None

    def __post_init__(self) -> None:
        self.connection = Connection(self.process, Output(), Output())
        self._lock = threading.RLock()

    @property
    def attached(self) -> bool:
        return isinstance(self.process, AttachedProcess)

    def poll(self) -> int | None:
        with self._lock:
            if self.exit_code is None and wait([self.process.life], 0):
                code = self.connection.exit_code()
                if isinstance(self.process, AttachedProcess):
                    self.process.running = False
                # A fork is killed when its server dies. An attached process died before it sent a code.
                self.exit_code = -signal.SIGKILL if code is None else code
            return self.exit_code

    def close(self) -> None:
        with self._lock:
            code = self.poll()
            self.exit_code = -signal.SIGKILL if code is None else code
            self.process.close()
            self.on_exit(self.exit_code)
