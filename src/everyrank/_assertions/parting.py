"""Finds where the records of two worlds part, and what that suggests."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import torch

from everyrank._assertions.distance import Tolerance, first_difference, ratio, widened
from everyrank._assertions.leaves import Leaf
from everyrank._assertions.recording import Entry
from everyrank._model.errors import UsageError

_TELLING = {
    1.0: ("{}", "Is there a sum where a mean belongs?"),
    -1.0: ("one over {}", "Is a mean taken twice, or a gather made without autograd?"),
    0.5: ("the square root of {}", "Is each shard clipped by its own norm?"),
    -0.5: ("one over the square root of {}", "Is a norm taken over one shard?"),
    2.0: ("the square of {}", "Is a value summed over the ranks twice?"),
    -2.0: ("one over the square of {}", "Is a mean taken too often?"),
}


def _ranks(size: int) -> str:
    return "1 rank" if size == 1 else f"{size} ranks"


def require_values(entries: Sequence[Entry]) -> None:
    __tracebackhide__ = True
    if all(leaf.value is None for entry in entries for leaf in entry.leaves.values()):
        raise UsageError(
            "The function recorded and returned no values on rank 0, so there is nothing to compare. "
            'Call everyrank.record("loss", loss) in it, or return its result.'
        )


def compare(
    found: Sequence[Entry], size: int, wanted: Sequence[Entry], base: int, tolerance: Tolerance
) -> None:
    __tracebackhide__ = True
    steps, base_steps = (Counter(entry.name for entry in entries) for entries in (found, wanted))
    if odd := sorted(map(str, steps.keys() ^ base_steps.keys())):
        has, lacks = (size, base) if odd[0] in steps else (base, size)
        raise UsageError(
            f"{odd[0]!r} was recorded on {_ranks(has)} and not on {_ranks(lacks)}. "
            "Record the same names at every size, on rank 0."
        )
    twins = {(entry.name, entry.step): entry for entry in found}
    for agreed, entry in enumerate(wanted):
        twin = twins.get((entry.name, entry.step))
        if twin is not None and (parted := first_difference(twin.leaves, entry.leaves, tolerance)):
            path, phrase = parted
            when = f" at step {entry.step}" if max(steps[entry.name], base_steps[entry.name]) > 1 else ""
            lines = [
                f"{path}{when} is not the same on {_ranks(size)} as on {_ranks(base)}.",
                f"  {phrase}",
                _hint(twin.leaves.get(path), entry.leaves.get(path), size, base),
                _origin(twin, sum((e.name, e.step) in twins for e in wanted[:agreed])),
            ]
            raise AssertionError("\n".join(filter(None, lines)))
    for name in base_steps:
        if steps[name] != base_steps[name]:
            raise AssertionError(
                f"{name} has {steps[name]} steps on {_ranks(size)} and {base_steps[name]} on {_ranks(base)}. "
                "The steps that both have agree."
            )


def _origin(entry: Entry, agreed: int) -> str:
    line = entry.line
    with suppress(OSError):
        line = line.removeprefix(os.getcwd() + os.sep)
    where = f"Recorded at {line}." if entry.name else "The function returned it."
    if not agreed:
        return f"{where} Nothing was recorded before it."
    return f"{where} {'The record' if agreed == 1 else f'The {agreed} records'} before it agreed."


def _hint(found: Leaf | None, wanted: Leaf | None, size: int, base: int) -> str:
    if found is None or wanted is None:
        return ""
    tensors = isinstance(found.value, torch.Tensor) and isinstance(wanted.value, torch.Tensor)
    if tensors and 0 < found.value.numel() * size == wanted.value.numel() * base:
        return "That is the size of one rank's shard. Gather it first, or record a DTensor."
    if (factor := ratio(found, wanted)) is not None:
        value = "the single-process value" if base == 1 else f"the value on {_ranks(base)}"
        growth = "the world size" if base == 1 else "the ratio of the world sizes"
        for power, (name, question) in _TELLING.items():
            if math.isclose(factor, (size / base) ** power, rel_tol=5e-3):
                exact = round((size / base) ** power, 4)
                return f"That is {exact} times {value}: {name.format(growth)}.\n{question}"
        if tensors and wanted.value.count_nonzero() > 1 and not math.isclose(factor, 1, rel_tol=5e-3):
            return f"That is {factor:.4g} times {value} throughout."
    if tensors and found.kind == wanted.kind and wanted.value.numel() > 1 and not wanted.value.is_complex():
        ours, theirs = (widened(leaf).flatten().sort().values for leaf in (found, wanted))
        if torch.allclose(ours, theirs) and not torch.allclose(widened(found), widened(wanted)):
            return "Those are the same numbers in another order."
    return ""
