"""From what the ranks reported, and how their world ended, to a grade."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from everyrank._core.model.names import name_ranks
from everyrank._core.model.outcomes import Status, Verdict
from everyrank._tools.conform.cases import FAULTS, Answer, Case, Grade, Graded, Report
from everyrank._tools.conform.catalogue import OPERATIONS

# The first that any rank reports decides.
_GRADES = {
    Answer.MISMATCH: Grade.WRONG,
    Answer.TIMED_OUT: Grade.HUNG,
    Answer.BROKE: Grade.CRASHED,
    Answer.REFUSED: Grade.UNSUPPORTED,
}


def needs_new_world(case: Case, reports: Sequence[Report]) -> bool:
    """Whether the next case needs a new world. A message that one rank refused to receive would reach it."""
    refused = {report.answer is Answer.REFUSED for report in reports if report.answer is not Answer.IDLE}
    return any(report.unusable for report in reports) or (
        OPERATIONS[case.operation].paired and len(refused) > 1
    )


def raised(case: Case, reports: Sequence[Report]) -> bool:
    """Whether the backend left a call by an error, and so perhaps half done."""
    return case.operation == "invalid_argument" or any(report.answer is Answer.REFUSED for report in reports)


def needs_probe(case: Case, reports: Sequence[Report]) -> bool:
    """Whether something happened that may have broken the group."""
    return case.operation == "invalid_argument" or any(report.answer in _GRADES for report in reports)


def grade_reports(case: Case, reports: Mapping[int, Report]) -> Graded:
    for answer, grade in _GRADES.items():
        if texts := {
            rank: report.text for rank, report in sorted(reports.items()) if report.answer is answer
        }:
            first = next(iter(texts.values()))
            alike = [rank for rank, text in texts.items() if text == first]
            return Graded(case, grade, first if len(alike) == case.size else f"{name_ranks(alike)}: {first}")
    return Graded(case, Grade.SUPPORTED)


def grade_world(case: Case, verdict: Verdict, limit: float) -> Graded:
    """For a world that did not pass."""
    if verdict.status is Status.TIMED_OUT:
        return Graded(case, Grade.HUNG, f"not over after {limit:g} s")
    cause = verdict.causes[0]
    # What a native library prints as it aborts says more than the signal.
    last_words = [line.strip() for line in cause.stderr.splitlines() if "what():" in line][:1]
    return Graded(case, Grade.CRASHED, "; ".join([f"rank {cause.rank}: {cause.summary}", *last_words]))


def grade_unfinished(case: Case, reports: Mapping[int, Report], verdict: Verdict, limit: float) -> Graded:
    """For a case that some rank never came out of. `reports` are from the ranks that did, and failed."""
    heard, ended = grade_reports(case, reports), grade_world(case, verdict, limit)
    if heard.grade is Grade.WRONG:
        return heard
    if ended.grade is not Grade.HUNG or not reports:
        return ended
    if heard.grade is Grade.UNSUPPORTED and OPERATIONS[case.operation].paired:
        # A sender cannot know that its receiver has declined.
        return heard
    return Graded(case, Grade.HUNG, f"{heard.detail}; the other ranks were left waiting")


def grade_aftermath(result: Graded, verdict: Verdict, limit: float) -> Graded:
    """For a case that every rank came out of, and after which the world did not work."""
    if result.grade is Grade.UNSUPPORTED:
        return Graded(result.case, Grade.CRASHED, f"{result.detail}; after that the group no longer worked")
    # A backend may give up its group over an invalid argument, but not its process.
    if result.grade is Grade.SUPPORTED and verdict.status is Status.CRASHED:
        return grade_world(result.case, verdict, limit)
    return result


def find_culprit(
    fault: Graded, errors: Sequence[Graded], rerun: Callable[[Sequence[Case]], Graded | None]
) -> list[Graded]:
    """The results to record, of which one is always a fault. It may be an earlier case's.

    NCCL's backend, for one, can refuse a dtype in the middle of a batch of calls and leave the batch open.
    An all_reduce on one rank still works after that, while every later all_to_all silently does nothing.

    `errors` are the earlier cases of its world in which the backend raised. `rerun` runs cases in a fresh
    world, and grades the last if it was reached.
    """

    def recurs_after(earlier: Sequence[Graded]) -> bool:
        result = rerun([*(each.case for each in earlier), fault.case])
        return result is not None and result.grade in FAULTS

    alone = rerun([fault.case]) if errors else None
    if alone is None or alone.grade in FAULTS:
        return [fault]
    while len(errors) > 1:
        later = errors[len(errors) // 2 :]
        errors = later if recurs_after(later) else errors[: -len(later)]
    if not recurs_after(errors):
        return [replace(fault, detail=f"{fault.detail}; it did not happen again in a fresh world")]
    harm = f"after that, {fault.case.id} ended as {fault.grade.value}, which it does not on its own"
    return [Graded(errors[0].case, Grade.CRASHED, "; ".join(filter(None, (errors[0].detail, harm)))), alone]
