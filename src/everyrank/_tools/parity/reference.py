"""The run in one process, and what its perturbed repeats show: each tensor's noise, and what is clipping."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from everyrank._core.model.errors import UsageError
from everyrank._tools.parity.histories import histories
from everyrank._tools.parity.noise import FEW, MARGIN, Noise, least_noise, norm, perturbation_for, relative
from everyrank._tools.parity.pieces import Capture, Key, Phase, Piece

_Repeats = tuple[Piece, Sequence[Piece]]
"""A piece, and the same in each perturbed run."""


class Reference:
    def __init__(self, wanted: Capture, *again: Capture) -> None:
        self.capture = wanted
        self.faults = [fault for run in (wanted, *again) for fault in run.faults]
        self.wanted, self._again = wanted.by_tensor(), [run.by_tensor() for run in again]
        self.weights, self.weights_again = histories(wanted), [histories(run) for run in again]
        self.perturbation = perturbation_for(wanted)
        self.positions = {id(piece): at for at, piece in enumerate(wanted.pieces)}
        if not self.faults:
            self._require_repeat()
        self.clipped_at: dict[tuple[int, str], int] = {}
        """By step and name: which of a gradient's rescalings, counted from the last, is the first to clip."""
        self.gradient_noise: dict[Key, Noise] = {}
        """That of `Phase.RESCALED` is of the gradient before clipping."""
        groups: dict[tuple[int, Phase], list[_Repeats]] = defaultdict(list)
        for key, pieces in self.wanted.items():
            step, phase, name = key
            if phase in (Phase.GRADIENT, Phase.TERM):
                groups[step, phase].append((pieces[0], [run[0] for run in self.again(key)]))
            elif phase is Phase.RESCALED:
                alike = [run for run in self.again(key) if len(run) == len(pieces)]
                repeats = [(piece, [run[at] for run in alike]) for at, piece in enumerate(pieces)]
                if clips := [at for at, repeat in enumerate(repeats) if _is_clipping(*repeat)]:
                    self.clipped_at[step, name] = clips[-1]
                    groups[step, phase].append(repeats[clips[-1]])
        for group in groups.values():
            self._measure_gradients({piece: self._noise(piece, others) for piece, others in group})

    def _require_repeat(self) -> None:
        """The reference must repeat, or all that differs between two of its runs would count as noise."""
        pieces = self.capture.pieces
        data = [piece for piece in pieces if piece.is_data][:1]
        for piece in (*(p for p in pieces if p.phase is Phase.START and not p.is_late), *data):
            firsts = [run[0] for run in self.again((piece.step, piece.phase, piece.name))]
            if len(firsts) < len(self._again) or not all(self._repeats(piece, other) for other in firsts):
                what = "saw different data" if piece.is_data else "started from different weights"
                raise UsageError(
                    f"Two runs of the reference {what} ({piece.name}), so nothing can be compared with it. "
                    "Seed every generator with a constant, and resume from no checkpoint of an earlier run."
                )

    def _repeats(self, piece: Piece, other: Piece) -> bool:
        if piece.values == other.values or piece.is_data or piece.values.shape != other.values.shape:
            return piece.values == other.values
        # A copy of a model that has been called is perturbed with it.
        gap = relative(norm(other.values.load() - piece.values.load()), norm(piece.values.load()))
        return gap <= MARGIN * self.perturbation

    def again(self, key: Key) -> list[list[Piece]]:
        return [run[key] for run in self._again if key in run]

    def noise(self, key: Key) -> Noise:
        return self._noise(self.wanted[key][0], [run[0] for run in self.again(key)])

    def _noise(self, piece: Piece, others: Sequence[Piece]) -> Noise:
        least = least_noise(piece.values.dtype)
        again = (other.values.load() for other in others)
        return Noise.measure(piece.values.load(), again, least and max(least, self.perturbation))

    def _measure_gradients(self, own: Mapping[Piece, Noise]) -> None:
        usable = {
            piece: noise for piece, noise in own.items() if noise.typical and math.isfinite(noise.level)
        }
        usual = statistics.median_low([noise.level for noise in usable.values()] or [0.0])
        by_module: dict[str, list[Noise]] = defaultdict(list)
        for piece, noise in usable.items():
            by_module[piece.module].append(noise)
        for piece, noise in own.items():
            siblings = by_module[piece.module]
            level = max(noise.level, usual)
            if piece in usable and math.prod(piece.values.shape) < FEW:
                level = max(level, *(other.level * other.typical / noise.typical for other in siblings))
            # Within the noise of a gradient beside it that is itself sound.
            is_zero = any(o.level < 0.1 and level * noise.typical < 0.1 * o.typical for o in siblings)
            key = piece.step, piece.phase, piece.name
            self.gradient_noise[key] = dataclasses.replace(
                noise, level=level, is_zero=is_zero and level > 0.1
            )


def _is_round(factor: float) -> bool:
    """Whether it is one over a count, or a short decimal."""
    candidates = 1 / round(1 / factor), float(f"{factor:.2g}")
    return any(math.isclose(factor, other, rel_tol=1e-6) for other in candidates)


def _is_clipping(piece: Piece, others: Sequence[Piece]) -> bool:
    """A factor that moves with the weights depends on the gradients. A count of ranks or tokens does not."""
    assert piece.rescaling
    factor = piece.rescaling.factor
    if factor is None or piece.rescaling.by_torchs_clipping:
        return True
    if piece.rescaling.line and piece.values.dtype.itemsize == 2 and 0 < factor < 1 and not _is_round(factor):
        # A norm of so few digits may not move at all.
        return True
    rounding = 0.0 if piece.rescaling.line else torch.finfo(piece.values.dtype).eps
    factors = (other.rescaling.factor for other in others if other.rescaling)
    return any(other is None or not math.isclose(other, factor, rel_tol=rounding) for other in factors)
