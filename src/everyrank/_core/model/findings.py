"""What the checker concludes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A mistake that the checker saw, such as calls that do not match. ``str()`` gives its report."""

    code: str
    """A stable name, such as ``collective-mismatch``, which ``ignore=`` takes."""
    grade: Literal["error", "warning", "advice"]
    """An error fails the test. A warning is issued as a `FindingWarning`, and fails it under ``strict``."""
    ranks: tuple[int, ...]
    """The ranks that it concerns."""
    summary: str
    """What went wrong, in one line."""
    details: tuple[str, ...] = ()
    """The lines below the summary: the calls, the user's lines and the fix."""

    def __str__(self) -> str:
        return "\n".join((f"{self.summary}  [{self.code}]", *self.details))
