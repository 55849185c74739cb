"""The common form of advice: a summary, the user's lines, the fix, and how to silence it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

from everyrank._core.model.findings import Finding
from everyrank._rules.advice.observations import Place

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
    known = [(what, place) for what, place in dict.fromkeys(lines) if place is not None]
    width = max((len(what) for what, _ in known), default=0)
    silencer = f"{code}:{name}" if name else code
    details = (
        *(f"  {what:{width}}   {place}" for what, place in known),
        *fix,
        f'If it is meant, silence this with ignore="{silencer}", or a command\'s --ignore.',
    )
    return Finding(code, "advice", tuple(sorted(ranks)), summary[0].upper() + summary[1:], details)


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
