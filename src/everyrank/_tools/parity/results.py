"""What came of comparing each tensor."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from everyrank._tools.parity.pieces import Phase, Piece

LEFT_OUT = "left out on request"
STATISTIC = "it describes a rank's own samples"


class Agreement(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    UNMATCHED = enum.auto()
    """It could not be compared, and nothing is said of it."""


class Rescaled(NamedTuple):
    """The factors by which a gradient was multiplied on its way to the optimizer."""

    ours: float
    theirs: float
    """The reference's."""
    line: str

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.theirs else math.inf


@dataclass(eq=False)
class TensorResult:
    piece: Piece
    """The reference's, if it has one."""
    agreement: Agreement
    error: float | None = None
    tolerance: float = 0.0
    excess: float = 0.0
    """The error as a multiple of what is allowed."""
    ranks: tuple[int, ...] = ()
    """Those that differ."""
    fact: str = ""
    """What is wrong, or why it is unmatched, where that is not an error's size."""
    cause: str = ""
    factor: float | None = None
    """The one number by which the ranks' values are the reference's."""
    summed_over: tuple[int, ...] = ()
    """Ranks that agree only when their values are added up."""
    may_be_local: bool = False
    """Correct programs differ in this way too, so it counts only if the step's gradients do not agree."""
    is_statistic: bool = False
    """It may describe a rank's own samples as a whole, as a loss does, or the experts' load."""
    is_padded: bool = False
    """The ranks took all the samples, and some of them twice."""
    rescaled: Rescaled | None = None
    clipping_gap: float = math.inf
    """For a gradient that differs only since it was clipped: how far the factors are apart."""
    norms_rounding: float = 0.0
    """How much of such a gap this gradient's part in the norm explains."""
    order: tuple[float, ...] = ()


@dataclass
class Comparison:
    size: int
    results: list[TensorResult] = field(default_factory=list)
    """In the order of execution."""
    classes: dict[str, str] = field(default_factory=dict)
    steps: tuple[int, int] = (0, 0)
    """On the ranks, and in the reference."""
    skipped_unlike: bool = False
    """A GradScaler skipped other steps on some rank than in the reference."""
    clipping_ratios: dict[int, float] = field(default_factory=dict)
    """By step, where the norm's rounding has clipped the ranks' gradients by another factor."""
    faults: list[str] = field(default_factory=list)
    """As `Capture.faults`. With any, there is no verdict."""
    reference: str = "one process"
    """What a report calls it."""
    traffic: str = ""
    """How the collectives have changed, if both runs have as many ranks."""

    def having(self, agreement: Agreement) -> list[TensorResult]:
        return [result for result in self.results if result.agreement is agreement]

    @property
    def differs(self) -> bool:
        return bool(self.having(Agreement.DIFFERS)) or self.steps[0] != self.steps[1] or self.skipped_unlike

    @property
    def may_be_chance(self) -> bool:
        """The first difference is in something computed, under half of its size, and shows no cause.

        The rounding of an earlier step's norm may be the cause, whatever it shows.
        """
        for first in self.having(Agreement.DIFFERS)[:1]:
            piece = first.piece
            if (piece.phase is not Phase.START or piece.is_late) and not piece.is_data:
                carried = any(step < piece.step for step in self.clipping_ratios)
                return (first.error or 0) < 0.5 and (carried or not first.cause)
        return False

    @property
    def is_incomplete(self) -> bool:
        """Something was not compared, and no gradient that depends on it was."""
        vouched = {r.piece.step for r in self.having(Agreement.AGREES) if r.piece.phase is Phase.GRADIENT}
        return any(
            r.is_padded
            or (
                r.fact not in (LEFT_OUT, STATISTIC)
                and not (r.piece.phase is Phase.FORWARD and r.piece.step in vouched)
            )
            for r in self.having(Agreement.UNMATCHED)
        )
