"""A case, and what became of it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from functools import cached_property


@dataclass(frozen=True)
class Case:
    """One call, or one short scenario. A field that does not apply is empty."""

    operation: str
    size: int
    dtype: str = ""
    variant: str = ""
    """The reduce op, or which scenario of its operation this is."""
    root: str = ""
    mode: str = ""
    group: str = ""
    layout: str = ""
    column: str = field(default="", compare=False)
    """Where the tables show it: its dtype, or the one way in which it differs from the plain case."""

    @cached_property
    def slots(self) -> tuple[str, ...]:
        """Its word for each field, in the order of its id."""
        ranks = f"ranks{self.size}"
        return self.operation, self.dtype, self.variant, self.root, self.mode, self.group, self.layout, ranks

    @cached_property
    def id(self) -> str:
        return " ".join(filter(None, self.slots))


class Grade(str, enum.Enum):
    """From best to worst."""

    SUPPORTED = "supported"
    NOT_RUN = "not run"
    UNSUPPORTED = "unsupported"
    HUNG = "hung"
    CRASHED = "crashed"
    WRONG = "wrong"


FAULTS = (Grade.WRONG, Grade.CRASHED, Grade.HUNG)


@dataclass(frozen=True)
class Result:
    case: Case
    grade: Grade
    detail: str = ""
