"""What a finding means for a test, and how long ranks are given. No I/O.

The process loop, the thread engine and fast-spawn's monitor each add their events to an `Evidence`, and ask
it what follows. None of them looks at a finding's grade or at the level of checking.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from everyrank._core.model.findings import Finding
from everyrank._core.model.messages import CheckingOff, OwnFault
from everyrank._core.model.observed import Observed
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system.debug_log import log
from everyrank._rules.checker import wording
from everyrank._rules.checker.checker import Checker

AFTER_FAILURE = 0.4
"""Seconds that peers get to fail in their own way."""
AFTER_SKIP = 1.0
FOR_EXIT_CODE = 10.0
"""How much longer the stop waits if a rank has died and its fork server has not yet said how."""
THREAD_TURNS = 1.0
"""Seconds of its own turns that a rank's thread gets to end by itself, and again once it is interrupted."""
UNTIL_KILL = 0.3
"""From the interruption until a process that has not answered it is killed."""
FOR_DEBUGGER = 3.0
"""How long a blocked rank that is to be debugged outlives its peers. Their death ends its wait."""
FOR_TEARDOWN = 10.0
"""Once the ranks are being stopped."""
FOR_START = 120.0
"""On top of the timeout, until the first rank has its imports."""
LINGER = 1.0
"""How long a finished rank keeps its connections open for peers that may still be setting them up."""
UNTIL_HUNG = 0.5
"""How long stuck ranks that we did not start must stay put. A peer's exit may end a wait as expected."""

OWN_FAULT = "everyrank itself failed; please report this"

_FATAL_GRADES = {
    "off": (),
    "default": ("error",),
    "strict": ("error", "warning"),
    "all": ("error", "warning", "advice"),
}
"""For each level of checking, the grades of finding that stop the ranks and fail the test."""

Event = Finding | CheckingOff | OwnFault
"""A rank may send each of these as a message."""


@dataclass
class Evidence:
    """What is known about a test, apart from how each of its ranks ended."""

    spec: WorldSpec = field(default_factory=WorldSpec)
    findings: list[Finding] = field(default_factory=list)
    """Errors first, and otherwise in the order of their discovery."""
    unchecked: str = ""
    """Why calls that should have been followed were not."""
    left_out: str = ""
    """The first call that could not be checked while the rest were, and why. It fails nothing."""
    own_fault: str = ""
    """The traceback, if everyrank itself failed."""
    observed: Observed = field(default_factory=Observed)

    def add(self, event: Event) -> None:
        spec = self.spec
        match event:
            case Finding() if self.checking and event.code not in spec.ignore and event not in self.findings:
                log.debug("%s %s: %s", event.grade, event.code, event.summary)
                self.findings.append(event)
                self.findings.sort(key=lambda finding: finding.grade != "error")
            # Delays and planned faults happen at calls, so they too need the calls to be followed.
            case CheckingOff() if self.checking or spec.schedule is not None or spec.faults:
                self.unchecked = self.unchecked or event.reason
            case OwnFault():
                self.own_fault = self.own_fault or event.traceback

    def add_from(self, checker: Checker) -> None:
        for finding in checker.findings:
            self.add(finding)
        if self.checking and checker.matcher.blind:
            self.add(CheckingOff(checker.matcher.blind))
        if self.checking and not self.left_out and checker.matcher.unchecked is not None:
            self.left_out = wording.unchecked(checker.matcher.unchecked)

    @property
    def checking(self) -> bool:
        return self.spec.check != "off"

    @property
    def strict(self) -> bool:
        """Whether a mere suspicion fails a test, even one that another harness has passed."""
        return "warning" in _FATAL_GRADES[self.spec.check]

    @property
    def fatal(self) -> bool:
        """Whether the findings stop the ranks and fail the test."""
        return any(finding.grade in _FATAL_GRADES[self.spec.check] for finding in self.findings)

    @property
    def advice(self) -> list[Finding]:
        """The findings that are only listed: they fail nothing, and no warning is issued for them."""
        fatal = "advice" in _FATAL_GRADES[self.spec.check]
        return [finding for finding in self.findings if finding.grade == "advice" and not fatal]

    @property
    def convicted(self) -> set[int]:
        """The ranks that an error names."""
        return {rank for finding in self.findings if finding.grade == "error" for rank in finding.ranks}

    def judge_unchecked(self) -> tuple[str, bool]:
        """What to say of a run that should have been checked and was not, and whether that fails it."""
        if self.strict or self.spec.require:
            flag = "strict checking" if self.strict else "--ranks-require"
            return f"Checking was off, which {flag} forbids: {self.unchecked}.", True
        return f"Checking was off: {self.unchecked}.", False
