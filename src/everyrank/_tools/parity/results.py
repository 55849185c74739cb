"""What came of comparing each tensor."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from everyrank._tools.parity.pieces import Phase, Piece

LEFT_OUT = "left out on request"


class Agreement(enum.Enum):
    AGREES = enum.auto()
    DIFFERS = enum.auto()
    UNMATCHED = enum.auto()
    """It could not be compared, and nothing is said of it."""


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

    def having(self, agreement: Agreement) -> list[TensorResult]:
        return [result for result in self.results if result.agreement is agreement]

    @property
    def differs(self) -> bool:
        return bool(self.having(Agreement.DIFFERS)) or self.steps[0] != self.steps[1] or self.skipped_unlike

    @property
    def may_be_chance(self) -> bool:
        """The first difference is in something computed, under half of its size, and shows no cause."""
        return any(
            first.piece.phase is not Phase.START
            and not first.piece.is_data
            and not first.cause
            and (first.error or 0) < 0.5
            for first in self.having(Agreement.DIFFERS)[:1]
        )

    @property
    def is_incomplete(self) -> bool:
        """Something was not compared, and no gradient that depends on it was."""
        vouched = {r.piece.step for r in self.having(Agreement.AGREES) if r.piece.phase is Phase.GRADIENT}
        return any(
            r.fact != LEFT_OUT and not (r.piece.phase is Phase.FORWARD and r.piece.step in vouched)
            for r in self.having(Agreement.UNMATCHED)
        )
