"""Preloads the installed libraries that processes import, once one of them has shown which they are.

A layer is a copy of a warm server that holds more. Marked tests and fast-spawn both get theirs here. What a
layer holds is hidden, so any process may come from it that starts with the variables which it read.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from everyrank._core.system.debug_log import log
from everyrank._core.system.import_log import SLOW_SECONDS, ImportLog, Step
from everyrank._launch.launchers.forkserver import preloading
from everyrank._launch.launchers.forkserver.client import ForkServer, Unforkable
from everyrank._launch.supervisor.rank_process import StartError

_MOST_LAYERS = 16
_MOST_SMALL_LAYERS = 6
_LEAST_SECONDS = 0.01
_MOST_ATTEMPTS = 6
"""For one kind. A library may read a variable that is new in each test."""


@dataclass
class _Kind:
    """Processes that are likely to make the same imports, such as the ranks of one test file."""

    pending: ImportLog | None = None
    attempts: int = 0
    refused: dict[str, str] = field(default_factory=dict)
    stale: set[str] = field(default_factory=set)


class Layers:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._layers: list[ForkServer] = []
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)
        self._refused: dict[str, str] = {}
        """Imports that no layer makes, with the reason."""

    @property
    def busy(self) -> bool:
        return any(layer.busy for layer in self._layers)

    def learn(self, key: Hashable, imports: ImportLog) -> None:
        kind = self._kinds[key]
        if imports.stale:
            kind.stale.add(imports.stale.module)
            kind.refused[imports.stale.module] = imports.stale.reason
        elif imports.library_seconds >= _LEAST_SECONDS:
            kind.pending = imports

    def foresee(self, key: Hashable, steps: tuple[Step, ...]) -> None:
        """The next process of this kind is sure to begin with these imports."""
        kind = self._kinds[key]
        known = kind.pending or ImportLog()
        kind.pending = replace(known, steps=(*known.steps, *steps))

    def choose(self, base: ForkServer, key: Hashable, environment: Mapping[str, str]) -> ForkServer:
        """The newest server that suits a process of this kind which starts with `environment`."""
        kind = self._kinds[key]
        imports, kind.pending = kind.pending, None
        avoided = kind.stale - base.contents.modules if kind.stale else set()
        server = base
        for layer in self._layers[::-1]:
            if avoided.isdisjoint(layer.contents.modules) and layer.contents.suits(
                environment, base.contents.readers
            ):
                if layer.serves():
                    server = layer
                    break
                self._layers.remove(layer)
                layer.close()
        try:
            return self._extend(server, kind, imports, environment) if imports else server
        except (StartError, EOFError):
            # Whoever uses it next replaces a server that has died.
            return server

    def _extend(
        self, server: ForkServer, kind: _Kind, imports: ImportLog, environment: Mapping[str, str]
    ) -> ForkServer:
        most = _MOST_LAYERS if imports.library_seconds >= SLOW_SECONDS else _MOST_SMALL_LAYERS
        held, steps = server.contents.modules, list(imports.steps)
        while kind.attempts < _MOST_ATTEMPTS and len(self._layers) < most:
            refused = self._refused | kind.refused
            steps = [step for step in preloading.without(refused, steps) if step.name not in held]
            if not steps:
                break
            kind.attempts += 1
            log.debug("a new layer makes %d imports, up to %s", len(steps), steps[-1].name)
            try:
                layer = server.layer(partial(preloading.hold, steps, refused, environment))
            except Unforkable as error:
                steps, blamed = preloading.replan(steps, error.hazards)
                for name, hazard in blamed.items():
                    (kind.refused if hazard.kind == "read" else self._refused)[name] = hazard.reason
                name = next(iter(blamed))
                self._tell(f"everyrank: ranks import {name} themselves, because {blamed[name].reason}.")
                continue
            if steps[-1] == imports.steps[-1]:
                cost = f"{imports.library_seconds:.1f} s"
                self._tell(
                    f"everyrank: preloaded {_package(steps)}, which had taken a test {cost} to import."
                )
            self._layers.append(layer)
            return layer
        return server

    def close(self) -> None:
        while self._layers:
            self._layers.pop().close()


def _package(steps: list[Step]) -> str:
    """The first that is not Python's own."""
    counts = Counter(step.name.partition(".")[0] for step in steps)
    name = next((name for name in counts if name not in sys.stdlib_module_names), next(iter(counts)))
    return name if any(step.name == name for step in steps) else f"more of {name}"
