"""What the worker tells the supervisor about its ranks. Each travels inside a `Relayed`."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import NamedTuple

from everyrank._core.model.messages import ErrorRaised, Relayed
from everyrank._core.model.outcomes import Stage
from everyrank._launch.supervisor.policy import Evidence

TURN = struct.Struct("<HH")
"""The head of the crash file: the rank that has the turn, and its stage. A crash's stack follows it."""


@dataclass(frozen=True)
class RankMessage:
    rank: int
    message: Relayed | ErrorRaised
    late: bool = False
    """The ranks were being stopped by then."""


@dataclass(frozen=True)
class Printed:
    rank: int
    descriptor: int
    data: bytes


@dataclass(frozen=True)
class Stuck:
    rank: int
    stage: Stage
    summary: str | None
    """None if it is the supervisor's deadline that has passed."""
    dump: str
    """Its stack, in faulthandler's format."""
    late: bool


class RankEnd(NamedTuple):
    stage: Stage
    ran: bool
    done: bool
    result: bytes | None


@dataclass(frozen=True)
class ThreadsResult:
    """The last message. Without it, the job has not passed."""

    ends: list[RankEnd]
    evidence: Evidence
    notes: list[str]
    seconds: dict[Stage, float]
