"""The `pool` engine: ranks that live on between jobs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import replace

from everyrank._core.model.outcomes import Status, Verdict
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system.debug_log import log
from everyrank._launch.engines.engine import JobRequest
from everyrank._launch.engines.processes import attempt, finish
from everyrank._launch.launchers.selection import Placement
from everyrank._launch.launchers.worker_group import WorkerGroup
from everyrank._launch.supervisor.listener import Listener
from everyrank._rank import platform

MOST_IDLE = 3
_LOOK_EVERY = 0.1


def pool_key(spec: WorldSpec) -> Hashable:
    """Equal for jobs that the same ranks can run."""
    lasting = replace(
        spec, timeout=0, check="", ignore=(), same_seed=False, require=False, env={}, faults=(), schedule=None
    )
    return repr(lasting), tuple(sorted(spec.env.items()))


class PoolEngine:
    def __init__(self, placement: Placement, on_late_failure: Callable[[Verdict], None]) -> None:
        self._placement = placement
        self._on_late_failure = on_late_failure
        self._idle: dict[Hashable, WorkerGroup] = {}
        """The longest idle first."""
        self._lock = threading.Lock()
        self._releasing = threading.Lock()
        self._watching = False

    def run(self, request: JobRequest) -> Verdict:
        spec = request.spec
        launcher = self._placement.choose(spec, request.path)
        key = pool_key(spec), id(type(request.job)), id(launcher)

        def start() -> WorkerGroup:
            log.debug("starting a pool, since no idle one fits")
            self.release(only_devices=True)
            return self._placement.start(spec, launcher, request.path)

        group = self._take(key) or start()
        result = attempt(group, request, keep=not request.last and not spec.faults)
        if result.kept:
            healthy = result.verdict.status is Status.PASSED and not result.verdict.findings
            self._retire(self._keep(key, group) if healthy else [group])
        return finish(result, request, start)

    def release(self, *, only_devices: bool = False) -> None:
        with self._releasing:
            with self._lock:
                keys = [key for key, group in self._idle.items() if not only_devices or _holds_devices(group)]
                groups = [self._idle.pop(key) for key in keys]
            self._retire(groups)

    def _give_way(self) -> None:
        """On a thread while idle ranks hold a lease, since this process may be busy with other things."""
        while True:
            time.sleep(_LOOK_EVERY)
            with self._lock:
                leased = [_leased_kind(group) for group in self._idle.values() if _holds_lease(group)]
                if not leased:
                    self._watching = False
                    return
            if any(map(platform.awaited, leased)):
                self.release(only_devices=True)

    def _take(self, key: Hashable) -> WorkerGroup | None:
        with self._lock:
            group = self._idle.pop(key, None)
        if group is not None and not all(process.waiting() for process in group.processes):
            group.close()
            return None
        return group

    def _keep(self, key: Hashable, group: WorkerGroup) -> list[WorkerGroup]:
        """Returns the groups for which there is no room."""
        with self._lock:
            if key in self._idle or (_holds_lease(group) and platform.awaited(_leased_kind(group))):
                return [group]
            self._idle[key] = group
            if _holds_lease(group) and not self._watching:
                self._watching = True
                threading.Thread(target=self._give_way, name="everyrank-leases", daemon=True).start()
            return [self._idle.pop(old) for old in list(self._idle)[:-MOST_IDLE]]

    def _retire(self, groups: list[WorkerGroup]) -> None:
        for group in groups:
            spec = replace(group.spec, check="off", require=False, schedule=None, faults=())
            verdict = attempt(group, JobRequest(None, spec, "the pool's teardown", Listener())).verdict
            if verdict.causes:
                self._on_late_failure(verdict)


def _holds_devices(group: WorkerGroup) -> bool:
    return group.spec.device != "cpu" or group.spec.shared is not None


def _holds_lease(group: WorkerGroup) -> bool:
    return _holds_devices(group) and not (group.spec.device == "cuda" and group.spec.virtual)


def _leased_kind(group: WorkerGroup) -> str:
    return "cuda" if group.spec.shared else group.spec.device
