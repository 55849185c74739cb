"""One weight's pieces through a run, and where a rank's belong in the reference's."""

from __future__ import annotations

import bisect
import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from everyrank._tools.parity import fitting
from everyrank._tools.parity.fitting import Fit, Region
from everyrank._tools.parity.pieces import OF_GRADIENTS, Capture, Phase, Piece
from everyrank._tools.parity.results import Agreement, TensorResult


class WeightHistory:
    """One weight's pieces on one rank."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self._by_phase: dict[tuple[int, Phase], list[Piece]] = defaultdict(list)
        for piece in pieces:
            self._by_phase[piece.step, piece.phase].append(piece)
        self._start = [piece for piece in pieces if piece.phase is Phase.START][-1]
        self._updates = sorted((p for p in pieces if p.phase is Phase.UPDATE), key=lambda p: p.step)

    @property
    def is_empty(self) -> bool:
        return 0 in self.pieces[0].values.shape

    @property
    def last(self) -> Piece:
        return self._updates[-1] if self._updates else self._start

    def all_at(self, step: int, phase: Phase) -> Sequence[Piece]:
        return self._by_phase.get((step, phase), ())

    def at(self, step: int, phase: Phase) -> Piece | None:
        return next(iter(self.all_at(step, phase)), None)

    def after(self, step: int) -> Piece:
        """Before the first step, that is the start."""
        count = bisect.bisect_right(self._updates, step, key=lambda piece: piece.step)
        return self._updates[count - 1] if count else self._start

    def update(self, step: int) -> torch.Tensor:
        return self.after(step).values.load() - self.after(step - 1).values.load()


def histories(capture: Capture) -> dict[str, WeightHistory]:
    pieces = defaultdict(list)
    for piece in capture.pieces:
        if piece.phase in (Phase.START, Phase.UPDATE, *OF_GRADIENTS):
            pieces[piece.name].append(piece)
    return {name: WeightHistory(own) for name, own in pieces.items() if own[0].phase is Phase.START}


@dataclass(eq=False)
class Holder:
    """Ranks whose copies are equal throughout."""

    ranks: tuple[int, ...]
    history: WeightHistory
    regions: list[Region] = dataclasses.field(default_factory=list)
    """Where its values may belong. Their gradients tell apart shards that start equal, as zeros do."""

    def view(self, whole: torch.Tensor) -> torch.Tensor:
        """FSDP's first version and ZeRO 3 hold ranges of the flattened tensor."""
        placement = self.history.after(-1).placement
        return whole.flatten() if placement and placement.whole == (whole.numel(),) else whole

    def narrow(self, tried: Sequence[Fit]) -> Fit:
        best = min(tried, key=lambda found: (found.excess, found.error))
        others = [found.region for found in tried if found.excess <= 1 and found is not best]
        # A wrong value says nothing of where it belongs.
        if best.excess <= 1 or not self.regions:
            self.regions = [best.region, *others]
        return best


def covering(
    result: TensorResult, holders: Sequence[Holder], reference: torch.Tensor, otherwise: Agreement
) -> TensorResult:
    if result.agreement is not Agreement.AGREES:
        return result
    whole = holders[0].view(reference)
    regions = [region for holder in holders for region in holder.regions if len(region) == whole.ndim]
    if share := float(fitting.uncovered(whole, regions).float().mean()):
        cause = "Do several ranks take the same slice of it?"
        return TensorResult(result.piece, otherwise, fact=f"no rank has {share:.0%} of it", cause=cause)
    return result
