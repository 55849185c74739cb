"""The `fork` and `spawn` engines: new processes for every job."""

from __future__ import annotations

import os
import pickle
import secrets
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from everyrank._core.model.messages import Assignment
from everyrank._core.model.outcomes import Stage, Status, Verdict
from everyrank._core.system import coverage
from everyrank._launch.engines.engine import JobRequest, StaleImport
from everyrank._launch.launchers.selection import Placement
from everyrank._launch.launchers.worker_group import WorkerGroup
from everyrank._launch.supervisor.loop import Attempt, supervise


class ProcessEngine:
    def __init__(self, placement: Placement, on_late_failure: Callable[[Verdict], None]) -> None:
        self._placement = placement

    def run(self, request: JobRequest) -> Verdict:
        launcher = self._placement.choose(request.spec, request.path)
        start = partial(self._placement.start, request.spec, launcher, request.path)
        try:
            result = attempt(start(), request, record_imports=request.path is not None)
        except StaleImport as error:
            if request.path is not None:
                self._placement.learn(launcher, request.path, error.log)
            raise
        if request.path is not None and result.imports and result.verdict.status is Status.PASSED:
            self._placement.learn(launcher, request.path, result.imports)
        return finish(result, request, start)

    def release(self, *, only_devices: bool = False) -> None:
        """It keeps no ranks."""


def attempt(
    group: WorkerGroup,
    request: JobRequest,
    *,
    keep: bool = False,
    record_imports: bool = False,
    history: Sequence[frozenset[int]] = (),
) -> Attempt:
    """Runs the job once, and closes `group` unless its ranks stay for another.

    `history` has the faults that had fired at each restart so far.
    """
    result = None
    try:
        common: dict[str, Any] = {
            "name": request.name,
            "token": secrets.token_hex(8),
            "spec": request.spec,
            "job": pickle.dumps(request.job),
            "directory": os.getcwd(),
            "import_path": list(sys.path),
            "store": group.store,
            "keep": keep,
            "post_mortem": request.listener.post_mortem,
            "coverage": coverage.settings(),
        }
        ours = dict(os.environ)
        assignments = [
            Assignment(
                rank=rank,
                environment={**ours, **own},
                device_index=group.device_indices[rank],
                record_imports=record_imports and rank == 0,
                **common,
            )
            for rank, own in enumerate(group.variables)
        ]
        for fired in history:
            assignments = [assignment.again(fired) for assignment in assignments]
        result = supervise(group.processes, assignments, request.listener, group.restart)
        if result.imports and result.imports.stale:
            raise StaleImport(result.imports)
        return result
    finally:
        if result is None or not result.kept:
            # A device's memory is free only when the process has gone.
            on_hardware = request.spec.device not in (("cpu", "cuda") if request.spec.virtual else ("cpu",))
            group.close(wait=result is None or not result.tidy or on_hardware)


def finish(result: Attempt, request: JobRequest, start: Callable[[], WorkerGroup]) -> Verdict:
    """Starts the world again as often as its planned faults ask, and fails it if one never happened."""
    history: list[frozenset[int]] = []
    while result.restart:
        history.append(result.fired)
        result = attempt(start(), request, history=history)
    verdict = result.verdict
    unfired = [fault for at, fault in enumerate(request.spec.faults) if at not in result.fired]
    if unfired and verdict.status is Status.PASSED:
        why = "its calls could not be counted" if verdict.unchecked else "it made fewer"
        notes = (*(f"The planned {fault} never happened: {why}." for fault in unfired), *verdict.notes)
        return replace(verdict, status=Status.FAILED, stage=Stage.CALL, notes=notes, inexcusable=True)
    return verdict
