"""What pytest in a rank tells pytest in the supervising process, beside its verdict."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from everyrank._core.model.messages import PackedError


@dataclass(frozen=True)
class Subtest:
    key: tuple[str, int]
    """Its description, and how many before it had the same."""
    report: dict[str, Any]
    outcome: str
    summary: str
    details: str
    error: PackedError | None


@dataclass(frozen=True)
class Warned:
    category: bytes
    message: str
    filename: str
    lineno: int


@dataclass(frozen=True)
class PhaseEnded:
    """Sent after a phase of pytest's, if there is anything to say."""

    sections: list[tuple[str, str]] = field(default_factory=list)
    properties: list[tuple[str, object]] = field(default_factory=list)
    xfail: bytes | None = None
    """The pickled arguments of a mark that the test added to itself."""


@dataclass(frozen=True)
class InTestCase:
    """A unittest case has begun, so a failure in its `setUp` is a failure of the test and not an error."""


@dataclass(frozen=True)
class Quit:
    """The user quit the debugger."""
