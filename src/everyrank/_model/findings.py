"""What the checker concludes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One way in which the ranks' calls do not fit together."""

    code: str
    """A stable name, such as ``collective-mismatch``."""
    grade: Literal["error", "warning"]
    ranks: tuple[int, ...]
    """The ranks that it concerns."""
    summary: str
    """One line."""
    details: tuple[str, ...] = ()
    """The lines below the summary: the calls, the user's lines and the fix."""

    def __str__(self) -> str:
        return "\n".join((f"{self.summary}  [{self.code}]", *self.details))
