"""Watches the processes from a thread, since the launcher's own code has the main one."""

from __future__ import annotations

import itertools
import os
import select
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

from everyrank._core.compat import torch_harnesses
from everyrank._core.model.findings import Finding
from everyrank._core.model.messages import CheckingOff, OwnFault
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system.debug_log import log
from everyrank._core.system.import_log import ImportLog
from everyrank._launch.fast_spawn.attached import AttachedProcess
from everyrank._launch.fast_spawn.endless_waits import Hang
from everyrank._launch.fast_spawn.messages import GroupJoined, ProgramEnded, StacksAvailable
from everyrank._launch.fast_spawn.monitored import MonitoredProcess
from everyrank._launch.fast_spawn.spawned_world import SpawnedWorld
from everyrank._launch.fast_spawn.unlisted_thread import UnlistedThread
from everyrank._launch.supervisor import stack_dumps
from everyrank._launch.supervisor.policy import Evidence

_TICK_MILLISECONDS = 20


@dataclass
class SpawnEvidence(Evidence):
    """What the monitor has seen since its evidence was last taken."""

    hung: bool = False
    """We ended ranks for which the test would have waited for ever."""
    troubled: list[MonitoredProcess] = field(default_factory=list)
    """Those that failed, died, were stopped, or still ran when the test failed."""
    last_calls: list[str] = field(default_factory=list)
    traces: list[str] = field(default_factory=list)
    unfollowed: list[str] = field(default_factory=list)
    """Why processes that are ranks, or may be, were out of our reach."""
    attached: int = 0
    """How many ranks have attached themselves."""
    started_cold: bool = False
    """One of those was a new interpreter, and so had to import torch."""


class Waiter(Protocol):
    """Whoever waits for the ranks: a test, or `everyrank exec`. The monitor's thread makes these calls."""

    def would_wait_for_ever(self, hang: Hang) -> bool: ...

    def release(self, hang: Hang) -> None:
        """The ranks are about to be killed."""


class Monitor:
    def __init__(self, spec: WorldSpec, waiter: Waiter) -> None:
        """`spec` says how to check; its size is each world's own."""
        self.spec = spec
        self._waiter = waiter
        self._lock = threading.RLock()
        self._live: list[MonitoredProcess] = []
        self._leaving: list[MonitoredProcess] = []
        """Those that have ended, and whose exit code is not final yet."""
        # Without the lock, since these may come from a signal handler or from a fork of this process.
        self._signals: deque[tuple[int, int, int, float]] = deque()
        self._judged: deque[int] = deque()
        self.await_arrivals: Callable[[], None] = lambda: None
        """Returns once all that other processes have told us so far has arrived."""
        self._worlds: list[SpawnedWorld] = []
        self._numbers = itertools.count(1)
        self._world_of: dict[MonitoredProcess, SpawnedWorld] = {}
        self._unchecked: dict[MonitoredProcess, str] = {}
        self._evidence = SpawnEvidence(self.spec)
        self._thread: UnlistedThread | None = None

    @property
    def idle(self) -> bool:
        return not self._live

    def add(self, child: MonitoredProcess, *, started_cold: bool = False) -> None:
        with self._lock:
            self._live.append(child)
            child.trace_lineage(self._live)
            self._evidence.attached += child.attached
            self._evidence.started_cold |= started_cold
            if self._thread is None:
                self._thread = UnlistedThread(self._run)

    def note_unfollowed(self, reason: str) -> None:
        with self._lock:
            if self._evidence.checking and reason not in self._evidence.unfollowed:
                self._evidence.unfollowed.append(reason)

    def note_finding(self, finding: Finding) -> None:
        with self._lock:
            self._evidence.add(finding)

    def note_signal(self, sender: int, target: int, number: int, at: float) -> None:
        self._signals.append((sender, target, number, at))

    def note_judged(self, pid: int) -> None:
        """The test has seen that this process failed."""
        self._judged.append(pid)

    @contextmanager
    def catching_own_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._evidence.add(OwnFault(traceback.format_exc()))

    def before_signal(self, child: MonitoredProcess) -> None:
        """The launcher is about to end a process, and this is the last chance to see where it is."""
        with self._lock:
            self._pass()
            if child in self._live and not child.stopped:
                world = self._world_of.get(child)
                # Its peers' stacks are taken too, since its death would end their waits.
                self._note_stacks(list(world.live.values()) if world else [child])
                child.stopped = True

    def catch_up(self) -> None:
        """Handles all that the processes have sent so far."""
        self.await_arrivals()
        with self._lock:
            self._pass()

    def next_test(self) -> None:
        with self._lock:
            self._evidence = SpawnEvidence(self.spec)
            for child in self._live:
                child.stack, child.stopped_earlier = "", child.stopped

    def findings_so_far(self) -> list[Finding]:
        with self._lock:
            for world in self._worlds:
                for finding in world.take_findings():
                    self._evidence.add(finding)
            return list(self._evidence.findings)

    def take_evidence(self, *, failed: bool) -> SpawnEvidence:
        self.await_arrivals()
        with self._lock:
            self._pass()
            self._settle(now=True)
            self._hand_out_notes()
            if failed:
                # The test's own process is shown by the test's own traceback.
                self._note_stacks([c for c in self._live if not c.stopped and c.process.pid != os.getpid()])
            evidence = self._evidence
            evidence.troubled += [child for child in self._live if child.stack and (failed or evidence.hung)]
            for reason in self._unchecked.values():
                evidence.add(CheckingOff(reason))
            for world in self._worlds:
                self._take_from(world)
                if world.closed or failed:
                    evidence.observed += world.take_observed()
                evidence.traces += world.write_trace(failed=failed or evidence.hung or evidence.fatal)
            self._worlds = [world for world in self._worlds if not world.closed]
            # Some harnesses keep their ranks for several tests, and none of those is checked.
            self._unchecked = {
                child: why
                for child, why in self._unchecked.items()
                if child in self._live and not child.stopped
            }
            self._evidence = SpawnEvidence(self.spec)
            return evidence

    def _hand_out_notes(self) -> None:
        children = [*self._live, *self._evidence.troubled]
        while self._signals:
            sender, target, number, at = self._signals.popleft()
            for child in children:
                if target in child.lineage:
                    child.signals.append((sender, number, at))
        while self._judged:
            pid = self._judged.popleft()
            for child in children:
                # An id that stands for all our children excuses none that fails later.
                child.judged |= pid in child.lineage and (pid != os.getpid() or child.exit_code is not None)

    def _take_from(self, world: SpawnedWorld) -> None:
        if all(child.stopped for child in world.live.values()):
            world.close()
            if world.absent:
                self.note_unfollowed(world.absent)
        for finding in world.take_findings():
            self._evidence.add(finding)
        self._evidence.add(CheckingOff(world.unchecked))
        if any(child.stack for child in world.members.values()):
            self._evidence.last_calls += world.last_calls()

    def close(self) -> None:
        with self._lock:
            live, self._live, thread = self._live, [], self._thread
            for child in live:
                child.close()
            for child in (*live, *self._leaving):
                if isinstance(child.process, AttachedProcess):
                    child.process.forget()
        if thread is not None:
            thread.join()

    def _run(self) -> None:
        while True:
            poller = select.poll()
            with self._lock:
                self._pass()
                if not self._live:
                    self._thread = None
                    return
                for child in self._live:
                    poller.register(child.process.life, select.POLLIN)
                    if child.answers:
                        poller.register(child.process.channel, select.POLLIN)
            poller.poll(_TICK_MILLISECONDS)

    def _pass(self) -> None:
        # First, so that a dead process's last messages are read before its death is handled.
        dead = [child for child in self._live if child.poll() is not None]
        try:
            for child in self._live:
                self._listen(child)
            for child in dead:
                self._record_exit(child)
            self._settle(now=False)
            for world in self._worlds:
                if world.live and not world.closed:
                    world.poll()
                    self._end_if_hung(world)
        except Exception:
            # The ranks must not block on a stream that nobody reads, nor the test fail for our fault.
            self._evidence.add(OwnFault(traceback.format_exc()))
            self._unchecked |= dict.fromkeys([*dead, *self._live], "everyrank's monitor failed")
            for child in self._live:
                child.process.calls.close()
            self._worlds.clear()
            self._world_of.clear()
        self._release()

    def _listen(self, child: MonitoredProcess) -> None:
        messages, still_open = child.connection.receive()
        for message in messages:
            match message:
                case StacksAvailable():
                    child.answers = True
                case ImportLog():
                    child.on_import_log(message)
                case CheckingOff(reason=reason):
                    self._unchecked[child] = reason
                case Finding():
                    self._evidence.add(message)
                case GroupJoined():
                    self._join(child, message)
                case ProgramEnded(code=code):
                    child.ended, child.failed = time.monotonic(), bool(code)
        # A process that has replaced itself with another program would die of our signal.
        child.answers = child.answers and still_open

    def _join(self, child: MonitoredProcess, joined: GroupJoined) -> None:
        log.debug("process %d is rank %d of %d", child.process.pid, joined.rank, joined.size)
        if joined.restarted:
            for earlier in (*self._leaving, *self._evidence.troubled):
                earlier.judged |= earlier.launcher == child.launcher
        if child in self._world_of:
            self._world_of[child].rejoined(joined)
            return
        world = next((world for world in self._worlds if world.admits(child, joined)), None)
        if world is None:
            world = SpawnedWorld(replace(self.spec, size=joined.size), joined, f"world-{next(self._numbers)}")
            self._worlds.append(world)
        child.rank = joined.rank
        world.members[joined.rank], self._world_of[child] = child, world

    def _record_exit(self, child: MonitoredProcess) -> None:
        self._live.remove(child)
        try:
            if child.ended is None and not child.stopped:
                child.stack = _tidy(child.read_last_words())
            self._leaving.append(child)
            if world := self._world_of.pop(child, None):
                world.ended(child, cleanly=child.exit_code == 0 and child.ended is not None)
        finally:
            child.close()

    def _settle(self, *, now: bool) -> None:
        for child in [child for child in self._leaving if child.settle(now=now)]:
            self._leaving.remove(child)
            # As a rank, this process says that it has failed whenever it leaves a world.
            if child.exit_code and not child.stopped_earlier and child.process.pid != os.getpid():
                self._evidence.troubled.append(child)

    def _release(self) -> None:
        """Lets ranks exit once all have ended. Failures go in order: launchers report the first to exit."""
        ended = sorted((child for child in self._live if child.ended), key=lambda child: child.ended or 0)
        failures = [child for child in ended if child.failed]
        for child in ended:
            world = self._world_of.get(child)
            if not child.released and world and world.all_ended and child not in failures[1:]:
                child.released = True
                child.connection.send(None)

    def _end_if_hung(self, world: SpawnedWorld) -> None:
        hung = [world.members[rank] for rank in world.hung()]
        if not hung or any(child.stopped for child in hung):
            return
        others_run = any(child not in hung and child.ended is None for child in self._world_of)
        hang = Hang.of(hung, self._live, others_run=others_run)
        if not self._waiter.would_wait_for_ever(hang):
            return
        log.debug("ranks %s hang, and are stopped", [child.rank for child in hung])
        members = list(world.live.values())
        self._note_stacks(members)
        self._evidence.hung = True
        for child in self._live:
            child.stopped |= child in members or child.proxy in hang.held_up
        self._waiter.release(hang)
        for child in members:
            child.process.kill()

    def _note_stacks(self, children: list[MonitoredProcess]) -> None:
        asked = [child for child in children if child.answers and not child.stack and child.ended is None]
        for at, dump in stack_dumps.dump(dict(enumerate(child.connection for child in asked))).items():
            asked[at].stack = _tidy(dump)


def _tidy(dump: str) -> str:
    return stack_dumps.tidy(torch_harnesses.without_plumbing(dump))
