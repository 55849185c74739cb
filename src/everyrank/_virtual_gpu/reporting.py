"""Where the virtual GPUs' findings go."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable

from everyrank._core.model.codes import CODES
from everyrank._core.model.errors import FindingWarning
from everyrank._core.model.findings import Finding
from everyrank._core.model.variables import VIRTUAL_GPU_IGNORE
from everyrank._core.system import frames

__tracebackhide__ = True

_reporter: Callable[[Finding], object] | None = None
_witness: Callable[[Finding], object] | None = None


def set_reporter(reporter: Callable[[Finding], object] | None) -> None:
    """`reporter` may be called on any thread. With none, findings go to `report_here`."""
    global _reporter
    _reporter = reporter


def set_witness(witness: Callable[[Finding], object]) -> None:
    """`witness` hears of all that `report_here` raises or warns of, since the program may hide that."""
    global _witness
    _witness = witness


def report(code: str, summary: str, details: Iterable[str]) -> None:
    """`summary` is a sentence that begins in lower case."""
    rank = os.environ.get("RANK", "")
    ranks = (int(rank),) if rank.isdecimal() else ()
    summary = f"On rank {rank}, {summary}" if ranks else summary[0].upper() + summary[1:]
    (_reporter or report_here)(Finding(code, CODES[code], ranks, summary, tuple(details)))


def report_here(finding: Finding) -> None:
    """In a process that no supervisor hears, an error is raised and a warning is issued."""
    if {finding.code, "all"}.isdisjoint(os.environ.get(VIRTUAL_GPU_IGNORE, "").split()):
        if _witness is not None:
            _witness(finding)
        if finding.grade == "error":
            raise RuntimeError(str(finding))
        warnings.warn(FindingWarning(finding), stacklevel=2)


def user_line() -> str:
    return frames.user_line() or "a library's code"
