"""What each operation means, on plain tensors in one process.

Each function takes what every rank puts in, indexed by rank, and returns what `rank` must get out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


def join(parts: Sequence[Tensor]) -> Tensor:
    """The parts one after another along the first dimension, which scalars are given."""
    return torch.cat([torch.atleast_1d(part) for part in parts])


def all_reduce(inputs: Sequence[Tensor], op: str) -> Tensor:
    total = functools.reduce(_COMBINE[op], inputs)
    return total / len(inputs) if op == "avg" else total


def all_to_all(inputs: Sequence[Sequence[Tensor]], rank: int) -> list[Tensor]:
    """`inputs[source][destination]` is what travels between the two."""
    return [parts[rank] for parts in inputs]


def reduce_scatter(inputs: Sequence[Sequence[Tensor]], op: str, rank: int) -> Tensor:
    return all_reduce(all_to_all(inputs, rank), op)
