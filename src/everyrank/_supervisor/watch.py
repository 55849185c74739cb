"""Joins the ranks' streams of calls to the checker."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from everyrank._model.findings import Finding
from everyrank._model.spec import WorldSpec


class Watch:
    def __init__(self, spec: WorldSpec, *, trace: bool, stacks: Callable[[], dict[int, str]]):
        self.findings: list[Finding] = []
        self.fatal = False
        self.stuck = False

    def feed(self, rank: int, data: bytes) -> None:
        pass

    def ended(self, rank: int, *, cleanly: bool) -> None:
        pass

    def poll(self, now: float) -> None:
        pass

    def close(self) -> None:
        pass

    def last_calls(self) -> list[str]:
        return []

    def write_trace(self, folder: Path, name: str, *, failed: bool) -> list[Path]:
        return []
