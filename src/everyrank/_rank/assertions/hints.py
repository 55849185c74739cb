"""What the way in which a value differs between worlds suggests."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from everyrank._rank.assertions.distance import ratio, widened
from everyrank._rank.assertions.leaves import Leaf

_TELLING = {
    1.0: ("{}", "Is there a sum where a mean belongs, or a sum made twice?"),
    -1.0: (
        "one over {}",
        "Is a mean taken twice, or where a sum belongs, or a gather made without autograd?",
    ),
    0.5: ("the square root of {}", "Is each shard clipped by its own norm?"),
    -0.5: ("one over the square root of {}", "Is a norm taken over one shard, or summed over replicas?"),
    2.0: ("the square of {}", "Is a value summed over the ranks twice?"),
    -2.0: ("one over the square of {}", "Is a mean taken too often?"),
}
REORDERED = "Those are the same numbers in another order"


def question(power: float) -> str:
    """For a value that is off by this power of the number of ranks."""
    return _TELLING[power][1]


def count_ranks(size: int) -> str:
    return "1 rank" if size == 1 else f"{size} ranks"


def hint(leaves: Mapping[int, Leaf], size: int, base: int) -> str:
    """About the value on `size` ranks. `leaves` has it for each size at which it was recorded."""
    if size not in leaves or base not in leaves:
        return ""
    found, wanted = leaves[size], leaves[base]
    tensors = isinstance(found.value, torch.Tensor) and isinstance(wanted.value, torch.Tensor)
    if tensors and 0 < found.value.numel() * size == wanted.value.numel() * base:
        return "That is the size of one rank's shard. Gather it first, or record a DTensor."
    if (factor := ratio(found, wanted)) is not None and not _near(factor, 1):
        value = "the single-process value" if base == 1 else f"the value on {count_ranks(base)}"
        growth = "the world size" if base == 1 else "the ratio of the world sizes"
        factors = {other: ratio(leaf, wanted) for other, leaf in leaves.items() if other != base}
        for power, (name, _) in _TELLING.items():
            if all(_near(each, (other / base) ** power) for other, each in factors.items()):
                exact = round((size / base) ** power, 4)
                doubt = " A third size would tell that from a constant factor." if len(factors) == 1 else ""
                return f"That is {exact} times {value}: {name.format(growth)}.\n{question(power)}{doubt}"
        if tensors and wanted.value.count_nonzero() > 1:
            constant = len(factors) > 1 and all(_near(each, factor) for each in factors.values())
            where = ", at every larger size" if constant else ""
            return f"That is {factor:.4g} times {value} throughout{where}."
    if tensors and found.kind == wanted.kind and wanted.value.numel() > 1 and not wanted.value.is_complex():
        ours, theirs = (widened(leaf).flatten().sort().values for leaf in (found, wanted))
        if torch.allclose(ours, theirs) and not torch.allclose(widened(found), widened(wanted)):
            return f"{REORDERED}."
    return ""


def _near(factor: float | None, other: float) -> bool:
    return factor is not None and math.isclose(factor, other, rel_tol=5e-3)
