"""A fault that a test plans for one of its ranks."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown

_ACTIONS = ("kill", "stall", "delay", "error")


@dataclass(frozen=True)
class Fault:
    """A failure to inject into one rank, just before one of its collectives. Pass it as ``faults=``."""

    action: Literal["kill", "stall", "delay", "error"]
    """Kill the process, never make the call, make it late, or raise in its place."""
    _: KW_ONLY
    rank: int
    """The rank to which it happens."""
    at: int = 1
    """The call before which it happens, counted from 1 in the test's body."""
    op: str | None = None
    """Counts only calls of this name, such as ``all_reduce``."""
    seconds: float | None = None
    """How long a ``delay`` lasts."""
    error: BaseException | None = None
    """What ``error`` raises in place of the call; a ``DistBackendError`` by default."""
    restart: bool | Literal["all"] = False
    """After a kill: start that rank again, or all of them as torchrun does."""

    def __post_init__(self) -> None:
        if self.action not in _ACTIONS:
            raise UsageError(unknown("kind of fault", self.action, _ACTIONS))
        if type(self.rank) is not int or type(self.at) is not int or self.rank < 0 or self.at < 1:
            raise UsageError(
                f"A fault's rank counts from 0 and its `at` from 1, not {self.rank!r} and {self.at!r}."
            )
        for keyword, action in (("seconds", "delay"), ("error", "error"), ("restart", "kill")):
            if getattr(self, keyword) not in (None, False) and self.action != action:
                raise UsageError(f'{keyword}= goes with Fault("{action}"), not with "{self.action}".')
        if self.action == "delay" and not (isinstance(self.seconds, int | float) and self.seconds > 0):
            raise UsageError(f"A delay needs a positive seconds=, not {self.seconds!r}.")
        if not isinstance(self.error, BaseException | None):
            raise UsageError(f'error= takes an exception, such as RuntimeError("why"), not {self.error!r}.')
        if self.restart not in (False, True, "all"):
            raise UsageError(f'restart= takes True, for the killed rank, or "all", not {self.restart!r}.')

    def __str__(self) -> str:
        return f"{self.action} of rank {self.rank} at its {self.op or 'call'} number {self.at}"
