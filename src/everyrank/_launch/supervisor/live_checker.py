"""Feeds the ranks' calls to the checker, and adds what that lacks: a clock, and the ranks' stacks."""

from __future__ import annotations

import linecache
import math
from collections.abc import Callable
from dataclasses import replace

from everyrank._core.model.observed import Observed
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system import stacks
from everyrank._launch.supervisor.policy import Evidence
from everyrank._rules.advice.data_division import padded
from everyrank._rules.advice.rules import advise
from everyrank._rules.checker import idle_threads, wording
from everyrank._rules.checker.checker import Checker
from everyrank._rules.checker.event_stream import EventDecoder
from everyrank._rules.checker.stalls import Doubt

_QUIET = 0.25
"""Seconds without a call before a rank is suspected, and that a mismatched call's late members get."""
_LONG_QUIET = 3.0
"""The same where the backend's algorithm decides whether a wait can end."""
_SECOND_LOOK = 0.1
_TRACED_CALLS = 50_000
"""A trace holds each rank's latest so many."""


def source_of(file: str) -> str:
    return "".join(linecache.getlines(file))


class LiveChecker:
    """Checks one job."""

    def __init__(self, spec: WorldSpec, *, stacks: Callable[[list[int]], dict[int, str]]):
        self.evidence = Evidence(spec)
        self._stacks = stacks
        self._numbers = spec.numbers or range(spec.size)
        """What the checker calls each of the supervisor's ranks."""
        size = self._numbers[-1] + 1
        self._checker = Checker(
            size, ignore=spec.ignore, history=_TRACED_CALLS if spec.trace else 3, source_of=source_of
        )
        self._matcher = self._checker.matcher
        self._matcher.absent = frozenset(range(size)).difference(self._numbers)
        self._decoder = EventDecoder(self._matcher)
        self._heard: set[int] = set()
        self._killed: set[int] = set()
        self._heard_at: dict[int, float] = {}
        self._undecided_at = math.inf
        self._next_look = -math.inf
        self._pause = _QUIET
        self._sighted: set[int] = set()
        """Ranks that had only waiting threads at the last look, and have been silent since."""

    @property
    def stuck(self) -> bool:
        return self._checker.stuck

    def feed(self, rank: int, data: bytes) -> None:
        if data:
            rank = self._numbers[rank]
            self._decoder.feed(rank, data)
            self._heard.add(rank)

    def interrupted(self, rank: int) -> None:
        self._matcher.ranks[self._numbers[rank]].interrupted = True

    def ended(self, rank: int, *, cleanly: bool, killed: bool = False) -> None:
        """A launcher may have `killed` a rank that had done its work, and whose program has not failed."""
        rank = self._numbers[rank]
        if killed and not self._matcher.ranks[rank].failed:
            self._killed.add(rank)
        self._heard.add(rank)
        if cleanly:
            self._matcher.finished(rank)
        else:
            self._matcher.failed(rank)
            self._matcher.silence()

    def poll(self, now: float) -> None:
        if not self.evidence.checking:
            return
        checker = self._checker
        overdue = now - self._undecided_at >= _QUIET
        if self._heard or overdue:
            checker.review(patient=not overdue)
            self._undecided_at = min(now, self._undecided_at) if checker.undecided else math.inf
        if self._heard:
            self._heard_at.update(dict.fromkeys(self._heard, now))
            self._sighted -= self._heard
            self._heard.clear()
            self._pause = _QUIET
            self._next_look = min(self._next_look, now + _QUIET)
        if now >= self._next_look and not self.stuck:
            self._look(now)
        self.evidence.add_from(checker)

    def close(self) -> None:
        self._checker.close()
        self.evidence.add_from(self._checker)
        matcher, spec = self._matcher, self.evidence.spec
        if spec.advises and not matcher.blind:
            failed = [rank for rank, state in enumerate(matcher.ranks) if not state.finished]
            # Ranks that are killed because they or their peers have failed had not done their work.
            killed = self._killed if self._killed >= set(failed) and not self.evidence.convicted else set()
            for finding in advise(
                matcher.observations, spec.ignore, failed=set(failed) - killed, killed=killed
            ):
                self.evidence.add(finding)
        self.evidence.observed = self.observed()

    def observed(self) -> Observed:
        if not self.evidence.checking or self.evidence.unchecked:
            return Observed()
        notes = tuple(dict.fromkeys(padded(self._matcher.observations)))
        return replace(self._matcher.totals(), training=self.evidence.spec.advises, notes=notes)

    def last_calls(self) -> list[str]:
        return wording.last_calls(self._matcher)

    def write_trace(self, name: str, tell: Callable[[str], None], *, failed: bool) -> list[str]:
        """Writes it if the spec asks for one, and returns notes that say where."""
        folder = self.evidence.spec.trace
        if folder is None:
            return []
        from everyrank._rules.report.trace import write_trace

        try:
            return [f"Trace: {path}" for path in write_trace(folder, name, self._checker, failed=failed)]
        except OSError as error:
            problem = f"no trace could be written to {folder}: {error.strerror or error}"
            tell(f"everyrank: {problem}. Name another folder for traces.")
            return [f"Trace: {problem}."]

    def _look(self, now: float) -> None:
        """Report ranks that cannot go on, once two stack dumps in a row agree."""
        checker = self._checker
        self._next_look = now + _SECOND_LOOK
        quiet = [rank for rank, time in self._heard_at.items() if now - time >= _QUIET]
        suspects = checker.stall(quiet, Doubt.TIMEOUT)
        if not suspects:
            self._sighted.clear()
            return
        places = self._stacks([self._numbers.index(rank) for rank in suspects])
        dumps = {self._numbers[place]: dump for place, dump in places.items()}
        waiting = {
            rank
            for rank in suspects
            if idle_threads.all_waiting(stacks.parse(dumps.get(rank, "")), self._matcher.ranks[rank])
        }
        twice, self._sighted = waiting & self._sighted, waiting
        long_quiet = [rank for rank in twice if now - self._heard_at[rank] >= _LONG_QUIET]
        if stall := checker.stall(twice) or checker.stall(long_quiet, Doubt.ALGORITHM):
            checker.convict(stall)
        elif stall := checker.stall(twice, Doubt.TIMEOUT):
            checker.foresee(stall)
        if twice == waiting:
            # Nothing is new, and each look interrupts the ranks.
            self._next_look = now + self._pause
            self._pause = min(2 * self._pause, 2.0)
