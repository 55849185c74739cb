"""The common form of advice: a summary, the user's lines, the fix, and how to silence it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from everyrank._core.model.findings import Finding
from everyrank._rules.advice.observations import Broken, Place
from everyrank._rules.checker.calls import Line

_Value = TypeVar("_Value", bound=Hashable)


def advice(
    code: str,
    ranks: Iterable[int],
    summary: str,
    lines: Iterable[tuple[str, Place]],
    *fix: str,
    name: str = "",
) -> Finding:
    """`lines` are the user's, each with what happens there. `name` narrows what `ignore` would silence."""
    known = [(what, place) for what, place in lines if place is not None]
    width = max((len(what) for what, _ in known), default=0)
    silencer = f"{code}:{name}" if name else code
    details = (
        *(f"  {what:{width}}   {place}" for what, place in known),
        *fix,
        f'If it is meant, silence this with ignore="{silencer}", or a command\'s --ignore.',
    )
    return Finding(code, "advice", tuple(sorted(ranks)), summary[0].upper() + summary[1:], details)


def not_observed(ranks: Iterable[int], reasons: Iterable[str]) -> Finding:
    summary = f"The ranks were not fully observed: {'; '.join(reasons)}."
    return advice("not-observed", ranks, summary, (), "So a lack of other advice proves nothing.")


def own_fault(broken: Sequence[tuple[int, Broken]]) -> Finding:
    """It offers no way to silence it, since the user has done nothing that could be meant."""
    faults = dict.fromkeys(one for _, one in broken)
    subjects = " or ".join(dict.fromkeys(one.subject for one in faults))
    return Finding(
        "not-observed",
        "advice",
        tuple(sorted({rank for rank, _ in broken})),
        f"everyrank itself failed, and did not check {subjects} to the end. Please report this.",
        (*(f"  {one.error}" for one in faults), "The program was not affected, and all other advice holds."),
    )


def called_from(what: str, lines: Sequence[Line]) -> list[tuple[str, Place]]:
    """The line to change may be that of a helper's caller."""
    return [("  called from" if at else what, line) for at, line in enumerate(lines)]


def listed(names: Iterable[str], most: int = 4) -> str:
    every = list(names)
    return ", ".join(
        every if len(every) <= most else [*every[: most - 1], f"and {len(every) - most + 1} more"]
    )


def alike(values: Mapping[int, _Value]) -> list[list[int]]:
    """The ranks, sorted into those that hold the same value."""
    classes: dict[_Value, list[int]] = {}
    for rank, value in sorted(values.items()):
        classes.setdefault(value, []).append(rank)
    return list(classes.values())
