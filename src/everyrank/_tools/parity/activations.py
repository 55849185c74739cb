"""Compares a module's input or output in one step, over all ranks and calls."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from everyrank._tools.parity.fitting import Fit, GlobalBatch, Locator, Part, sums
from everyrank._tools.parity.noise import Noise, least_noise, norm
from everyrank._tools.parity.pieces import Piece
from everyrank._tools.parity.results import Agreement, TensorResult
from everyrank._tools.parity.symptoms import NOISY, judged


class Activation(NamedTuple):
    """Each has a piece for each call."""

    wanted: Sequence[Piece]
    again: Sequence[Sequence[Piece]]
    """In the perturbed runs."""
    found: Mapping[int, Sequence[Piece]]
    """By rank."""


class ActivationComparer:
    def __init__(self, perturbation: float) -> None:
        self.locator = Locator()
        self._perturbation = perturbation
        self._batch_second = False

    def compare(self, activation: Activation, factor: float = 1.0) -> tuple[TensorResult, int]:
        """The result, and the first call of the reference that it concerns. The ranks' are divided first."""
        result, call = self._compare(*activation, factor)
        wanted, _, found = activation
        own = [piece.values for pieces in found.values() for piece in pieces]
        if len(set(own)) > 1:
            shapes = {piece.values.shape for piece in wanted}
            result.is_statistic = not own[0].dtype.is_floating_point or all(v.shape in shapes for v in own)
        return result, call

    def _compare(
        self,
        wanted: Sequence[Piece],
        again: Sequence[Sequence[Piece]],
        found: Mapping[int, Sequence[Piece]],
        factor: float,
    ) -> tuple[TensorResult, int]:
        calls = [piece.values.load() for piece in wanted]
        masked = not all(norm(tensor) < 1e30 for tensor in calls)

        def load(piece: Piece) -> torch.Tensor:
            # Attention masks hold the lowest number there is, which no norm survives.
            tensor = piece.values.load()
            return tensor.where(~(tensor.abs() >= 1e30), tensor.sign()) if masked else tensor

        calls = [load(piece) for piece in wanted] if masked else calls
        first = wanted[0]
        least = least_noise(first.values.dtype)
        if least and not first.is_data:
            least = max(least, self._perturbation)
        noise = Noise.measure(_joined(calls), (_joined([load(p) for p in run]) for run in again), least)
        if noise.level == math.inf:
            return TensorResult(first, Agreement.UNMATCHED, fact=NOISY), 0

        holders = defaultdict(list)
        for rank, pieces in found.items():
            for call, piece in enumerate(pieces):
                holders[piece.values, piece.placement, call].append((rank, piece))
        parts = [
            Part(tuple(rank for rank, _ in held), load(held[0][1]), placement, call)
            for (_, placement, call), held in holders.items()
        ]
        if factor != 1:
            parts = [dataclasses.replace(part, tensor=part.tensor / factor) for part in parts]
        # A model may return its loss in training, and each sample's in evaluation.
        numbers, own_numbers = [c for c in calls if not c.ndim], [p for p in parts if not p.tensor.ndim]
        if numbers and own_numbers:
            result = _compare_scalars(first, numbers, own_numbers, noise)
            parts = [part for part in parts if part.tensor.ndim]
            if result.agreement is not Agreement.AGREES or not parts:
                return result, 0

        batch = functools.cache(lambda axis: GlobalBatch(calls, axis))
        result, call = self._place(first, parts, batch(0), noise)
        hurried = self.locator.hurried
        if result.agreement is not Agreement.AGREES and (not hurried or self._batch_second):
            # The sequence may come first and the batch second.
            other = self._place(first, parts, batch(1), noise)
            if other[0].agreement is Agreement.AGREES or (other[0].may_be_local and not result.may_be_local):
                result, call, self._batch_second = *other, True
        if result.agreement is Agreement.DIFFERS and (longest := _longest(parts, calls)):
            result, call = self._place(first, longest, batch(0), noise)
            if result.agreement is not Agreement.DIFFERS or result.may_be_local:
                return TensorResult(first, Agreement.UNMATCHED, fact="each rank pads to its own length"), 0
            return result, call
        if hurried:
            return result, call
        if result.agreement is Agreement.DIFFERS and not result.may_be_local and least and not first.is_data:
            for added in sums(parts):
                for axis in (0, 1):
                    other = self._place(first, added, batch(axis), noise, whole_or_nothing=True)
                    if other[0].agreement is Agreement.AGREES:
                        other[0].summed_over = added[0].ranks
                        return other
        return result, call

    def _place(
        self,
        piece: Piece,
        parts: Sequence[Part],
        batch: GlobalBatch,
        noise: Noise,
        *,
        whole_or_nothing: bool = False,
    ) -> tuple[TensorResult, int]:
        fits = []
        for part in parts:
            found = self.locator.place(part, batch, noise, is_data=piece.is_data)
            if found is None or (found.excess > 1 and (whole_or_nothing or batch.axis)):
                fact = f"the ranks' shape {list(part.tensor.shape)} is no part of {list(piece.values.shape)}"
                return TensorResult(piece, Agreement.UNMATCHED, fact=fact), 0
            fits.append(found)
        result = judged(piece, fits, noise)
        if (
            result.agreement is Agreement.DIFFERS
            and len({call for calls in batch.calls for call in calls}) < 2
        ):
            return result, 0
        missing = self.locator.missing([found for found in fits if found.excess <= 1], batch, noise)
        calls = [
            own[at] for own, mask in zip(batch.calls, missing, strict=True) for at in mask.nonzero().flatten()
        ]
        if calls and result.agreement is Agreement.AGREES:
            total = sum(map(len, batch.calls))
            result = TensorResult(piece, Agreement.DIFFERS, may_be_local=True)
            result.fact = f"no rank has {len(calls)} of the reference's {total} samples, or not in full"
        elif piece.is_data and result.agreement is Agreement.AGREES and (fact := _repeats(fits, batch)):
            result = TensorResult(piece, Agreement.DIFFERS, fact=fact, may_be_local=True, is_padded=True)
        return result, min(calls, default=0)


def _joined(calls: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in calls]) if len(calls) > 1 else calls[0].flatten()


def _longest(parts: Sequence[Part], calls: Sequence[torch.Tensor]) -> list[Part]:
    """The parts with whole samples, if the others' are shorter, as where each batch is padded by itself."""
    counts = {call.shape[1:]: len(call) for call in calls if call.ndim > 1}
    whole = [part for part in parts if part.tensor.shape[:1] < (counts.get(part.tensor.shape[1:], 0),)]
    return whole if any(part.tensor.shape[1:] not in counts for part in parts) else []


def _repeats(fits: Sequence[Fit], batch: GlobalBatch) -> str:
    """Whether the ranks took some samples more often than others, as a sampler that pads does."""
    whole, axis = fits[0].whole, batch.axis
    shape = [size for dim, size in enumerate(whole.shape) if dim != axis]
    if len(batch.wholes) > 1 or any(
        [size for dim, size in enumerate(found.part.tensor.shape) if dim != axis] != shape for found in fits
    ):
        return ""
    _, kinds, wanted = whole.unique(dim=axis, return_inverse=True, return_counts=True)
    taken = [at for found in fits for _ in found.part.ranks for at in found.region[axis]]
    shares = kinds[taken].bincount(minlength=len(wanted)) / wanted
    extra = int((shares > shares.min()).sum())
    return f"the ranks took {extra} of {len(wanted)} samples more often than the others" if extra else ""


def _compare_scalars(
    piece: Piece, calls: Sequence[torch.Tensor], parts: Sequence[Part], noise: Noise
) -> TensorResult:
    """A loss is over a rank's own samples, so it is the mean or the sum of the ranks' that should agree."""
    found, wanted = torch.stack([part.tensor for part in parts]), torch.stack(list(calls))
    ranks = tuple(rank for part in parts for rank in part.ranks)
    noise = Noise(2 * noise.level)
    fits = [
        Fit(Part(ranks, join(found)), join(wanted), (), *noise.judge(join(found), join(wanted)))
        for join in (torch.mean, torch.sum)
    ]
    result = judged(piece, [min(fits, key=lambda fit: fit.excess)], noise)
    if result.agreement is Agreement.DIFFERS:
        result.may_be_local = True
        result.fact = (
            f"neither the mean nor the sum of the ranks' values is the reference's {wanted.mean():.6g}"
        )
    return result
