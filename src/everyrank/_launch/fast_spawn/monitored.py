"""A process as the monitor holds it, whether it is our fork or has attached itself."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import psutil

from everyrank._core.system.import_log import ImportLog
from everyrank._launch.fast_spawn.attached import AttachedProcess
from everyrank._launch.supervisor.connection import Connection, Output
from everyrank._launch.supervisor.rank_process import RankProcess

_REQUESTS = ("SIGTERM", "SIGINT")
"""Nothing sends these by accident, while SIGKILL may be the kernel's, when memory runs out."""
_ENDINGS = (*_REQUESTS, "SIGKILL", "SIGHUP", "SIGQUIT")
_CRASHES = ("SIGABRT", "SIGSEGV")


def _is_among(number: int, names: Iterable[str]) -> bool:
    return any(number == getattr(signal, name) for name in names)


def since_boot() -> float:
    """The clock by which Linux tells when a process started."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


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
    """The test has seen that it failed, or that its launcher did; or its launcher has started it again."""
    lineage: list[int] = field(default_factory=list)
    """Its id, then those of its ancestors up to this process, and of its process group."""
    signals: list[tuple[int, int, float]] = field(default_factory=list)
    """The sender, the number and the time of each signal to one of its lineage."""
    gone: float = math.inf
    crashed: bool = False
    stack: str = ""
    exit_code: int | None = None
    guessed: bool = False
    """It died without a word, and its exit code is a guess."""

    def __post_init__(self) -> None:
        self.connection = Connection(self.process, Output(), Output())
        self._lock = threading.RLock()

    @property
    def attached(self) -> bool:
        return isinstance(self.process, AttachedProcess)

    @property
    def launcher(self) -> list[int]:
        """The ancestors, without the proxy and the process group, which are each rank's own."""
        return self.lineage[2 if self.proxy else 1 : -1]

    @property
    def ended_on_purpose(self) -> bool:
        """By the test, by its own launcher or by us, before it had failed by itself."""
        death = -(self.exit_code or 0)
        if self.stopped or (self.ended and not self.failed and _is_among(death, _ENDINGS)):
            return True
        fatal, until = _CRASHES if self.crashed else _ENDINGS, self.ended or self.gone
        if senders := {who for who, number, at in self.signals if at < until and _is_among(number, fatal)}:
            return not senders.isdisjoint([*self.lineage[1:], os.getpid()])
        # A shell's `kill` does not tell us. Python ends by SIGINT after a KeyboardInterrupt.
        return _is_among(death, ["SIGINT"] if self.failed else _REQUESTS)

    def trace_lineage(self, live: Iterable[MonitoredProcess]) -> None:
        """A fork's parent is its proxy, or else this process."""
        parents = {fork.process.pid: fork.proxy or os.getpid() for fork in live if not fork.attached}
        self.lineage = [self.process.pid]
        with suppress(psutil.Error, OSError):
            while (pid := self.lineage[-1]) > 1 and pid != os.getpid():
                self.lineage.append(parents.get(pid) or psutil.Process(pid).ppid())
            self.lineage.append(os.getpgid(self.proxy or self.process.pid))

    def poll(self) -> int | None:
        with self._lock:
            if self.exit_code is None and wait([self.process.life], 0):
                code = self.connection.exit_code()
                if isinstance(self.process, AttachedProcess):
                    self.process.running = False
                # A fork is killed when its server dies. An attached process died before it sent a code.
                self.exit_code = -signal.SIGKILL if code is None else code
                self.gone, self.guessed = time.monotonic(), self.attached and code is None
            return self.exit_code

    def read_last_words(self) -> str:
        """The stacks that it wrote as it died."""
        self.connection.read_pipes()
        dump = self.connection.take_dump()
        self.crashed = dump.startswith("Fatal Python error")
        if self.guessed and dump and not self.crashed:
            self.exit_code = -signal.SIGTERM
        return dump

    def settle(self, *, now: bool) -> bool:
        """After its end: returns whether the exit code is final. With `now` it has to be."""
        if isinstance(self.process, AttachedProcess):
            if now and self.guessed and self.process.lives_on():
                self.exit_code = 0
            if (code := self.process.true_exit_code()) is not None:
                self.exit_code, self.guessed = code, False
            elif not now:
                return False
            self.process.forget()
        return True

    def close(self) -> None:
        with self._lock:
            code = self.poll()
            self.exit_code = -signal.SIGKILL if code is None else code
            self.process.close()
            self.on_exit(self.exit_code)
