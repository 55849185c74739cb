"""Finds each process a fork server whose copy is like the interpreter that would have been started for it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from everyrank._core.system.debug_log import log
from everyrank._launch.fast_spawn import child, proxy
from everyrank._launch.fast_spawn.inheritance import InheritedState, difference, ignored_by, obstacle
from everyrank._launch.launchers.forkserver.client import ForkServer, Unforkable
from everyrank._launch.launchers.layers import Layers
from everyrank._launch.supervisor.rank_process import StartError

_MOST_BASES = 3


class MustSpawn(Exception):
    """The message says why."""


@dataclass(eq=False)
class BaseServer:
    """It holds torch, and its layers hold other libraries."""

    server: ForkServer
    began: InheritedState
    layers: Layers = field(default_factory=lambda: Layers(partial(log.debug, "%s")))

    @cached_property
    def interpreter(self) -> dict[str, object]:
        return self.server.ask(proxy.interpreter)

    def difference(self, then: InheritedState, now: InheritedState) -> str | None:
        return difference(then, now, self.server.contents.readers)

    def close(self) -> None:
        self.layers.close()
        self.server.close()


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
        for base in [base for base in self._bases if not base.server.serves()]:
            self._drop(base)
        reasons = []
        for base in self._bases:
            if (reason := base.difference(base.began, now)) is None:
                return base
            reasons.append(reason)
        if reasons:
            # A server costs as much as a spawn, so it is started only for circumstances that come up again.
            last_test, then = self._turned_away.get(reasons[0], (test, now))
            precedents = [self._expected, None if last_test is test else then]
            # A server inherits this process's traits, and a subprocess may have others.
            ours = InheritedState.now().traits
            possible = all(ours[name] == value for name, value in now.traits.items())
            new = all(past is None or self._bases[0].difference(past, now) for past in precedents)
            if new or not possible:
                self._turned_away[reasons[0]] = test, now
                raise MustSpawn(reasons[0])
        # The first base stays, since most tests use it.
        idle = [base for base in self._bases[1:] if not (base.server.busy or base.layers.busy)]
        if idle and len(self._bases) >= _MOST_BASES:
            self._drop(idle[0])
        base = self._start(now)
        base.server.wait_until_warm()
        return base

    def _start(self, state: InheritedState) -> BaseServer:
        log.debug("starting a fork server for fast-spawn")
        server = ForkServer.fresh(partial(child.warm_up, self._preload), state.environment)
        self._bases.append(BaseServer(server, replace(state, ignored=ignored_by(os.getpid()))))
        return self._bases[-1]

    def _drop(self, base: BaseServer) -> None:
        self._bases.remove(base)
        base.close()

    def close(self) -> None:
        for base in list(self._bases):
            self._drop(base)
