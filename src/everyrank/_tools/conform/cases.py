"""A case, what the ranks report about it, and its grade."""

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
class Graded:
    case: Case
    grade: Grade
    detail: str = ""


class Answer(enum.Enum):
    """What the backend did with a case on one rank."""

    RIGHT = enum.auto()
    IDLE = enum.auto()
    """The rank is in none of the case's groups."""
    MISMATCH = enum.auto()
    REFUSED = enum.auto()
    """An error of the kind with which a backend declines a call."""
    TIMED_OUT = enum.auto()
    BROKE = enum.auto()
    """Any other error."""


@dataclass(frozen=True)
class Report:
    """How a case ended on one rank."""

    answer: Answer
    text: str = ""
    unusable: bool = False
    """The world may be in no state to run another case."""


@dataclass(frozen=True)
class Failed:
    """This rank did not end the case well. It says so at once, since its peers may never end it."""

    index: int
    report: Report


@dataclass(frozen=True)
class Finished:
    """Every rank has ended the case."""

    index: int
    reports: tuple[Report, ...]


@dataclass(frozen=True)
class Reached:
    """The cases before this one are over, and the world works. An index past the last is the world's end."""

    index: int
