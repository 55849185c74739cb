"""What each collective does to the data. Elements pair by their logical order, so any layout is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Share(NamedTuple):
    """What one rank gives to, and takes from, one collective. A coalesced call has several."""

    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()


def compute(op: str, reduce: str, root: int, shares: Sequence[Share]) -> Callable[[int], Tensor]:
    """Reads all members' inputs, and returns what gives the flat result for each place in the group."""
    size = len(shares)
    if op in ("broadcast", "scatter", "send"):
        whole = _flat(shares[root].inputs)
    elif op in ("all_gather", "gather"):
        whole = _flat([tensor for share in shares for tensor in share.inputs])
    elif op == "all_to_all":
        rows = [_flat(share.inputs) for share in shares]
        starts = [list(accumulate((part.numel() for part in share.inputs), initial=0)) for share in shares]
        return lambda place: torch.cat(
            [row[start[place] : start[place + 1]] for row, start in zip(rows, starts, strict=True)]
        )
    elif op == "reduce_scatter":
        whole = _reduced(reduce, [_flat(share.inputs) for share in shares])
    else:
        whole = _reduced(reduce, [tensor for share in shares for tensor in share.inputs])
    if op in ("scatter", "reduce_scatter"):
        return whole.view(size, whole.numel() // size).__getitem__
    return lambda _: whole


def fill(outputs: Sequence[Tensor], flat: Tensor) -> None:
    if flat.is_sparse:
        outputs[0].copy_(flat)
        return
    start = 0
    for output in outputs:
        end = start + output.numel()
        # Through `data`, since a backend's writes do not count as changes of the tensor.
        if end <= len(flat):
            output.data.copy_(flat[start:end].view(output.shape))
        else:
            # A short message fills the start of the buffer.
            output.data.copy_(torch.cat([flat, output.reshape(-1)[len(flat) :]]).view(output.shape))
        start = end


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    """Always a copy."""
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _reduced(reduce: str, terms: Sequence[Tensor]) -> Tensor:
    if terms[0].is_sparse:
        return sum(terms[1:], terms[0].clone()).coalesce()
    combine, total = COMBINE[reduce], _flat(terms[:1])
    for term in terms[1:]:
        total = combine(total, term.reshape(-1))
    return total / len(terms) if reduce == "AVG" else total
