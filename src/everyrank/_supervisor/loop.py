"""One event loop over a job's messages, deaths and deadlines.

Ranks meet at gates: before the rendezvous, before the body, and before the group is destroyed. After the first
trouble the others get a moment to reach their own end. Then they are interrupted, so that their teardown runs,
and those that are blocked are killed.
"""

from __future__ import annotations

import math
import pickle
import selectors
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from everyrank._engines.process import RankProcess
from everyrank._model import messages
from everyrank._model.errors import UsageError
from everyrank._model.outcomes import Outcome, Stage, Status, Verdict
from everyrank._rank import coverage, exceptions, system
from everyrank._supervisor import stacks
from everyrank._supervisor.line import Line, drain
from everyrank._supervisor.output import Output
from everyrank._supervisor.record import Incident, Record, decide
from everyrank._supervisor.terminal import Terminal, debugger_attached
from everyrank._supervisor.watch import Watch

AFTER_FAILURE = 0.4
"""Seconds that peers get to fail in their own way."""
AFTER_SKIP = 1.0
UNTIL_KILL = 0.3
FOR_TEARDOWN = 10.0
"""Once the ranks are being stopped."""
FOR_START = 120.0
"""On top of the timeout, until the first rank has its imports."""
LINGER = 1.0
"""How long a finished rank keeps its connections open for peers that may still be setting them up."""
_TICK = 0.05
_BUSY_TICK = 0.01


@dataclass(frozen=True)
class Audience:
    """What the front end wants to hear while a job runs."""

    echo: tuple[Callable[[str], object], Callable[[str], object]] | None = None
    """Takers of the ranks' standard output and error, line by line."""
    on_note: Callable[[int, Any], float | None] | None = None
    """May return a number of seconds from now, to which the deadline moves."""
    tell: Callable[[str], None] = print
    uncaptured: Callable[[], AbstractContextManager[object]] = nullcontext
    trace: Path | None = None


@dataclass(frozen=True)
class Ending:
    verdict: Verdict
    kept: bool
    """The ranks wait for another job."""
    tidy: bool
    """The ranks have let go of everything, so nobody need wait for their processes to end."""


class _Seat(Record):
    def __init__(self, rank: int, line: Line) -> None:
        super().__init__(rank)
        self.line = line
        self.entered = 0.0
        self.waiting = False
        self.condition: object = None
        self.has_children = False
        self.gone = False
        """Nothing more will be heard from it."""


def supervise(
    processes: Sequence[RankProcess], assignments: Sequence[messages.Assignment], audience: Audience
) -> Ending:
    with selectors.DefaultSelector() as selector:
        return _Loop(selector, processes, assignments, audience).run()


class _Loop:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        processes: Sequence[RankProcess],
        assignments: Sequence[messages.Assignment],
        audience: Audience,
    ) -> None:
        self._selector = selector
        self._job = assignments[0]
        self._spec = self._job.spec
        self._audience = audience
        self._terminal = Terminal(audience.uncaptured)
        self._watch = Watch(self._spec, trace=self._job.trace, stacks=self._dump_stacks)
        self._timeout = math.inf if debugger_attached() else self._spec.timeout
        self._began = self._now()
        self._deadline = self._began + self._timeout + FOR_START
        self._stop_at = self._kill_at = math.inf
        self._stopping = self._kept = False
        self._body: list[float] = []
        """When the body began, and when the last rank left it."""
        self._notes: list[str] = []
        self._own_fault = False
        self._seats = [self._seat(*pair) for pair in zip(processes, assignments, strict=True)]

    def _now(self) -> float:
        return self._terminal.clock()

    def _seat(self, process: RankProcess, assignment: messages.Assignment) -> _Seat:
        outputs = (Output(f"[rank {assignment.rank}] ", echo) for echo in self._audience.echo or (None, None))
        seat = _Seat(assignment.rank, Line(process, *outputs))
        self._selector.register(process.channel, selectors.EVENT_READ, partial(self._listen, seat))
        self._selector.register(process.life, selectors.EVENT_READ, partial(self._bury, seat))
        for pipe, take in seat.line.pipes().items():
            self._selector.register(pipe, selectors.EVENT_READ, partial(drain, pipe, take))
        seat.line.send(assignment)
        return seat

    def _live(self) -> list[_Seat]:
        return [seat for seat in self._seats if not seat.gone]

    def run(self) -> Ending:
        try:
            while self._live():
                self._pass()
            return self._conclude()
        except KeyboardInterrupt:
            self._let_tear_down()
            raise
        finally:
            self._terminal.leave(self._terminal.holder)

    def _pass(self) -> None:
        tick = _BUSY_TICK if self._read_calls() else _TICK
        for seat in self._seats:
            if seat.line.unsent:
                seat.line.push()
                tick = 0.001
        due = min(self._stop_at, self._kill_at, self._deadline) - self._now()
        wait = _TICK if self._terminal.holder is not None else max(0, min(due, tick))
        for key, _ in self._selector.select(wait):
            if not key.data():
                self._selector.unregister(key.fileobj)
        if self._terminal.holder is None:
            self._keep_time()
        self._open_gates()

    def _let_tear_down(self) -> None:
        """After Ctrl-C, for a second at most."""
        self._terminal.leave(self._terminal.holder)
        self._stop()
        until = time.monotonic() + 1
        while self._live() and time.monotonic() < until:
            self._pass()

    # What ranks say and do.

    def _read_calls(self) -> bool:
        heard = []

        def feed(rank: int, data: bytes) -> None:
            heard.append(rank)
            self._watch.feed(rank, data)

        for seat in self._seats:
            drain(seat.line.process.calls, partial(feed, seat.rank))
        return bool(heard)

    def _listen(self, seat: _Seat) -> bool:
        received, still_open = seat.line.receive()
        for message in received:
            self._handle(seat, message)
        if not still_open and seat.done:
            seat.gone = True
        return still_open

    def _handle(self, seat: _Seat, message: object) -> None:
        match message:
            case messages.Entered():
                self._entered(seat, message)
            case messages.Trouble(serial=serial, outcome=outcome) if serial in seat.incidents:
                known = seat.incidents[serial]
                known.outcome = replace(known.outcome, details=outcome.details)
            case messages.Trouble(serial=serial, outcome=outcome, error=error):
                outcome = replace(outcome, exception=error and exceptions.unpack(error))
                self._trouble(seat, serial, outcome, lost_peer=message.lost_peer)
            case messages.Note(value=value) if self._audience.on_note is not None:
                if (seconds := self._audience.on_note(seat.rank, value)) is not None and not self._stopping:
                    self._deadline, self._timeout = self._now() + seconds, seconds
            case messages.Covered():
                coverage.add(message)
            case messages.CheckingOff(reason=reason) if self._spec.check != "off":
                self._audience.tell(f"everyrank: checking is off: {reason}")
            case messages.TakeTerminal(post_mortem=post_mortem):
                seat.line.send(self._terminal.take(seat.rank, post_mortem=post_mortem))
            case messages.UseTerminal(text=text, read=True):
                seat.line.read_pipes()
                seat.line.send(self._terminal.read(text))
            case messages.UseTerminal(text=text):
                self._terminal.write(text)
            case messages.LeaveTerminal():
                self._terminal.leave(seat.rank)
            case messages.OwnFault(traceback=text):
                self._own_fault = True
                self._fail(seat, Status.FAILED, "everyrank itself failed; please report this", text)
                self._kill([seat])
            case messages.Done(token=self._job.token):
                self._done(seat, message)

    def _entered(self, seat: _Seat, message: messages.Entered) -> None:
        now = self._now()
        self._terminal.leave(seat.rank)
        if message.stage is Stage.RENDEZVOUS:
            # The first rank shows how long the imports should take.
            self._deadline = min(self._deadline, now + max(self._timeout, now - self._began))
        if seat.stage is Stage.CALL and self._body:
            self._body[1] = now
        seat.stage, seat.entered, seat.waiting, seat.condition = (
            message.stage,
            now,
            message.waits,
            message.condition,
        )
        if message.stage is Stage.DESTROY and not seat.incidents:
            self._read_calls()
            self._watch.ended(seat.rank, cleanly=seat.ran)

    def _done(self, seat: _Seat, message: messages.Done) -> None:
        seat.done, seat.has_children = True, message.has_children
        # A child may hold the channel open.
        seat.gone = self._kept or message.has_children
        if message.result is not None:
            try:
                seat.result = pickle.loads(message.result)
            except Exception as error:
                problem = UsageError(f"The rank's result cannot be unpickled in the caller: {error!r}")
                outcome = exceptions.describe(problem, seat.rank, Stage.CALL, "")
                self._trouble(seat, "result", replace(outcome, exception=problem))

    def _bury(self, seat: _Seat) -> bool:
        code = seat.line.exit_code()
        if code is None:
            seat.line.process.kill_group()
        self._listen(seat)
        if not seat.done and not seat.gone:
            seat.line.read_pipes()
            details = stacks.tidy(seat.line.take_dump())
            stage = seat.stage or Stage.IMPORT
            self._trouble(
                seat,
                "death",
                Outcome(seat.rank, Status.CRASHED, stage, system.describe_exit(code), details, None, code),
            )
        seat.gone = True
        self._terminal.leave(seat.rank)
        return False

    def _fail(
        self, seat: _Seat, status: Status, summary: str, details: str = "", order: float | None = None
    ) -> None:
        outcome = Outcome(seat.rank, status, seat.stage or Stage.IMPORT, summary, details)
        self._trouble(seat, (status, seat.stage), outcome, order=order)

    def _trouble(
        self,
        seat: _Seat,
        key: object,
        outcome: Outcome,
        *,
        lost_peer: bool = False,
        order: float | None = None,
    ) -> None:
        now = self._now()
        self._read_calls()
        if not seat.incidents and not self._stopping and outcome.status is not Status.TIMED_OUT:
            self._watch.ended(seat.rank, cleanly=False)
        seat.incidents[key] = Incident(outcome, now if order is None else order, self._stopping, lost_peer)
        if not self._stopping:
            grace = AFTER_SKIP if outcome.status is Status.SKIPPED else AFTER_FAILURE
            self._stop_at = min(self._stop_at, now + grace)

    # What we do.

    @property
    def _sound(self) -> bool:
        return not self._stopping and self._stop_at == math.inf

    def _open_gates(self) -> None:
        live = self._live()
        slowest = min((seat.stage or 0 for seat in live), default=0)
        for seat in live:
            if not seat.waiting or seat.stage is None:
                continue
            everyone = slowest >= seat.stage
            if seat.stage <= Stage.CALL:
                opens = everyone or not self._sound
            elif seat.stage is Stage.DESTROY and self._sound and not self._job.keep:
                opens = everyone or self._now() - seat.entered > LINGER
            else:
                opens = everyone or self._stopping
            if opens:
                self._let_through(seat)

    def _let_through(self, seat: _Seat) -> None:
        now = self._now()
        seat.waiting = False
        if seat.stage is Stage.RENDEZVOUS and self._sound:
            self._deadline = now + self._timeout
        elif seat.stage is Stage.CALL and self._sound:
            seat.ran = True
            self._body = [now, now]
        elif (
            seat.stage is Stage.DESTROY
            and self._job.keep
            and all(s.waiting or s is seat for s in self._seats)
        ):
            self._watch.poll(time.monotonic())
            conditions = {other.condition for other in self._seats}
            self._kept = (
                self._sound and not self._watch.findings and len(conditions) == 1 and None not in conditions
            )
        seat.line.send(messages.Passage(self._sound, self._kept))

    def _keep_time(self) -> None:
        if not self._stopping:
            self._watch.poll(time.monotonic())
        now = self._now()
        if not self._stopping and (self._watch.fatal or now >= self._stop_at):
            self._stop()
        elif now >= self._deadline and self._stop_at == math.inf:
            self._time_out()
        if now >= self._kill_at:
            self._kill_at = math.inf
            self._kill(seat for seat in self._live() if self._blocked(seat))

    def _blocked(self, seat: _Seat) -> bool:
        """It has not answered the interruption."""
        statuses = {incident.outcome.status for incident in seat.incidents.values()}
        stuck = (Status.TIMED_OUT, seat.stage) in seat.incidents and len(statuses) == 1
        return stuck or ((seat.stage or 0) <= Stage.CALL and not statuses)

    def _stop(self) -> None:
        now = self._now()
        unfinished = [seat for seat in self._live() if (seat.stage or 0) <= Stage.CALL]
        statuses = {one.outcome.status for seat in self._seats for one in seat.incidents.values()}
        if unfinished or statuses != {Status.SKIPPED}:
            self._deadline, self._timeout = now + FOR_TEARDOWN, FOR_TEARDOWN
        self._stopping, self._stop_at, self._kill_at = True, math.inf, now + UNTIL_KILL
        for seat in unfinished:
            if seat.stage is not None:
                seat.line.process.signal(system.STOP_SIGNAL)

    def _time_out(self) -> None:
        stuck = [seat for seat in self._live() if not seat.waiting and not seat.done]
        frozen = [seat for seat in stuck if _frozen(seat.line.process.pid)]
        dumps = self._dump_stacks([seat.rank for seat in stuck], thaw=True)
        now = self._now()
        for seat in stuck:
            dump = dumps.get(seat.rank, "")
            summary = f"timed out after {self._timeout:g} s" + (", suspended by a signal" * (seat in frozen))
            # Who is not waiting for the others is the likelier cause.
            order = now + (seat not in frozen) * (1 + stacks.waits_for_peers(dump)) * 1e-6
            self._fail(seat, Status.TIMED_OUT, summary, stacks.tidy(dump), order)
        if self._stopping:
            self._kill(self._live())
        else:
            self._notes += self._watch.last_calls()
            self._stop()

    def _kill(self, seats: Iterable[_Seat]) -> None:
        for seat in list(seats):
            if not seat.incidents:
                self._fail(seat, Status.STOPPED, "was stopped")
            seat.line.process.kill()
            seat.gone = True

    def _dump_stacks(self, ranks: Iterable[int] | None = None, *, thaw: bool = False) -> dict[int, str]:
        """faulthandler answers from a signal handler, so a rank that is stuck in C++ does too."""
        asked = self._live() if ranks is None else [self._seats[rank] for rank in ranks]
        lines = {
            seat.rank: seat.line for seat in asked if seat.stage is not None and seat.line.process.stacks
        }
        for line in lines.values():
            line.read_pipes()
            line.take_dump()
            line.process.signal(system.STACKS_SIGNAL)
            if thaw:
                line.process.signal(signal.SIGCONT)
        until = time.monotonic() + (2 if thaw else 0.3)
        sizes = [0] * len(lines)
        while lines and time.monotonic() < until:
            time.sleep(0.01)
            for line in lines.values():
                line.read_pipes()
            before, sizes = sizes, [len(line.dump) for line in lines.values()]
            if all(sizes) and sizes == before:
                break
        return {rank: line.take_dump() for rank, line in lines.items()}

    def _conclude(self) -> Ending:
        self._read_calls()
        self._watch.close()
        for seat in self._seats:
            seat.line.read_pipes()
            seat.line.stdout.flush()
            seat.line.stderr.flush()
            seat.stdout, seat.stderr = seat.line.stdout.text(), seat.line.stderr.text()
        verdict = decide(
            self._seats, self._watch.findings, fatal=self._watch.fatal, require=self._spec.require
        )
        if self._audience.trace is not None:
            failed = verdict.status not in (Status.PASSED, Status.SKIPPED)
            written = self._watch.write_trace(self._audience.trace, self._job.name, failed=failed)
            self._notes += [f"Trace: {path}" for path in written]
        misused = any(isinstance(cause.exception, UsageError) for cause in verdict.causes)
        now = self._now()
        start, end = self._body or (now, now)
        verdict = replace(
            verdict,
            notes=(*verdict.notes, *self._notes),
            inexcusable=verdict.inexcusable or self._own_fault or misused,
            seconds={Stage.CALL: end - start, Stage.TEARDOWN: now - end},
        )
        tidy = all(seat.done and not seat.has_children for seat in self._seats)
        return Ending(verdict, self._kept and verdict.status is Status.PASSED and not verdict.findings, tidy)


def _frozen(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
