"""What a front end wants to hear while its job runs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from everyrank._core.model.findings import Finding
from everyrank._core.model.observed import Observed
from everyrank._core.model.shared_hardware import Hardware


@dataclass(frozen=True)
class Listener:
    echo: tuple[Callable[[str], object], Callable[[str], object]] | None = None
    """Called with whole lines of the ranks' standard output and error."""
    on_relayed: Callable[[int, Any], float | None] | None = None
    """May return a number of seconds from now, to which the deadline moves."""
    tell: Callable[[str], None] = print
    uncaptured: Callable[[], AbstractContextManager[object]] = nullcontext
    explain_interrupt: bool = False
    """Whether the first Ctrl-C acts as the deadline, so that the verdict shows where the ranks are."""
    post_mortem: bool = False
    """Whether a failure opens the debugger in a rank."""
    on_unchecked: Callable[[str], None] | None = None
    """Gets `Verdict.unchecked` for each job that has one. `tell` may leave out what it has told before."""
    on_hardware: Callable[[Hardware], None] | None = None
    """Is told before each job that runs on virtual or shared GPUs."""
    on_advice: Callable[[Finding], None] | None = None
    """Gets each of `Verdict.advice`. Without it, `tell` gets that of a job that passed."""
    on_observed: Callable[[Observed], None] | None = None
