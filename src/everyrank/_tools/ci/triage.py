"""Sorts failures into new, already broken, flaky and infrastructure. Whatever nothing excuses is new."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from everyrank._core.model.errors import UsageError
from everyrank._core.model.variables import NOT_WITH
from everyrank._tools.ci.causes import Cause
from everyrank._tools.ci.history import PASSED, RERUN, Flip, Flips, record
from everyrank._tools.ci.junit import JUnitResult, JUnitRun
from everyrank._tools.ci.missing_results import MissingResults, find_missing


class FailureKind(str, enum.Enum):
    NEW = "new"
    BROKEN = "broken"
    FLAKY = "flaky"
    INFRASTRUCTURE = "infrastructure"


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    job: str
    test: str
    cause: Cause | None
    """None for a failed attempt that left no text."""
    why: str = ""


@dataclass(frozen=True)
class Triage:
    failures: tuple[Failure, ...]
    gaps: tuple[MissingResults, ...]
    notes: tuple[str, ...]
    passed: int
    skipped: int

    @property
    def blocks(self) -> bool:
        return bool(self.gaps) or any(failure.kind is FailureKind.NEW for failure in self.failures)


@dataclass
class _TestRuns:
    """All that the runs of one job say about one test."""

    failed: list[tuple[JUnitRun, JUnitResult]] = field(default_factory=list)
    passed: list[tuple[JUnitRun, JUnitResult]] = field(default_factory=list)
    passed_on_rerun: bool = False

    @property
    def causes(self) -> list[Cause]:
        """The code's failures come first, so that an infrastructure failure cannot hide one."""
        causes = (cause for _, result in self.failed for cause in result.causes)
        return sorted(causes, key=lambda cause: bool(cause.infrastructure))


_RunsByTest = dict[tuple[str, str], _TestRuns]

_SUFFIXES = {kind: f"({kind} GPUs)" for kind in NOT_WITH}
"""Ends the name of the job. As another job's, such results excuse nothing that happens on real GPUs."""


def triage(
    runs: Sequence[JUnitRun],
    base: Sequence[JUnitRun] = (),
    planned: Mapping[str, Sequence[str]] | None = None,
    history: Path | None = None,
    commit: str = "",
) -> Triage:
    """Also adds the runs to the history. A base or a history that cannot be read excuses nothing."""
    now, before = _gather(runs), _gather(base)
    notes = _remarks(runs, base)
    flips: Flips = {}
    if history is not None:
        try:
            flips = record(history, commit, _outcomes(now))
        except UsageError as error:
            notes.append(f"{error} It was left as it is, and excuses no failure.")
    failures = []
    for job, test in sorted(key for key, seen in now.items() if seen.failed or seen.passed_on_rerun):
        seen = now[job, test]
        # Results from before the jobs had names still serve as a base.
        unnamed = next(filter(job.endswith, _SUFFIXES.values()), "")
        on_base = before.get((job, test)) or before.get((unnamed, test)) or _TestRuns()
        kind, why = _judge(seen, on_base, flips.get((job, test), []), commit)
        failures.append(Failure(kind, job, test, next(iter(seen.causes), None), why))
    skipped = sum(not seen.passed and not seen.failed for seen in now.values())
    gaps = find_missing(runs, planned or {})
    return Triage(tuple(failures), tuple(gaps), tuple(notes), len(now) - len(failures) - skipped, skipped)


def _gather(runs: Sequence[JUnitRun]) -> _RunsByTest:
    records: _RunsByTest = defaultdict(_TestRuns)
    for run in runs:
        for test, result in run.results.items():
            seen = records[f"{run.job} {_SUFFIXES[result.gpus]}".lstrip() if result.gpus else run.job, test]
            if result.causes:
                seen.failed.append((run, result))
            elif result.passed:
                seen.passed.append((run, result))
    repeats = cache(_repeats)
    for seen in records.values():
        if seen.failed:
            seen.passed_on_rerun = all(
                any(repeats(first, second) for second, _ in seen.passed) for first, _ in seen.failed
            )
        else:
            seen.passed_on_rerun = any(result.attempts > 1 for _, result in seen.passed)
    return records


def _repeats(first: JUnitRun, second: JUnitRun) -> bool:
    """Whether the second run had the first one's environment.

    Files that name no job may come from a version matrix, where one version's pass excuses nothing. Among
    those, only a run of nothing but the other's failures, as with ``--last-failed``, is known for a rerun.
    """
    if first.job:
        return True
    failed = {test for test, result in first.results.items() if result.causes}
    return (
        first.started <= second.started
        and len(second.results) < len(first.results)
        and second.results.keys() <= failed
    )


def _outcomes(records: _RunsByTest) -> Iterator[tuple[str, str, str]]:
    """What the history should learn. The machine's faults say nothing about a test."""
    for (job, test), seen in records.items():
        for cause in seen.causes:
            if not cause.infrastructure:
                yield job, test, cause.signature
        if seen.passed_on_rerun or (seen.passed and not seen.failed):
            yield job, test, PASSED
        if seen.passed_on_rerun and not seen.failed:
            yield job, test, RERUN


def _judge(seen: _TestRuns, base: _TestRuns, flips: Sequence[Flip], commit: str) -> tuple[FailureKind, str]:
    if not seen.failed:
        return FailureKind.FLAKY, f"passed on attempt {max(result.attempts for _, result in seen.passed)}"
    if seen.causes[0].infrastructure:
        return FailureKind.INFRASTRUCTURE, "passed on a rerun" if seen.passed_on_rerun else ""
    if seen.passed_on_rerun:
        return FailureKind.FLAKY, "passed on a rerun"
    if any(flip.commit == commit for flip in flips):
        return FailureKind.FLAKY, "also passed on this commit"

    signatures = {one.signature for one in seen.causes if not one.infrastructure}
    flipped = {flip.signature for flip in flips}
    # A failure that the history has seen come and go does not show that the base is broken: the base may
    # have passed on a rerun whose results were not kept.
    earlier = {one.signature for one in base.causes if not one.infrastructure}
    if earlier - flipped and not base.passed_on_rerun:
        return FailureKind.BROKEN, "" if signatures <= earlier else "the base fails with another cause"

    # An old flip excuses only the same failure, or a test that once flipped could never be found broken.
    # Where the cause was not kept, a test that has used up its reruns is not excused by having had one.
    used_reruns = any(result.attempts > 1 for _, result in seen.failed)
    same = signatures <= flipped
    for flip in flips:
        if (same and flip.signature in signatures) or (flip.signature == RERUN and not used_reruns):
            return FailureKind.FLAKY, f"both passed and failed on {flip.commit[:12]}"
    if flips:
        return FailureKind.NEW, "was flaky before, but not in this way"
    return FailureKind.NEW, "passed in another file, which may be another environment" if seen.passed else ""


def _remarks(runs: Sequence[JUnitRun], base: Sequence[JUnitRun]) -> list[str]:
    """What a reader should know, though it decides nothing."""
    notes = [
        f"Base: {run.file} {run.problem}. Failures that it lacks count as new." for run in base if run.problem
    ]
    if files := sorted({file for run in runs for file in run.skipped_files}):
        notes.append(f"Skipped whole, at collection: {_some(files)}.")
    for kind, instead in NOT_WITH.items():
        if passed := {
            test for run in runs for test, one in run.results.items() if one.gpus == kind and one.passed
        }:
            notes.append(f"Passed with {kind} GPUs, not with {instead}: {_some(sorted(passed))}.")
    now = {test for run in runs for test in run.results}
    if gone := sorted({test for run in base for test in run.results} - now):
        notes.append(f"In the base, but not in these results: {_some(gone)}.")
    return notes


def _some(names: Sequence[str], shown: int = 5) -> str:
    listed = ", ".join(names[:shown])
    return f"{listed} and {len(names) - shown} more" if len(names) > shown else listed
