"""Every error that everyrank raises."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING
from unittest import SkipTest

if TYPE_CHECKING:
    from everyrank._core.model.findings import Finding
    from everyrank._core.model.outcomes import Outcome


class UsageError(Exception):
    """everyrank was asked for something that makes no sense. The message names the fix."""


class WorldError(Exception):
    """A function or a script did not pass on every rank. The message is the report."""

    outcomes: tuple[Outcome, ...]
    """How each rank ended, in rank order. It is empty if the ranks could not be started."""
    findings: tuple[Finding, ...]
    """What the checker found, warnings included."""

    _inexcusable = False
    """As `Verdict.inexcusable`."""

    def __init__(self, message: str, outcomes: Sequence[Outcome] = (), findings: Sequence[Finding] = ()):
        super().__init__(message)
        self.outcomes = tuple(outcomes)
        self.findings = tuple(findings)


class RankFailedError(WorldError):
    """A rank raised an exception, which is this error's ``__cause__``, or the checker found an error."""


class RankCrashedError(WorldError):
    """A rank's process ended before it had finished."""


class WorldTimeoutError(WorldError):
    """The ranks had not finished at the deadline."""


class WorldSkipped(SkipTest):
    """A rank skipped, or this machine lacks the device or the backend.

    A test that lets it out is skipped. It is no `WorldError`, which a test may be expecting.
    """


class FindingWarning(UserWarning):
    """The checker saw something that is often a mistake, though a correct program might do it."""


@contextmanager
def own_faults() -> Iterator[None]:
    """Goes around our own work. What goes wrong there is a public error, and no `xfail` expects it."""
    try:
        yield
    except (UsageError, WorldError, WorldSkipped):
        raise
    except Exception as error:
        said = f": {error}" if str(error) else ""
        raise own_fault(f"everyrank could not run the ranks: {type(error).__name__}{said}") from error


def own_fault(message: str) -> WorldError:
    error = WorldError(message)
    error._inexcusable = True
    return error


def warn_without_raising(message: str, stacklevel: int = 1) -> None:
    """For a doubt of ours, which must not fail a correct suite under `-W error`. A filter can hide it."""
    try:
        warnings.warn(message, stacklevel=stacklevel + 1)
    except UserWarning as warning:
        frame = sys._getframe(stacklevel)
        warnings.showwarning(warning, UserWarning, frame.f_code.co_filename, frame.f_lineno)
