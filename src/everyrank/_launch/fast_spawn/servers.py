"""Finds each process a fork server whose copy is like the interpreter that would have been started for it."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property

import psutil

from everyrank._core.system import framing
from everyrank._core.system.debug_log import log
from everyrank._core.system.import_log import ImportLog, PreloadPlan
from everyrank._launch.fast_spawn import child, warm_ups
from everyrank._launch.fast_spawn.inheritance import (
    InheritedState,
    LoadedModules,
    difference,
    ignored_by,
    obstacle,
    shadow,
)
from everyrank._launch.launchers.forkserver.client import ForkServer, Unforkable
from everyrank._launch.supervisor.rank_process import RankProcess, StartError

_MOST_BASES = 3
_MOST_LAYERS = 6
_MOST_SPARES = 8
_MOST_REFUSALS = 4


class MustSpawn(Exception):
    """The message says why."""


@dataclass(eq=False)
class WarmServer:
    server: ForkServer
    began: InheritedState
    spares: deque[RankProcess] = field(default_factory=deque)
    taken: list[RankProcess] = field(default_factory=list)

    def serves(self) -> bool:
        if any(psutil.pid_exists(process.pid) for process in self._running()):
            # Between the ranks of one world, an answer would have to wait for the fork of a spare.
            return self.server.alive
        return self.server.answers()

    @cached_property
    def loaded(self) -> LoadedModules:
        process = self.server.start(entry=warm_ups.describe)
        try:
            loaded: LoadedModules = framing.receive(process.channel)
            return loaded
        finally:
            process.close()

    def take(self) -> RankProcess:
        """A process that waits for its request. The next test's are forked while this one runs."""
        wanted = 1 if self.spares or len(self._running()) >= _MOST_SPARES else 2
        self.spares.extend(self.server.start(entry=child.main) for _ in range(wanted))
        process = self.spares.popleft()
        self.taken = [*self._running(), process]
        process.started()
        return process

    def _running(self) -> list[RankProcess]:
        return [process for process in self.taken if process.life.fileno() >= 0]

    @property
    def busy(self) -> bool:
        return bool(self._running())

    def close(self) -> None:
        for spare in self.spares:
            spare.close()
        self.server.close()


@dataclass(eq=False)
class BaseServer(WarmServer):
    import_logs: dict[Hashable, ImportLog] = field(default_factory=dict)
    """By the kind of target."""
    layers: dict[PreloadPlan, WarmServer | None] = field(default_factory=dict)
    """Least recently used first. None for one that could not be made."""
    refused: set[str] = field(default_factory=set)

    @property
    def busy(self) -> bool:
        return super().busy or any(layer and layer.busy for layer in self.layers.values())

    def best_for(self, kind: Hashable, now: InheritedState) -> WarmServer:
        """The layer that has this kind of target's libraries, or else the base itself."""
        while kind in self.import_logs:
            plan = self.import_logs[kind].plan(now.environment, self.refused)
            if not plan.steps:
                break
            refusals = len(self.refused)
            layer = self.layers.pop(plan) if plan in self.layers else self._layer(plan, now)
            if layer is not None and not layer.serves():
                layer.close()
                continue
            self.layers[plan] = layer
            if layer is not None and not shadow(layer.loaded.packages, layer.began.path, now.path):
                return layer
            if len(self.refused) == refusals:
                break
        return self

    def _layer(self, plan: PreloadPlan, now: InheritedState) -> WarmServer | None:
        held = {known: layer for known, layer in self.layers.items() if layer is not None}
        for known, layer in list(held.items())[: 1 - _MOST_LAYERS]:
            if not layer.busy:
                del self.layers[known]
                layer.close()
        log.debug("a new layer preloads %d modules, up to %s", len(plan.steps), plan.steps[-1])
        try:
            return WarmServer(self.server.layer(warm_ups.LayerWarmUp(plan.steps, now, sys.argv)), now)
        except Unforkable as spoiled:
            log.debug("the layer cannot be forked from: %s", spoiled)
            if len(self.refused) < _MOST_REFUSALS:
                self.refused.update(hazard.module for hazard in spoiled.hazards if hazard.module)
            return None

    def close(self) -> None:
        for layer in self.layers.values():
            if layer is not None:
                layer.close()
        super().close()


class ServerPool:
    """The bases for one string-hash seed."""

    def __init__(self, preload: tuple[str, ...]) -> None:
        self._preload = preload
        self._bases: list[BaseServer] = []
        self._broken: str | None = None
        self._expected: InheritedState | None = None
        self._turned_away: dict[str, tuple[object, InheritedState]] = {}
        """For each reason, the last test that really spawned for it."""

    def expect(self, state: InheritedState) -> None:
        """Most tests will start their processes like this. The first call begins to warm a server."""
        self._expected = state
        if not self._bases and obstacle(state) is None:
            self._start(state)

    def base_for(self, now: InheritedState, test: object) -> BaseServer:
        if reason := self._broken or obstacle(now):
            raise MustSpawn(reason)
        try:
            return self._find(now, test)
        except Unforkable as spoiled:
            self.close()
            self._broken = str(spoiled)
            raise MustSpawn(self._broken) from None
        except (StartError, EOFError):
            raise MustSpawn("the process that ranks are forked from died") from None

    def _find(self, now: InheritedState, test: object) -> BaseServer:
        for base in [base for base in self._bases if not base.serves()]:
            self._drop(base)
        reasons = []
        for base in self._bases:
            if (reason := difference(base.began, base.loaded, now)) is None:
                return base
            reasons.append(reason)
        if reasons:
            # A server costs as much as a spawn, so it is started only for circumstances that come up again.
            last_test, then = self._turned_away.get(reasons[0], (test, now))
            precedents = [self._expected, None if last_test is test else then]
            # A server inherits this process's traits, and a subprocess may have others.
            ours = InheritedState.now().traits
            possible = all(ours[name] == value for name, value in now.traits.items())
            new = all(past is None or difference(past, self._bases[0].loaded, now) for past in precedents)
            if new or not possible:
                self._turned_away[reasons[0]] = test, now
                raise MustSpawn(reasons[0])
        # The first base stays, since most tests use it.
        for base in self._bases[1 : 2 - _MOST_BASES or None]:
            if not base.busy and len(self._bases) >= _MOST_BASES:
                self._drop(base)
        base = self._start(now)
        base.server.wait_until_warm()
        return base

    def _start(self, state: InheritedState) -> BaseServer:
        log.debug("starting a fork server for fast-spawn")
        server = ForkServer.fresh(warm_ups.BaseWarmUp(self._preload), state.environment)
        self._bases.append(BaseServer(server, replace(state, ignored=ignored_by(os.getpid()))))
        return self._bases[-1]

    def _drop(self, base: BaseServer) -> None:
        self._bases.remove(base)
        base.close()

    def close(self) -> None:
        for base in list(self._bases):
            self._drop(base)
