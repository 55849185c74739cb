"""What every engine does. `_core/model/engines.py` lists them, with what each can do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from everyrank._core.model.outcomes import Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system.import_log import ImportLog
from everyrank._launch.launchers.selection import Placement
from everyrank._launch.supervisor.listener import Listener
from everyrank._rank.worker.job import Job


@dataclass(frozen=True)
class JobRequest:
    job: Job | None
    """None tells pooled ranks to tear down and leave."""
    spec: WorldSpec
    name: str
    listener: Listener
    path: str | None = None
    """The file that the job comes from. What its import does decides whether ranks can be forked."""
    last: bool = False
    """No later job will want the same ranks."""


class StaleImport(Exception):
    """A rank would have imported a preloaded module otherwise, so the job has no verdict."""

    def __init__(self, log: ImportLog) -> None:
        super().__init__(log.stale and log.stale.reason)
        self.log = log


class Engine(Protocol):
    def __init__(self, placement: Placement, on_late_failure: Callable[[Verdict], None]) -> None:
        """`on_late_failure` gets the verdict of idle ranks whose teardown fails after their last job."""

    def run(self, request: JobRequest) -> Verdict: ...

    def release(self, *, only_devices: bool = False) -> None:
        """Ends its idle processes, or only those that hold a device."""
