"""How much of a difference rounding explains.

The reference runs again with its parameters perturbed. How far each tensor moves is its noise.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from everyrank._tools.parity.pieces import Capture, Phase

MARGIN = 4.0
"""An error of up to this many times the noise passes."""
FEW = 16
"""One measurement of the noise of fewer elements than this may be small by chance."""
TOO_NOISY = 0.5
"""A tolerance beyond this would pass half of a sum, so nothing is said to agree within it."""
# In bfloat16 this is the size of one rounding, since there is no room for more. The wider dtypes have room
# for rare events, such as a ReLU whose input rounds to the other side of zero, and so are moved further.
_PERTURBATIONS = {
    torch.bfloat16: 2.0**-9,
    torch.float16: 2.0**-10,
    torch.float32: 2.0**-17,
    torch.float64: 2.0**-40,
}


def perturbation_for(reference: Capture) -> float:
    """By the coarsest dtype that a module with parameters computes in."""
    weights = [p for p in reference.pieces if p.phase is Phase.START and not p.is_buffer]
    # An average of the weights may be kept in a coarser dtype than anything is computed in.
    weights = [piece for piece in weights if not piece.is_late] or weights
    paths = {tuple(piece.module.split(".")) for piece in weights}
    owners = {".".join(path[:count]) for path in paths for count in range(len(path) + 1)}
    outputs = [p for p in reference.pieces if p.module in owners and p.part == "output"]
    sizes = [_PERTURBATIONS.get(piece.values.dtype, 0.0) for piece in (*weights, *outputs)]
    return max(sizes, default=0.0) or _PERTURBATIONS[torch.float32]


def least_noise(dtype: torch.dtype) -> float:
    return _PERTURBATIONS.get(dtype, 0.0)


def norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


def relative(gap: float, size: float) -> float:
    """NaN counts as the largest error."""
    result = gap / size if size else math.inf if gap else 0.0
    return math.inf if math.isnan(result) else result


@dataclass(frozen=True)
class Noise:
    level: float
    """Relative to the tensor's norm."""
    typical: float = 0.0
    """The root mean square of the whole tensor. A region of smaller values is allowed the same error."""
    is_zero: bool = False
    """The tensor is rounding error and nothing else, as is the gradient of a bias before a softmax."""

    @classmethod
    def measure(cls, wanted: torch.Tensor, again: Iterable[torch.Tensor], least: float) -> Noise:
        """Rounding changes a shape where it decides which expert gets a token, and then bounds nothing."""
        size = norm(wanted)
        moved = [
            relative(norm(each - wanted), size) if each.shape == wanted.shape else math.inf for each in again
        ]
        level = max([least, *moved]) if math.isfinite(size) else math.inf
        return cls(level, size / math.sqrt(wanted.numel()))

    @property
    def tolerance(self) -> float:
        return MARGIN * self.level

    def judge(self, found: torch.Tensor, wanted: torch.Tensor) -> tuple[float, float]:
        return self.judge_gap(found - wanted, wanted)

    def judge_gap(self, gap: torch.Tensor, wanted: torch.Tensor) -> tuple[float, float]:
        """The relative error, and that as a multiple of the tolerance."""
        distance = norm(gap)
        if not distance:
            return 0.0, 0.0
        own = norm(wanted)
        size = max(own, self.typical * math.sqrt(wanted.numel()))
        error = relative(distance, size)
        if self.level == math.inf:
            return error, 0.0
        excess = relative(error, self.tolerance)
        if 0.5 < excess <= 1 and own and wanted.numel() >= FEW:
            # Rounding points every way, so little of it lies along the tensor, where a wrong factor does.
            excess = max(excess, 2 * abs(float((gap * wanted).sum())) / own / size / self.tolerance)
        return error, excess
