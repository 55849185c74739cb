"""How each rank ended, and what that means for the test."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from everyrank._core.model.findings import Finding
from everyrank._core.model.observed import Observed


class Status(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    """An exception ended it."""
    SKIPPED = "skipped"
    CRASHED = "crashed"
    """Its process ended before it had finished."""
    TIMED_OUT = "timed out"
    STOPPED = "stopped"
    """Ended by us, or cut off, because of what happened on another rank. Never a cause."""


class Stage(enum.IntEnum):
    """What a rank goes through, in order."""

    IMPORT = enum.auto()
    RENDEZVOUS = enum.auto()
    SETUP = enum.auto()
    CALL = enum.auto()
    TEARDOWN = enum.auto()
    DESTROY = enum.auto()


@dataclass(frozen=True)
class Outcome:
    """How one rank ended. `run_script` returns one for each rank, and a `WorldError` has them too."""

    rank: int
    """The rank's number in the world."""
    status: Status
    """Equal to ``"passed"``, ``"failed"``, ``"skipped"``, ``"crashed"``, ``"timed out"``, or ``"stopped"``
    for a rank that was ended because of another."""
    stage: Stage
    """Where the rank stopped passing, or the last stage if it passed. Its ``name`` is ``IMPORT``,
    ``RENDEZVOUS``, ``SETUP``, ``CALL``, ``TEARDOWN`` or ``DESTROY``."""
    summary: str = ""
    """One line: the exception, the skip's reason, or how the process ended."""
    details: str = field(default="", repr=False)
    """The traceback, or the stack at a crash or a timeout."""
    exception: BaseException | None = field(default=None, repr=False)
    """What the rank raised, without its traceback. One that cannot be pickled is replaced by an exception
    with the same name, message and base class."""
    exit_code: int | None = None
    """The exit status of a rank that crashed, which is negative for a signal."""
    result: Any = field(default=None, repr=False)
    """What the function returned on this rank."""
    stdout: str = field(default="", repr=False)
    """What the rank wrote to its standard output."""
    stderr: str = field(default="", repr=False)
    """What the rank wrote to its standard error."""
    origin: str = field(default="", repr=False)
    """The exception's class and the lines that led to it. A report groups the failures that share these."""


@dataclass(frozen=True)
class Verdict:
    """The one result of a job."""

    status: Status
    stage: Stage
    outcomes: tuple[Outcome, ...]
    """One for each rank, in rank order."""
    causes: tuple[Outcome, ...] = ()
    """What decided the status, earliest first. A rank that failed twice is here twice."""
    findings: tuple[Finding, ...] = ()
    advice: tuple[Finding, ...] = ()
    """It has no bearing on the status. At the level `all`, advice is among the findings instead."""
    notes: tuple[str, ...] = ()
    """Further lines for the report."""
    inexcusable: bool = False
    """No `xfail` may expect this failure: everyrank broke or was misused, or the test did not really run."""
    seconds: dict[Stage, float] = field(default_factory=dict)
    unchecked: str = ""
    """Why the collectives were not checked, though they should have been."""
    left_out: str = ""
    """The first call that was not checked while the rest were, and why."""
    observed: Observed = field(default_factory=Observed)
    debugged: bool = False
    """A rank has held a post-mortem."""
