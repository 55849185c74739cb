"""All in which a step of a run differs from one of the unbroken run, whether it matters or not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from everyrank._tools.resume import shards
from everyrank._tools.resume.shards import Held
from everyrank._tools.resume.trace import Key, Kind, Reading, Run

_NEVER_ABSENT = (Kind.OPTIMIZER, Kind.SCALER, Kind.GRADIENT, Kind.INPUT)
"""Of any other kind, one run may have what the other has not, such as a copy of its best model."""


class Difference(NamedTuple):
    key: Key
    ranks: tuple[int, ...]
    is_reordered: bool = False
    """The values are the same, so it may only be cut in a way that we do not know."""


def differences(wanted: Run, step: int, found: Run, at: int) -> Iterator[Difference]:
    theirs, ours = wanted.readings(step), found.readings(at)
    for key, held in theirs.items():
        own = ours.get(key, {})
        if wanted.size == found.size:
            ranks = [rank for rank in held if rank in own and own[rank].digest != held[rank].digest]
            if key.kind in _NEVER_ABSENT:
                ranks += [rank for rank in held if rank in found.steps[at] and rank not in own]
            if ranks:
                yield Difference(key, tuple(sorted(ranks)))
        elif own:
            yield from _across_sizes(key, held, own, wanted.size, found.size)
        elif key.kind in _NEVER_ABSENT:
            yield Difference(key, tuple(found.steps[at]))


def _across_sizes(key: Key, wanted: Held, found: Held, was: int, size: int) -> Iterator[Difference]:
    first = next(iter(wanted.values()))
    if key.kind is Kind.BATCH:
        if rows(wanted) != rows(found):
            yield Difference(key, tuple(found))
    elif key.kind is Kind.GENERATOR:
        # No state of a generator gives other ranks the numbers that these drew.
        yield Difference(key, tuple(found))
    elif shards.is_cut(wanted, found) and (pair := shards.side_by_side(wanted, found)):
        one, other = (tensor.nan_to_num() for tensor in pair)
        if not torch.equal(one, other):
            is_declared = any(reading.placement for reading in found.values())
            same_values = torch.equal(one[one != 0].unique(), other[other != 0].unique())
            yield Difference(key, tuple(found), same_values and not is_declared)
    else:
        compared = found if shards.is_uniform(wanted) else [min(found)]
        ranks = [rank for rank in compared if found[rank].digest != first.digest]
        if (
            key.kind is Kind.OPTIMIZER
            and first.values
            and len(wanted) == was > 1
            and shards.is_uniform(wanted)
        ):
            ranks += [rank for rank in range(size) if rank not in found]
        if ranks:
            yield Difference(key, tuple(sorted(ranks)))


def lost_variables(wanted: Run, stopped: Run, found: Run, start: int) -> dict[str, tuple[Reading, Reading]]:
    """Those that training changes alike in every run, and that the restart never gets right. Found first."""
    lost: dict[str, tuple[Reading, Reading]] = {}
    for rank, first in found.steps[0].items():
        theirs, again, ours = (
            [step[rank].variables for step in run.steps if rank in step] for run in (wanted, stopped, found)
        )
        for name, own in first.variables.items():
            right = [step.get(name) for step in theirs]
            if (
                len(set(right) - {None}) > 1
                and all(step.get(name) == one for step, one in zip(again, right, strict=False))
                and all(step.get(name) != one for step, one in zip(ours, right[start:], strict=False))
                and (expected := next(iter(right[start:]), None)) is not None
            ):
                lost.setdefault(name, (own, expected))
    return lost


def rows(batch: Held) -> set[int]:
    return {part for reading in batch.values() for part in reading.parts}
