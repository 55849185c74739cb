"""One event loop over a job's messages, deaths and deadlines. `policy` and `progress` say what to do."""

from __future__ import annotations

import math
import selectors
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from everyrank._core.model import messages
from everyrank._core.model.findings import Finding
from everyrank._core.model.names import name_ranks
from everyrank._core.model.outcomes import Outcome, Stage, Status, Verdict
from everyrank._core.system import coverage, oscalls
from everyrank._core.system.debug_log import log
from everyrank._core.system.import_log import ImportLog
from everyrank._launch.supervisor import stack_dumps, terminal
from everyrank._launch.supervisor.clock import Clock
from everyrank._launch.supervisor.connection import Connection, Output, drain
from everyrank._launch.supervisor.decision import decide
from everyrank._launch.supervisor.listener import Listener
from everyrank._launch.supervisor.live_checker import LiveChecker
from everyrank._launch.supervisor.policy import AFTER_FAILURE, OWN_FAULT
from everyrank._launch.supervisor.progress import BodyTimes, LiveRecord, Progress
from everyrank._launch.supervisor.rank_process import RankProcess

_TICK = 0.05
_BUSY_TICK = 0.01
_DELAYS_SHOWN = 4
_FOR_COMPLETIONS = 5.0


@dataclass(frozen=True)
class Attempt:
    verdict: Verdict
    kept: bool
    """The ranks wait for another job."""
    tidy: bool
    """The ranks have let go of everything, so nobody need wait for their processes to end."""
    fired: frozenset[int]
    """The planned faults that have struck, by their place in the spec."""
    restart: bool
    """A planned fault has ended this attempt, and wants all ranks started again."""
    imports: ImportLog | None


def supervise(
    processes: Sequence[RankProcess],
    assignments: Sequence[messages.Assignment],
    listener: Listener,
    restart: Callable[[int], RankProcess],
) -> Attempt:
    with selectors.DefaultSelector() as selector:
        return _Loop(selector, list(assignments), listener, restart).run(processes)


class _Loop:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        assignments: list[messages.Assignment],
        listener: Listener,
        restart: Callable[[int], RankProcess],
    ) -> None:
        self._selector = selector
        self._assignments = assignments
        self._listener = listener
        self._restart = restart
        job = self._job = assignments[0]
        spec = self._spec = job.spec
        clock = Clock()
        self._terminal = terminal.Terminal(listener.uncaptured, clock)
        self._now = clock.now
        self._checker = LiveChecker(spec, stacks=self._dump_stacks)
        self._evidence = self._checker.evidence
        timeout = math.inf if terminal.debugger_attached() else spec.timeout
        self._progress = Progress(
            spec.size, timeout, self._now(), pooled=job.keep, checked=self._evidence.checking
        )
        self._connections: dict[int, Connection] = {}
        self._notes: list[str] = []
        self._imports: ImportLog | None = None
        self._delays: dict[int, list[str]] = defaultdict(list)
        self._fired = set(job.fired)
        self._restarts: dict[int, messages.Assignment] = {}
        self._kept: bool | None = None
        self._stopped_for = ""
        self._restart_at = math.inf

    def run(self, processes: Sequence[RankProcess]) -> Attempt:
        for process, assignment in zip(processes, self._assignments, strict=True):
            outputs = (
                Output(f"[rank {self._spec.number(assignment.rank)}] ", echo)
                for echo in self._listener.echo or (None, None)
            )
            self._connect(Connection(process, *outputs), assignment)
        try:
            while self._progress.live() or self._restarts:
                try:
                    self._step()
                except KeyboardInterrupt:
                    if self._progress.stopping or not self._listener.explain_interrupt:
                        raise
                    self._time_out("was interrupted")
            return self._conclude()
        except KeyboardInterrupt:
            self._let_tear_down()
            raise
        finally:
            self._terminal.leave(self._terminal.holder)

    def _connect(self, connection: Connection, assignment: messages.Assignment) -> None:
        record = self._progress.records[assignment.rank]
        self._connections[record.rank] = connection
        log.debug("rank %d is process %d", record.rank, connection.process.pid)
        self._selector.register(
            connection.process.channel, selectors.EVENT_READ, partial(self._receive, record, connection)
        )
        self._selector.register(
            connection.process.life, selectors.EVENT_READ, partial(self._on_exit, record, connection)
        )
        for pipe, take in connection.pipes().items():
            self._selector.register(pipe, selectors.EVENT_READ, partial(drain, pipe, take))
        connection.send(assignment)

    def _step(self) -> None:
        tick = _BUSY_TICK if self._read_calls() else _TICK
        for connection in self._connections.values():
            if connection.unsent:
                connection.push()
                tick = 0.001
        if self._terminal.holder is None:
            tick = max(0, min(tick, self._progress.next_alarm - self._now()))
        for key, _ in self._selector.select(tick):
            if not key.data():
                self._selector.unregister(key.fileobj)
        if self._terminal.holder is None:
            self._check_deadlines()
        for record in self._progress.passing(self._now()):
            self._open_gate(record)

    def _let_tear_down(self) -> None:
        """After Ctrl-C, for a second at most."""
        self._terminal.leave(self._terminal.holder)
        self._stop()
        until = time.monotonic() + 1
        while self._progress.live() and time.monotonic() < until:
            self._step()

    # Events from the ranks.

    def _read_calls(self) -> bool:
        heard = []

        def feed(rank: int, data: bytes) -> None:
            heard.append(rank)
            self._checker.feed(rank, data)

        for rank, connection in self._connections.items():
            drain(connection.process.calls, partial(feed, rank))
        return bool(heard)

    def _receive(self, record: LiveRecord, connection: Connection) -> bool:
        received, still_open = connection.receive()
        for message in received:
            self._handle(record, connection, message)
        record.hung_up = not still_open
        return still_open

    def _handle(self, record: LiveRecord, connection: Connection, message: object) -> None:
        match message:
            case messages.Entered():
                log.debug("rank %d enters %s", record.rank, message.stage.name.lower())
                self._terminal.leave(record.rank)
                self._progress.entered(record, message, self._now())
                if message.stage is Stage.DESTROY and not record.incidents:
                    self._tell_checker_of_end(record, cleanly=record.ran)
            case messages.ErrorRaised() if outcome := record.new_outcome(message):
                self._trouble(record, message.serial, outcome, lost_peer=message.lost_peer)
            case messages.Relayed(value=value) if self._listener.on_relayed is not None:
                if (seconds := self._listener.on_relayed(record.rank, value)) is not None:
                    self._progress.allow(seconds, self._now())
            case ImportLog():
                if self._imports is None or not self._imports.stale:
                    self._imports = message
            case messages.CoverageData():
                coverage.add(message)
            case Finding() | messages.CheckingOff():
                self._evidence.add(message)
            case messages.TakeTerminal() | messages.UseTerminal() | messages.LeaveTerminal():
                connection.read_pipes()
                self._serve_debugger(record, connection, message)
            case messages.HoldBegan(where=where, seconds=seconds):
                self._delays[record.rank].append(f"{seconds:g} s {where}")
                self._progress.extend(seconds)
            case messages.FaultFired():
                self._on_fault(record, connection, message)
            case messages.OwnFault(traceback=text):
                self._evidence.add(message)
                self._fail(record, Status.FAILED, OWN_FAULT, text)
                self._kill([record])
            case messages.Done(token=self._job.token):
                self._done(record, message)

    def _serve_debugger(self, record: LiveRecord, connection: Connection, request: object) -> None:
        match request:
            case messages.TakeTerminal(post_mortem=post_mortem, stopped=stopped):
                wanted = not stopped or record is self._progress.to_debug
                taken = wanted and self._terminal.take(record.rank, post_mortem=post_mortem)
                if taken and stopped:
                    print(f"\n{self._stopped_for}", flush=True)
                connection.send(taken)
            case messages.UseTerminal(text=prompt, read=True):
                connection.send(terminal.read(prompt, partial(self._complete, record, connection)))
            case messages.UseTerminal(text=text):
                print(text, end="", flush=True)
            case messages.LeaveTerminal():
                self._terminal.leave(record.rank)

    def _complete(self, record: LiveRecord, connection: Connection, request: messages.Complete) -> list[str]:
        """Answers Tab at a debugger's prompt. The loop is blocked in `input` meanwhile."""
        connection.send(request)
        words, still_open, until = None, True, time.monotonic() + _FOR_COMPLETIONS
        while words is None and still_open and time.monotonic() < until:
            time.sleep(_BUSY_TICK)
            received, still_open = connection.receive()
            for message in received:
                if isinstance(message, messages.Completions):
                    words = message.words
                else:
                    self._handle(record, connection, message)
        return words or []

    def _tell_checker_of_end(self, record: LiveRecord, *, cleanly: bool) -> None:
        self._read_calls()
        self._checker.ended(record.rank, cleanly=cleanly)

    def _on_fault(self, record: LiveRecord, connection: Connection, message: messages.FaultFired) -> None:
        fault = self._spec.faults[message.index]
        self._fired.add(message.index)
        self._notes.append(f"As planned: the {fault}, {message.where}.")
        record.excused = fault.action in ("kill", "stall")
        if fault.restart == "all":
            # The rank is killed together with the others, so no error of theirs is caused by its death.
            self._restart_at = min(self._restart_at, self._now() + AFTER_FAILURE)
            return
        if fault.action != "delay":
            self._tell_checker_of_end(record, cleanly=False)
        connection.send(None)
        if fault.restart:
            self._restarts[record.rank] = self._assignments[record.rank].again(
                frozenset(self._fired), message.rendezvous_counts
            )

    def _done(self, record: LiveRecord, message: messages.Done) -> None:
        record.done = record.gone = True
        record.tidy = message.tidy
        if failure := record.load_result(message.result):
            self._trouble(record, "result", failure)

    def _on_exit(self, record: LiveRecord, connection: Connection) -> bool:
        code = connection.exit_code()
        log.debug("rank %d has ended, with the exit code %s", record.rank, code)
        if code is None:
            connection.process.kill_group()
        self._receive(record, connection)
        connection.read_pipes()
        if not (record.gone or record.excused):
            summary, details = (
                oscalls.describe_exit(code, connection.process.lost_with),
                stack_dumps.tidy(connection.take_dump()),
            )
            death = Outcome(record.rank, Status.CRASHED, record.stage_begun, summary, details, exit_code=code)
            self._trouble(record, "death", death)
        record.gone = True
        self._terminal.leave(record.rank)
        if (again := self._restarts.pop(record.rank, None)) is not None and self._progress.healthy:
            self._assignments[record.rank], self._progress.records[record.rank] = (
                again,
                LiveRecord(record.rank),
            )
            self._connect(Connection(self._restart(record.rank), connection.stdout, connection.stderr), again)
        return False

    def _fail(self, record: LiveRecord, status: Status, summary: str, details: str = "") -> None:
        outcome = Outcome(record.rank, status, record.stage or Stage.IMPORT, summary, details)
        self._progress.trouble(record, (status, record.stage), outcome, self._now())

    def _trouble(self, record: LiveRecord, key: object, outcome: Outcome, *, lost_peer: bool = False) -> None:
        log.debug("rank %d %s: %s", record.rank, outcome.status.value, outcome.summary)
        if not record.incidents and not self._progress.stopping:
            self._tell_checker_of_end(record, cleanly=False)
        self._progress.trouble(record, key, outcome, self._now(), lost_peer=lost_peer)

    # Actions on the ranks.

    def _open_gate(self, record: LiveRecord) -> None:
        if record.stage is Stage.DESTROY and self._kept is None:
            self._kept = self._progress.fit_for_another()
        self._connections[record.rank].send(messages.GateOpened(self._progress.healthy, bool(self._kept)))

    def _check_deadlines(self) -> None:
        progress = self._progress
        if not progress.stopping:
            self._checker.poll(self._now())
        if not progress.stopping and self._evidence.fatal:
            findings = self._evidence.findings
            self._stop("\n\n".join(map(str, findings)), findings[0].ranks)
        elif not progress.stopping and progress.must_stop(self._now()):
            self._stop()
        elif progress.healthy and self._now() >= self._restart_at:
            self._kill(progress.live())
        elif progress.out_of_time(self._now()):
            self._time_out(f"timed out after {progress.timeout:g} s")
        self._kill(progress.blocked(self._now()))

    def _stop(self, why: str = "", suspects: Sequence[int] = ()) -> None:
        """`why` and `suspects` are for a post-mortem, where no rank has raised."""
        self._stopped_for = why
        log.debug("stopping the ranks: %s", why.partition("\n")[0] or "the job cannot pass any more")
        for record in self._progress.stop(self._now(), suspects if self._job.post_mortem else ()):
            # Before its first message a rank has no handler, and the signal would kill it.
            if record.stage is not None:
                log.debug("interrupting rank %d", record.rank)
                self._checker.interrupted(record.rank)
                self._connections[record.rank].process.signal(oscalls.STOP_SIGNAL)

    def _time_out(self, what: str) -> None:
        progress = self._progress
        stuck = [record for record in progress.live() if not record.waiting]
        frozen = [record for record in stuck if self._connections[record.rank].process.frozen()]
        dumps = self._dump_stacks([record.rank for record in stuck], thaw=True)
        # A rank that is not waiting for the others is the likelier cause.
        stuck.sort(
            key=lambda record: (record not in frozen, stack_dumps.waits_for_peers(dumps.get(record.rank, "")))
        )
        for record in stuck:
            summary = f"{what}, suspended by a signal" if record in frozen else what
            self._fail(record, Status.TIMED_OUT, summary, stack_dumps.tidy(dumps.get(record.rank, "")))
        if progress.stopping:
            self._kill(progress.live())
        else:
            self._notes += self._checker.last_calls()
            self._stop(f"The world {what}.", [record.rank for record in stuck])

    def _kill(self, records: Iterable[LiveRecord]) -> None:
        for record in records:
            log.debug("killing rank %d", record.rank)
            if not record.incidents:
                self._fail(record, Status.STOPPED, "was stopped")
            self._connections[record.rank].process.kill()
            record.gone = True

    def _dump_stacks(self, ranks: Iterable[int] | None = None, *, thaw: bool = False) -> dict[int, str]:
        answering = {record.rank for record in self._progress.live() if record.stage is not None}
        asked = answering if ranks is None else answering.intersection(ranks)
        return stack_dumps.dump({rank: self._connections[rank] for rank in asked}, thaw=thaw)

    def _conclude(self) -> Attempt:
        records = self._progress.records
        self._read_calls()
        self._checker.close()
        for record in records:
            record.stdout, record.stderr = self._connections[record.rank].finish()
        verdict = decide(records, self._evidence)
        failed = verdict.status not in (Status.PASSED, Status.SKIPPED)
        self._notes += self._checker.write_trace(self._job.name, self._listener.tell, failed=failed)
        now = self._now()
        body = self._progress.body or BodyTimes(now)
        verdict = replace(
            verdict,
            notes=(*verdict.notes, *_describe_delays(self._delays), *self._notes),
            debugged=self._terminal.had_post_mortem,
            seconds=body.seconds(now),
        )
        tidy = all(record.tidy for record in records)
        kept = bool(self._kept) and all(record.done for record in records)
        restart = self._restart_at < math.inf and not verdict.causes and not self._evidence.fatal
        return Attempt(verdict, kept, tidy, frozenset(self._fired), restart, self._imports)


def _describe_delays(delays: dict[int, list[str]]) -> list[str]:
    """Only the latest, since a race shows soon after the delay that caused it."""
    alike = defaultdict(list)
    for rank, places in delays.items():
        alike[tuple(places[-_DELAYS_SHOWN:])].append(rank)
    return [f"Held back: {name_ranks(ranks)}, {'; '.join(places)}." for places, ranks in alike.items()][
        :_DELAYS_SHOWN
    ]
