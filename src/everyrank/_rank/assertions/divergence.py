"""Finds where the records of several worlds first differ, and what could not be compared."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from everyrank._core.model.errors import UsageError
from everyrank._rank.assertions.distance import Tolerance, differences, hidden_by_atol
from everyrank._rank.assertions.hints import count_ranks, hint
from everyrank._rank.assertions.recording import Entry

_MOST_NAMES = 200


class Records:
    """Of one world: each name as the lowest rank that has it recorded it."""

    def __init__(self, by_rank: Sequence[Sequence[Entry]]) -> None:
        self.ranks: dict[str | None, int] = {}
        self.entries: dict[tuple[str | None, int], Entry] = {}
        for entries in by_rank:
            for entry in entries:
                if self.ranks.setdefault(entry.name, entry.rank) == entry.rank:
                    self.entries[entry.name, entry.step] = entry
        self.steps = Counter(name for name, _ in self.entries)
        held = {entry.name for entry in self.entries.values() if _has_values(entry)}
        self.masked = {e.name for entries in by_rank for e in entries if _has_values(e)} - held
        """Names under which the lowest rank has no value, and a higher one has."""


class _Difference(NamedTuple):
    size: int
    entry: Entry
    path: str
    when: str
    phrase: str
    agreed: int
    """How many records came before it."""


def _has_values(entry: Entry) -> bool:
    return any(leaf.value is not None for leaf in entry.leaves.values())


def require_values(entries: Iterable[Entry]) -> None:
    __tracebackhide__ = True
    if not any(map(_has_values, entries)):
        raise UsageError(
            "The function recorded and returned no values that every size has, so there is nothing to "
            'compare. Call everyrank.record("loss", loss) in it, or return its result on rank 0.'
        )


def compare(worlds: Mapping[int, Records], tolerance: Tolerance) -> None:
    """Raises unless each world agrees with the smallest. The smallest size that does not is reported."""
    __tracebackhide__ = True
    base, *sizes = sorted(worlds)
    wanted = worlds[base]
    for size in sizes:
        found = worlds[size]
        for has, lacks in ((base, size), (size, base)):
            for name, rank in worlds[has].ranks.items():
                if rank == 0 and name not in worlds[lacks].ranks:
                    raise UsageError(
                        f"{name!r} was recorded on {count_ranks(has)} and not on {count_ranks(lacks)}. "
                        "Record the same names at every size."
                    )
        require_values(entry for entry, _ in _twins(found, wanted))
        if next(_differences(worlds, size, base, tolerance), None):
            later = (each for n in sizes if n >= size for each in _differences(worlds, n, base, tolerance))
            raise AssertionError(_report(later, worlds, base))
        for name, steps in wanted.steps.items():
            if found.steps[name] not in (0, steps):
                raise AssertionError(
                    f"{name} has {found.steps[name]} steps on {count_ranks(size)} and {steps} on "
                    f"{count_ranks(base)}. The steps that both have agree."
                )


def doubts(worlds: Mapping[int, Records], tolerance: Tolerance) -> Iterator[str]:
    """For worlds that agree: what was missing, or too small to compare, so that the user is warned."""
    base, *sizes = sorted(worlds)
    for name in dict.fromkeys(name for world in worlds.values() for name in world.ranks):
        has = [size for size in worlds if name in worlds[size].ranks]
        if lacks := [size for size in worlds if size not in has]:
            yield (
                f"{name!r} was not compared: rank {worlds[has[0]].ranks[name]} of {has[0]} recorded it, "
                f"and nothing did on {count_ranks(lacks[0])}. Record the same names at every size."
            )
        elif any(name in world.masked for world in worlds.values()):
            yield (
                f"{name!r} was not compared: the lowest rank that recorded it gave no value, such as None. "
                "Record it only on the ranks that have it."
            )
    small: dict[str, tuple[int, float]] = {}
    for size in sizes:
        for entry, twin in _twins(worlds[size], worlds[base]):
            for path, largest in hidden_by_atol(entry.leaves, twin.leaves, tolerance):
                small.setdefault(path, (size, largest))
    if small:
        (path, (size, largest)), *others = small.items()
        also = f" The same holds for {_listed([other for other, _ in others])}." if others else ""
        yield (
            f"{path} differs by a large factor between {count_ranks(base)} and {count_ranks(size)}, and "
            f"passes only because its values, at most {largest:.3g}, are as small as atol.{also} "
            "Pass a smaller atol, or record larger values."
        )


def _twins(found: Records, wanted: Records) -> Iterator[tuple[Entry, Entry]]:
    return ((found.entries[key], entry) for key, entry in wanted.entries.items() if key in found.entries)


def _differences(
    worlds: Mapping[int, Records], size: int, base: int, tolerance: Tolerance
) -> Iterator[_Difference]:
    for agreed, (entry, twin) in enumerate(_twins(worlds[size], worlds[base])):
        several = max(worlds[size].steps[entry.name], worlds[base].steps[entry.name]) > 1
        for path, phrase in differences(entry.leaves, twin.leaves, tolerance):
            yield _Difference(size, entry, path, f" at step {entry.step}" if several else "", phrase, agreed)


def _report(found: Iterable[_Difference], worlds: Mapping[int, Records], base: int) -> str:
    by_path: dict[str, _Difference] = {}
    for each in found:
        by_path.setdefault(each.path, each)
    first, *others = by_path.values()
    key = first.entry.name, first.entry.step
    leaves = {
        size: world.entries[key].leaves[first.path]
        for size, world in worlds.items()
        if key in world.entries and first.path in world.entries[key].leaves
    }
    also = [a.path + a.when + ("" if a.size == first.size else f" on {count_ranks(a.size)}") for a in others]
    lines = [
        f"{first.path}{first.when} is not the same on {count_ranks(first.size)} as on {count_ranks(base)}.",
        f"  {first.phrase}",
        hint(leaves, first.size, base),
        _origin(first.entry, first.agreed),
        f"Also different: {_listed(also)}" if also else "",
    ]
    return "\n".join(filter(None, lines))


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MOST_NAMES])
    return f"{shown} and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else shown


def _origin(entry: Entry, agreed: int) -> str:
    line = entry.line
    with suppress(OSError):
        line = line.removeprefix(os.getcwd() + os.sep)
    by = f" by rank {entry.rank}" if entry.rank else ""
    where = f"Recorded{by} at {line}." if entry.name else "The function returned it."
    if not agreed:
        return f"{where} Nothing was {'compared' if entry.rank else 'recorded'} before it."
    return f"{where} {'The record' if agreed == 1 else f'The {agreed} records'} before it agreed."
