"""Runs cases in as few worlds as the backend allows."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from everyrank._core.model.errors import UsageError, WorldError
from everyrank._core.model.outcomes import Stage, Status, Verdict
from everyrank._launch.engines.runner import function_job, tell_once
from everyrank._launch.supervisor.listener import Listener
from everyrank._launch.supervisor.policy import OWN_FAULT
from everyrank._rules.report.verdict import render
from everyrank._tools.conform import grading
from everyrank._tools.conform.cases import (
    FAULTS,
    Answer,
    Case,
    Failed,
    Finished,
    Grade,
    Graded,
    Reached,
    Report,
)
from everyrank._tools.conform.catalogue import END, OPERATIONS, START
from everyrank._tools.conform.target import Target, load

_GRACE = 2.0


@dataclass
class _WorldProgress:
    """What the ranks of one world have told us so far."""

    cases: Sequence[Case]
    limit: float
    on_progress: Callable[[Case], None]
    reached: int = -1
    ended: list[tuple[Report, ...]] = field(default_factory=list)
    failures: dict[int, Report] = field(default_factory=dict)

    def hear(self, rank: int, relayed: object) -> float | None:
        """Returns the world's new deadline. Every rank sends each message, and the first to arrive counts."""
        if isinstance(relayed, Reached) and relayed.index > self.reached:
            self.reached = relayed.index
            return self.limit
        if isinstance(relayed, Finished) and relayed.index == len(self.ended):
            self.ended.append(relayed.reports)
            self.failures.clear()
            self.on_progress(self.cases[relayed.index])
            # A world that is to be replaced may be unable to shut down.
            return (
                _GRACE if grading.needs_new_world(self.cases[relayed.index], relayed.reports) else self.limit
            )
        if isinstance(relayed, Failed) and relayed.index == len(self.ended):
            self.failures[rank] = relayed.report
            if (
                relayed.report.answer is Answer.REFUSED
                and OPERATIONS[self.cases[relayed.index].operation].paired
            ):
                return min(_GRACE, self.limit)
        return None


@dataclass
class _Driver:
    """The cases of one world size."""

    target: Target
    on_progress: Callable[[Case], None]
    results: dict[Case, Graded] = field(default_factory=dict)
    probe: bool | None = None
    """Whether a plain all_reduce works in a fresh world. Nobody asks until one has failed in a used world."""

    def all(self, cases: Sequence[Case]) -> list[Graded]:
        start, end = bounds(self.target.spec.size)
        # Timeouts spoil a world. They come first, so that the end that is graded follows real work.
        ordered = sorted(cases, key=lambda case: case.operation != "timeout")
        while (pending := [case for case in ordered if case not in self.results]) or end not in self.results:
            world, verdict = self._launch(pending, self.on_progress)
            if world.reached < 0:
                self._record(grading.grade_world(start, verdict, self.target.spec.timeout))
                self._leave_out(pending, "the ranks did not start")
                break
            self._record(Graded(start, Grade.SUPPORTED))
            self._grade(world, verdict, end)
        return [self.results[case] for case in (start, *cases, end) if case in self.results]

    def _launch(
        self, cases: Sequence[Case], on_progress: Callable[[Case], None]
    ) -> tuple[_WorldProgress, Verdict]:
        world = _WorldProgress(cases, self.target.limit, on_progress)
        verdict = _in_a_world(self.target, "run_cases", world.hear, cases, self.probe is not False)
        if (verdict.inexcusable and not _backend_did_not_start(verdict)) or verdict.status is Status.SKIPPED:
            raise WorldError(render(verdict), verdict.outcomes)
        return world, verdict

    def _grade(self, world: _WorldProgress, verdict: Verdict, end: Case) -> None:
        for case, reports in zip(world.cases, world.ended, strict=False):
            self._record(grading.grade_reports(case, dict(enumerate(reports))))
        if world.reached == len(world.cases):
            passed = verdict.status is Status.PASSED
            self._record(
                Graded(end, Grade.SUPPORTED)
                if passed
                else grading.grade_world(end, verdict, self.target.limit)
            )
            return
        case = world.cases[world.reached]
        if world.reached == len(world.ended):
            self._record(grading.grade_unfinished(case, world.failures, verdict, self.target.limit))
            self.on_progress(case)
        if self.results[case].grade in FAULTS:
            earlier = zip(world.cases, world.ended[: world.reached], strict=False)
            errors = [self.results[each] for each, reports in earlier if grading.raised(each, reports)]
            for result in grading.find_culprit(self.results[case], errors, self._rerun):
                self._record(result)
        if world.reached < len(world.ended) and not grading.needs_new_world(case, world.ended[-1]):
            probed = self.probe is not False and grading.needs_probe(case, world.ended[-1])
            if not probed or self._probe_works_when_fresh():
                self._record(grading.grade_aftermath(self.results[case], verdict, self.target.limit))
        if self.results[case].grade is Grade.HUNG:
            self._skip_similar(case, world.cases[world.reached + 1 :])

    def _rerun(self, cases: Sequence[Case]) -> Graded | None:
        world, verdict = self._launch(cases, lambda _: None)
        if len(world.ended) == len(cases):
            return grading.grade_reports(cases[-1], dict(enumerate(world.ended[-1])))
        if world.reached == len(cases) - 1:
            return grading.grade_unfinished(cases[-1], world.failures, verdict, self.target.limit)
        return None

    def _probe_works_when_fresh(self) -> bool:
        if self.probe is None:
            result = self._rerun([Case("all_reduce", self.target.spec.size, "float32", "sum")])
            self.probe = result is not None and result.grade is Grade.SUPPORTED
        return self.probe

    def _skip_similar(self, hung: Case, later: Sequence[Case]) -> None:
        """Each hang costs the whole limit, so an operation that always hangs would cost hours."""
        if hung.group in ("subgroup", "halves"):
            # What hangs may be the making of the group, which no operation would get past.
            self._skip_if_all_hung(later, lambda case: case.group == hung.group, f"with {hung.group!r}")
        if len(OPERATIONS[hung.operation].dtypes) == 1:
            return  # Its cases are few, and each is a scenario of its own.
        for slot, word in enumerate(hung.slots):
            if word:
                alike = partial(_shares_a_slot, hung, slot)
                self._skip_if_all_hung(later, alike, f"of this operation with {word!r}")

    def _skip_if_all_hung(self, later: Sequence[Case], alike: Callable[[Case], bool], which: str) -> None:
        tried = [result.grade for case, result in self.results.items() if alike(case)]
        if len(tried) >= 3 and set(tried) == {Grade.HUNG}:
            self._leave_out(filter(alike, later), f"the first {len(tried)} cases {which} all hung")

    def _leave_out(self, cases: Iterable[Case], why: str) -> None:
        for case in cases:
            if case not in self.results:
                self._record(Graded(case, Grade.NOT_RUN, why))
                self.on_progress(case)

    def _record(self, result: Graded) -> None:
        self.results[result.case] = result


def _shares_a_slot(one: Case, slot: int, other: Case) -> bool:
    return one.operation == other.operation and one.slots[slot] == other.slots[slot]


def bounds(size: int) -> tuple[Case, Case]:
    """The start and the end of a world, which are graded like cases."""
    return Case(START, size), Case(END, size)


def _backend_did_not_start(verdict: Verdict) -> bool:
    """No test may expect that, but here it is a result."""
    return any(
        cause.stage is Stage.RENDEZVOUS
        and cause.summary != OWN_FAULT
        and not isinstance(cause.exception, UsageError)
        for cause in verdict.causes
    )


def _in_a_world(
    target: Target, name: str, on_relayed: Callable[[int, object], float | None], *arguments: object
) -> Verdict:
    # Only now, since it imports torch.
    from everyrank._tools.conform.checks import case_runner

    # The folder's name also keeps this world's keys apart in the store.
    with tempfile.TemporaryDirectory(prefix="everyrank-conform-") as folder:
        job = function_job(
            getattr(case_runner, name), (Path(folder), *arguments, *load(target.imports)), None
        )
        return target.runner.run(job, target.spec, "conform", Listener(on_relayed=on_relayed, tell=tell_once))


def run_cases(
    target: Target, cases: Sequence[Case], on_progress: Callable[[Case], None] = lambda _: None
) -> list[Graded]:
    """A result for each case, between those of the start and the end of the world."""
    return _Driver(target, on_progress).all(cases)


def run_alone(target: Target, case: Case) -> Verdict:
    """Its verdict holds each rank's traceback or stack."""
    # The start and the end of the world are cases too, and need no operation.
    cases = [case] if case.operation in OPERATIONS else []
    return _in_a_world(target, "run_plainly", lambda *_: target.limit, cases)
