"""The ranks of one job together: how they wait, what the checker is told, and how they are stopped."""

from __future__ import annotations

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._core.model.messages import (
    Entered,
    ErrorRaised,
    GateOpened,
    LeaveTerminal,
    Relayed,
    TakeTerminal,
    UseTerminal,
)
from everyrank._core.model.outcomes import Stage, Status
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.engines.thread import schedule_report, sites
from everyrank._launch.engines.thread.exchange import Exchange
from everyrank._launch.engines.thread.messages import TURN, RankMessage, Stuck
from everyrank._launch.engines.thread.scheduler import Scheduler
from everyrank._launch.supervisor.live_checker import source_of
from everyrank._launch.supervisor.policy import Event, Evidence
from everyrank._launch.supervisor.progress import BodyTimes
from everyrank._rank.worker.exceptions import Stopped
from everyrank._rank.worker.link import Link
from everyrank._rank.worker.rank_locals import RankLocals
from everyrank._rules.checker import wording
from everyrank._rules.checker.calls import GATE, Call, Group, Site
from everyrank._rules.checker.checker import Checker
from everyrank._rules.checker.stalls import Doubt

POLL_SECONDS = 0.001
"""How long a rank sleeps when it has polled in vain."""

real_sleep = time.sleep
_serials = itertools.count(1)


class _CurrentRank(threading.local):
    rank: RankThread | None = None


here = _CurrentRank()
"""Has the rank whose thread this is."""


class ThreadWorld:
    def __init__(self, spec: WorldSpec, seed: int | None, worker_link: Link, crash_file: int) -> None:
        self.spec = spec
        self.worker_link = worker_link
        self.crash_file = crash_file
        self.pid = os.getpid()
        self.environment: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
        self.scheduler = Scheduler(seed, self._on_stall)
        self.checker = Checker(spec.size, ignore=spec.ignore, source_of=source_of)
        self.matcher = self.checker.matcher
        self.evidence = Evidence(spec)
        self.exchanges: dict[Hashable, Exchange] = {}
        self.epochs: dict[Hashable, int] = {}
        self.stores: dict[Hashable, Any] = {}
        self.sites = sites.Sites()
        self.notes: list[str] = []
        self.troubled = False
        self.failed = False
        """Some rank has failed, and not merely skipped."""
        self.stopping = threading.Event()
        self.debugging = False
        self.body: BodyTimes | None = None
        self._gate = Call("gate", Group(GATE, "gate", tuple(range(spec.size)), ""))
        self._at_gate: list[RankThread] = []
        self.ranks = [RankThread(rank, self) for rank in range(spec.size)]

    @property
    def body_began(self) -> bool:
        return self.body is not None

    def review(self, rank: RankThread) -> None:
        if self.checker.undecided and self.evidence.checking and not self.stopping.is_set():
            self.checker.review()
            self.evidence.add_from(self.checker)
            self.stop_if_fatal(rank)

    def stop_if_fatal(self, rank: RankThread) -> None:
        if self.evidence.fatal:
            self.trouble(rank)
            self.stopping.set()

    def trouble(self, rank: RankThread | None, *, failed: bool = True) -> None:
        """The job cannot pass any more."""
        if failed and not self.failed and self.scheduler.rng:
            self.notes += schedule_report.describe(self.ranks, rank, self.scheduler.history)
        self.troubled, self.failed = True, self.failed or failed

    def pass_gate(self, rank: RankThread) -> bool:
        """Holds a rank until all have been set up. Returns whether it may run the body."""
        number = rank.issue(self._gate)
        self._at_gate.append(rank)
        if len(self._at_gate) == len(self.ranks) and not self.troubled:
            self.body = BodyTimes(time.monotonic())
            for other in self._at_gate:
                self.scheduler.wake(other)
            self.scheduler.give_way(rank)
        try:
            rank.wait_until(lambda: self.body_began or self.troubled, [number])
        except Stopped:
            return False
        self.matcher.completed(rank.rank, number)
        return self.body_began and not self.stopping.is_set()

    def report_stuck(self, ranks: Iterable[RankThread], summary: str | None) -> None:
        late = self.stopping.is_set()
        for rank in ranks:
            self.worker_link.send(
                Relayed(Stuck(rank.rank, rank.link.stage, summary, sites.dump(rank.thread.ident), late))
            )

    def _on_stall(self) -> None:
        parked = [rank for rank in self.ranks if rank.parked is not None]
        if parked and not self.troubled:
            self._explain(parked)
        in_body = [rank for rank in parked if rank.link.stage <= Stage.CALL]
        # A rank that left early tears down last: its collectives would pair with those of the body.
        early = [rank for rank in parked if not rank.waiting]
        if in_body or (parked and not early):
            self.stopping.set()
            for exchange in self.exchanges.values():
                exchange.forget()
        for rank in in_body or early or parked:
            rank.evicted = rank.waiting
            self.scheduler.wake(rank)

    def _explain(self, parked: list[RankThread]) -> None:
        """No rank can run, and none has another thread that could call, so this is certain."""
        if self.evidence.checking:
            numbers = [rank.rank for rank in parked]
            stalls = (self.checker.stall(numbers, doubt) for doubt in Doubt)
            self.checker.convict(next(filter(None, stalls), {}))
            self.evidence.add_from(self.checker)
        if not self.evidence.fatal:
            self.report_stuck(parked, "would wait for ever, since no rank can go on")
            self.notes += wording.last_calls(self.matcher)
        self.trouble(None)


class RankThread(schedule_report.TracedTask):
    thread: threading.Thread

    def __init__(self, rank: int, world: ThreadWorld) -> None:
        super().__init__(rank)
        self.world = world
        self.serial = next(_serials)
        """No other rank of any job in this process has it."""
        self.locals = RankLocals()
        self.link = _ThreadLink(self)
        self.waiting = False
        """It is parked until a peer acts, as opposed to sleeping."""
        self.evicted = False
        self.misuse: UsageError | None = None
        self.tables: dict[str, Any] = {}
        """Its share of torch's tables of groups."""
        self.done = False
        self.result: bytes | None = None
        self.default_group: Hashable = None
        """Stands for its default group, as all members of that see it."""
        self.inits: dict[Hashable, int] = {}
        self.unfinished: dict[Any, None] = {}
        """Its work, in the order of issue."""
        self.with_future: dict[Any, None] = {}
        """Those of them that have a future."""
        self.alive: list[object] = []
        """Groups and work: C++ may hold them, and that does not keep their Python halves."""
        self.mesh_axis: tuple[str | None, int, Site] = None, rank, Site()
        """The axis whose groups DeviceMesh last made, as which rank, and from where."""
        self.listeners: list[Callable[[Call], None]] = []
        self._numbers = itertools.count()

    def suspend(self) -> None:
        self.locals.swap_out()

    def resume(self) -> None:
        self.locals.swap_in()
        self.record_turn()
        if self.world.scheduler.rng:
            self.trace.resumed(self.queued_at, self.world.scheduler.turns)

    def record_turn(self) -> None:
        """Writes down which rank runs, in case the process dies."""
        os.lseek(self.world.crash_file, 0, os.SEEK_SET)
        os.write(self.world.crash_file, TURN.pack(self.rank, self.link.stage))

    def idle(self, seconds: float) -> None:
        if self.link.healthy and self.link.stage <= Stage.CALL:
            self.world.stopping.wait(seconds)
        else:
            real_sleep(seconds)

    def raise_if_due(self) -> None:
        """Raises, once, if the ranks are being stopped, or one of this rank's threads was refused."""
        if (error := self.misuse) is not None:
            self.misuse = None
            raise error
        if self.link.healthy and self.link.stage <= Stage.CALL and self.world.stopping.is_set():
            self.link.healthy = False
            raise Stopped

    def issue(self, call: Call) -> int:
        """Tells the checker of a call, and returns its number."""
        number, matcher = next(self._numbers), self.world.matcher
        self.trace.last = call
        matcher.issued(self.rank, number, call)
        matcher.accepted(self.rank, number)
        self.world.review(self)
        return number

    def sleep(self, seconds: float) -> None:
        self.raise_if_due()
        self.world.scheduler.park(self, seconds, sleeping=True)
        self.raise_if_due()
        self.complete_futures()

    def complete_futures(self) -> None:
        """Completes futures here, in the rank's own thread, because their callbacks are the rank's code."""
        while work := next((work for work in self.with_future if work.ready), None):
            work.finish()

    def wait_until(
        self, ready: Callable[[], bool], numbers: Iterable[int], seconds: float = math.inf
    ) -> bool:
        """Returns False after a timeout. `numbers` are the calls that it waits for."""
        scheduler, matcher = self.world.scheduler, self.world.matcher
        while True:
            self.complete_futures()
            if ready():
                return True
            self.raise_if_due()
            matcher.waits(self.rank, 0, numbers, seconds, "")
            self.waiting = True
            woken = scheduler.park(self, seconds)
            self.waiting = False
            matcher.resumed(self.rank, 0)
            if self.evicted:
                self.evicted = self.link.healthy = False
                raise Stopped
            if not woken:
                self.raise_if_due()
                return False


class _ThreadLink(Link):
    """Answers at the gates itself, and passes the rest on through the worker's link."""

    def __init__(self, rank: RankThread) -> None:
        self._rank = rank
        self._world = rank.world
        super().__init__(None, rank.rank)  # type: ignore[arg-type]
        self.on_error = rank.world.worker_link.on_error

    def _exchange(self, message: object, *, answered: bool) -> Any:
        world = self._world
        if os.getpid() != world.pid:
            return world.worker_link.send(message)
        if isinstance(message, Entered):
            return None if message.stage is Stage.IMPORT else GateOpened(self._entered(message))
        if isinstance(message, Relayed | ErrorRaised):
            late = world.stopping.is_set()
            world.worker_link.send(Relayed(RankMessage(self.rank, message, late)))
            if isinstance(message, ErrorRaised) and not late:
                world.matcher.failed(self.rank)
                world.matcher.silence()
            if isinstance(message, ErrorRaised):
                failed = message.outcome.status not in (Status.SKIPPED, Status.STOPPED)
                world.trouble(self._rank, failed=failed)
            return None
        if isinstance(message, Event):
            world.evidence.add(message)
            return world.stop_if_fatal(self._rank)
        if isinstance(message, TakeTerminal):
            world.debugging = self._take_terminal(message)
            return world.debugging
        if isinstance(message, LeaveTerminal):
            world.debugging = False
        return world.worker_link.ask(message) if answered else world.worker_link.send(message)

    def _take_terminal(self, request: TakeTerminal) -> bool:
        world = self._world
        if not (request.stopped and world.evidence.fatal):
            return bool(world.worker_link.ask(request))
        # The supervisor learns of findings only at the end.
        findings = world.evidence.findings
        named = any(self.rank in finding.ranks for finding in findings)
        if not named or not world.worker_link.ask(TakeTerminal(post_mortem=True)):
            return False
        world.worker_link.send(UseTerminal("".join(f"\n{finding}\n" for finding in findings), read=False))
        return True

    def _entered(self, message: Entered) -> bool:
        rank, world = self._rank, self._world
        rank.record_turn()
        if world.debugging:
            self.send(LeaveTerminal())
        if message.stage is Stage.CALL:
            rank.ran = world.pass_gate(rank)
            return rank.ran
        if message.stage is Stage.TEARDOWN:
            if rank.ran and world.body:
                world.body.left = time.monotonic()
            if message.waits:
                world.scheduler.park(rank)
        return True

    def interrupt(self) -> None:
        """The stop signal comes to the main thread, which is the worker's."""
        self._world.worker_link.interrupt()


def current_rank() -> RankThread:
    if here.rank is None:
        error = UsageError(
            "torch.distributed was used from a thread or a process that a rank had started. On the thread "
            "engine only the rank's own thread can: make the call there, or use another engine."
        )
        if (parent := starter()) is not None:
            # The error may end that thread without anybody seeing it.
            parent.misuse = error
        raise error
    return here.rank


def starter() -> RankThread | None:
    """The rank that this thread descends from."""
    return getattr(threading.current_thread(), "everyrank_starter", None)
