"""What the pytest server tells the command."""

from __future__ import annotations

from typing import NamedTuple


class RunResult(NamedTuple):
    status: int
    """pytest's exit status; negative for a signal."""
    folders: set[str]
    """Where the user's modules were."""
    excluded: dict[str, str]
    """The packages that cannot be preloaded, with the reason."""
