"""Judges a tensor by its parts' fits, and reads a likely cause from the numbers."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from everyrank._core.model.names import name_ranks
from everyrank._rank.assertions.distance import nearest_factor
from everyrank._rank.assertions.hints import REORDERED
from everyrank._tools.parity.fitting import Fit, nearest
from everyrank._tools.parity.noise import MARGIN, TOO_NOISY, Noise
from everyrank._tools.parity.pieces import OF_GRADIENTS, Phase, Piece
from everyrank._tools.parity.results import Agreement, TensorResult

NOISY = "rounding alone moves it too far, or it is NaN"


def judged(piece: Piece, fits: Sequence[Fit], noise: Noise) -> TensorResult:
    worst = max(fits, key=lambda found: (found.excess, found.error))
    result = TensorResult(piece, Agreement.AGREES, worst.error, noise.tolerance, worst.excess)
    # Noise of this size is far from even, so one measurement of it bounds little.
    if noise.tolerance > TOO_NOISY and not noise.is_zero and worst.excess <= MARGIN:
        result.agreement, result.fact = Agreement.UNMATCHED, NOISY
        return result
    if worst.excess <= 1:
        return result
    result.agreement = Agreement.DIFFERS
    result.ranks = tuple(sorted({rank for found in fits if found.excess > 1 for rank in found.part.ranks}))
    result.cause, result.factor = _cause(piece, worst, fits, noise)
    return result


def _cause(piece: Piece, worst: Fit, fits: Sequence[Fit], noise: Noise) -> tuple[str, float | None]:
    found, wanted = worst.part.tensor, worst.wanted

    def explains(values: torch.Tensor) -> bool:
        error, excess = noise.judge(values, wanted)
        return excess <= 1 and error < worst.error / 2

    if not found.isfinite().all():
        return "It holds NaN or infinity.", None
    if not found.any():
        return "It is all zeros, or None." if piece.phase in OF_GRADIENTS else "It is all zeros.", None
    if found.numel() > 1 and (factor := nearest_factor(found, wanted)) and explains(found / factor):
        return f"It is {factor:.3g} times the reference's throughout.", factor
    peers = [f.part for f in fits if f.region == worst.region and f.part.call == worst.part.call]
    if len(peers) > 1:
        ranks = name_ranks(rank for part in peers for rank in part.ranks)
        total = torch.stack([part.tensor for part in peers]).sum(0)
        for word, values in (("sum", total), ("mean", total / len(peers))):
            if explains(values):
                where = ", here or earlier in the backward pass" if piece.phase in OF_GRADIENTS else ""
                fact = f"The {word} over {ranks} is right, but each has only its own term."
                return f"{fact} An all_reduce is missing{where}.", None
    for dim in range(found.ndim):
        if _is_reordered(found, wanted, dim, noise):
            fact = f"{REORDERED} along dimension {dim}."
            return f"{fact} Is a gather or a slice in the wrong order?", None
    if piece.phase is Phase.FORWARD and found.numel() >= 8 * found.shape[-1:].numel():
        offset = (found - wanted).reshape(-1, found.shape[-1]).mean(0)
        if explains(found - offset):
            return "Every row is off by the same vector. Is a bias added on each rank before a sum?", None
    if len(peers) > 1 and piece.phase is not Phase.FORWARD:
        return f"The copies on {ranks} differ from each other too.", None
    return "", None


def _is_reordered(found: torch.Tensor, wanted: torch.Tensor, dim: int, noise: Noise) -> bool:
    # One slice is tried first, which is cheap and nearly always settles it.
    for tried in (found.narrow(dim, 0, 1), found):
        order = nearest(tried, wanted, dim)
        error, excess = noise.judge(tried, wanted.index_select(dim, torch.tensor(order, device="cpu")))
        if len(set(order)) < len(order) or excess > 2 or error > 0.1:
            return False
    return order != tuple(range(len(order)))
