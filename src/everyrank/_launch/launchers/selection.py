"""Forks a job's ranks where that is right, and starts them as new interpreters elsewhere."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from everyrank._core.model.engines import ENGINES, traits_of
from everyrank._core.model.errors import UsageError
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system import oscalls
from everyrank._core.system.debug_log import log
from everyrank._core.system.import_log import SLOW_SECONDS, ImportLog, preload_hint, slow_modules
from everyrank._launch.launchers.fork import ForkLauncher, LayerLauncher
from everyrank._launch.launchers.forkserver.client import ForkServer, Unforkable, WarmUp
from everyrank._launch.launchers.forkserver.hazards import Hazard
from everyrank._launch.launchers.layers import Layers
from everyrank._launch.launchers.mpi import MpiLauncher
from everyrank._launch.launchers.spawn import SpawnLauncher
from everyrank._launch.launchers.worker_group import Launcher, WorkerGroup
from everyrank._rank import platform

WarmUpFor = Callable[[Callable[[str], bool], bool], WarmUp]
"""Its arguments say which files a server should import, and whether they may read the rank's variables."""

_MOST_SPAWNED = ENGINES["spawn"].most_ranks
_READ_BY_TORCH = re.compile(
    r"TORCHINDUCTOR_(?!CACHE_DIR).*|TORCH(DYNAMO_|_COMPILE_|_LOGS).*|CXX|PYTHON[A-Z]+"
)


class Placement(Protocol):
    """Where ranks start: on this machine (`Launchers`), or on several (`Cluster`)."""

    def choose(self, spec: WorldSpec, path: str | None = None) -> Launcher:
        """For this machine's ranks of a job from the file `path`. A pool is kept for one launcher."""

    def start(self, spec: WorldSpec, launcher: Launcher, path: str | None) -> WorkerGroup: ...

    def learn(self, launcher: Launcher, path: str, imports: ImportLog) -> None:
        """Takes what a test had to import, so that later ones need not, or what it found stale."""

    def close(self) -> None: ...


class _SafeForking:
    """A fork launcher whose servers leave out the test files whose import makes forking unsafe."""

    def __init__(
        self, warm_up_for: WarmUpFor, lenient: bool, hazards: Sequence[Hazard], first: ForkServer | None
    ):
        self._warm_up_for = warm_up_for
        self._lenient = lenient
        # A fresh server probes devices without initialising them, so it may avoid a `device` hazard.
        self._hazards = [h for h in hazards if h.kind == "unsafe" or (h.kind == "read" and not lenient)]
        self.launcher = ForkLauncher(self._warm_up(), first)

    def _warm_up(self) -> WarmUp:
        return self._warm_up_for(lambda path: self._first_hazard(path) is None, self._lenient)

    def _concerning(self, path: str | None) -> Iterator[Hazard]:
        for hazard in self._hazards:
            if hazard.path is None or (path is not None and (path + os.sep).startswith(hazard.path + os.sep)):
                yield hazard

    def _first_hazard(self, path: str | None) -> Hazard | None:
        return next(self._concerning(path), None)

    def read_for(self, path: str | None) -> Hazard | None:
        """The most certain read of the rank that is known to concern the tests in `path`."""
        reads = (hazard for hazard in self._concerning(path) if hazard.kind == "read")
        return max(reads, key=lambda read: read.plain, default=None)

    def obstacle(self, spec: WorldSpec, path: str | None) -> Hazard | None:
        """What keeps the test in `path` from being forked. Where nothing does, its servers are warm."""
        while (hazard := self._first_hazard(path)) is None:
            try:
                self.launcher.warm(spec)
                break
            except Unforkable as error:
                log.debug("replacing a fork server that is unsafe to fork: %s", error)
                self.launcher.close()
                new = [hazard for hazard in error.hazards if hazard not in self._hazards]
                self._hazards += new or [error.hazards[0]._replace(path=None)]
                self.launcher = ForkLauncher(self._warm_up())
        return hazard


class Launchers:
    def __init__(
        self,
        warm_up_for: WarmUpFor,
        tell: Callable[[str], None],
        hazards: Sequence[Hazard] = (),
        first: ForkServer | None = None,
    ) -> None:
        """`first` is a server forked from a process with these `hazards`, which are all reads."""
        self._tell = tell
        self._spawn = SpawnLauncher()
        self._mpi: dict[Launcher, Launcher] = {}
        self._strict = _SafeForking(warm_up_for, False, hazards, None if hazards else first)
        self._lenient = _SafeForking(warm_up_for, True, hazards, first if hazards else None)
        self._first_has_reads = bool(hazards)
        self._layers = Layers(tell)
        self._own_seconds: list[Mapping[str, float]] = []

    def begin_warming(self, spec: WorldSpec) -> None:
        if oscalls.LINUX and traits_of(spec.engine).start != "spawn":
            self._strict.launcher.servers(spec)

    def choose(self, spec: WorldSpec, path: str | None = None) -> Launcher:
        launcher = self._fork_or_spawn(spec, path)
        if platform.backend_of(spec.backend).launcher == "mpirun":
            # The same one each time, since a pool is found by its launcher.
            return self._mpi.setdefault(launcher, MpiLauncher(launcher))
        return launcher

    def start(self, spec: WorldSpec, launcher: Launcher, path: str | None) -> WorkerGroup:
        return WorkerGroup.start(spec, launcher)

    def learn(self, launcher: Launcher, path: str, imports: ImportLog) -> None:
        if not isinstance(launcher, ForkLauncher | LayerLauncher):
            return
        if imports.stale or imports.library_seconds >= SLOW_SECONDS:
            self._layers.learn(path, imports)
        known = slow_modules(self._own_seconds).keys()
        self._own_seconds.append(imports.own_seconds)
        if slow_modules(self._own_seconds).keys() - known:
            self._tell(preload_hint(self._own_seconds))

    def _with_libraries(self, base: ForkLauncher, spec: WorldSpec, path: str) -> Launcher:
        """Those that tests have imported in their bodies."""
        # A lease of real devices sets variables that are not known yet.
        if not base.needs_only_first_server(spec) or (spec.device != "cpu" and spec.virtual is None):
            return base
        first = base.first_server(spec)
        server = self._layers.choose(first, path, {"OMP_NUM_THREADS": "1", **os.environ, **spec.env})
        return base if server is first else LayerLauncher(server, base)

    def _fork_or_spawn(self, spec: WorldSpec, path: str | None) -> Launcher:
        traits = traits_of(spec.engine)
        if traits.start == "spawn":
            log.debug("spawning the ranks, as asked")
            return self._spawn
        hazard: Hazard | None = Hazard("only Linux can fork safely")
        named = traits.start == "fork"
        if early := [name for name in spec.env if _READ_BY_TORCH.fullmatch(name) and not named]:
            hazard = Hazard(f"a test's `env` sets {early[0]}, which torch reads as it is imported")
        elif oscalls.LINUX:
            forking = self._lenient if named and self._first_has_reads else self._strict
            hazard = forking.obstacle(spec, path)
            if hazard is not None and hazard.kind == "read" and named:
                forking, hazard = self._lenient, self._lenient.obstacle(spec, path)
            if hazard is None:
                log.debug("forking the ranks, %s", "as asked" if named else "since no import forbids it")
                if (read := self._strict.read_for(path)) is not None:
                    self._tell(f"everyrank: ranks are forked as asked, though {read.reason}.{_fix(read)}")
                if forking is self._strict and traits.fresh_processes and path is not None:
                    return self._with_libraries(forking.launcher, spec, path)
                return forking.launcher
        assert hazard is not None
        # Even where another hazard is the first to forbid a fork.
        if not traits.own_modules and (read := self._strict.read_for(path)) is not None:
            shared = f"{read.reason}, but on the {spec.engine} engine all ranks share one copy of a module."
            if read.plain:
                raise UsageError(f"{shared}{_fix(read)} Or use another engine.")
            self._tell(f"everyrank: {shared}")
        if spec.size > _MOST_SPAWNED:
            raise UsageError(
                f"{spec.size} ranks cannot be forked, because {hazard.reason}, "
                f"and the spawn engine starts at most {_MOST_SPAWNED}."
            )
        log.debug("spawning the ranks, since %s", hazard.reason)
        self._tell(_explain(hazard))
        return self._spawn

    def close(self) -> None:
        for launcher in (self._layers, self._strict.launcher, self._lenient.launcher, self._spawn):
            launcher.close()


def _explain(hazard: Hazard) -> str:
    where = "" if hazard.path is None else f" for {os.path.relpath(hazard.path)}"
    return f"everyrank: using the slower spawn engine{where}: {hazard.reason}.{_fix(hazard)}"


def _fix(hazard: Hazard) -> str:
    if hazard.kind != "read":
        return ""
    return f" Read it later, or add {hazard.module} to ranks_allow_import_reads if it does not matter."
