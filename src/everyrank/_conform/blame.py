"""Tells a case's own fault from one that an earlier error left behind.

NCCL's backend, for one, can refuse a dtype in the middle of a batch of calls, and leave the batch open. An
all_reduce on one rank still works after that, while every later all_to_all silently does nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from everyrank._conform.cases import FAULTS, Case, Grade, Result


def settle(
    fault: Result, errors: Sequence[Result], rerun: Callable[[Sequence[Case]], Result | None]
) -> list[Result]:
    """The results to record, of which one is always a fault.

    `errors` are the earlier cases of its world in which the backend raised. `rerun` runs cases in a fresh
    world, and grades the last if it was reached.
    """

    def recurs_after(earlier: Sequence[Result]) -> bool:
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
    return [Result(errors[0].case, Grade.CRASHED, "; ".join(filter(None, (errors[0].detail, harm)))), alone]
