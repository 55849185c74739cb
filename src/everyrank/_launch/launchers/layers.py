"""Preloads the installed libraries that tests import in their bodies, once a rank has shown which they are.

A layer is a copy of a fork server that has imported more. A test is forked from the topmost layer whose
libraries would have seen the same environment, had the test imported them itself.
"""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from everyrank._core.model.errors import warn_without_raising
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._core.system import patching
from everyrank._core.system.import_log import SLOW_SECONDS, ImportLog, PreloadPlan, preload_hint, slow_modules
from everyrank._launch.launchers.fork import ForkLauncher
from everyrank._launch.launchers.forkserver import preloading
from everyrank._launch.launchers.forkserver.client import ForkServer, Unforkable
from everyrank._launch.launchers.forkserver.hazards import Hazard
from everyrank._launch.supervisor.rank_process import StartError
from everyrank._rank.worker import process_state

_MOST_ATTEMPTS = 6
_ABOUT_IMPORTING = re.compile(r"sys\.modules|sys\.path|syspath_prepend|__import__|\breload\(")
_MAY_BE_VARIABLE = re.compile(r"""["'](\w+)["']|\b([A-Z][A-Z_0-9]+)=""")


@dataclass(frozen=True)
class _Layer:
    server: ForkServer
    launcher: ForkLauncher
    plan: PreloadPlan
    environment: dict[str, str]


class Layers:
    def __init__(self, tell: Callable[[str], None]) -> None:
        self._tell = tell
        self._stack: list[_Layer] = []
        self._logs: dict[str, ImportLog] = {}
        """The latest from each test file, until a layer has been tried for it."""
        self._refused: set[str] = set()
        self._attempts = 0
        self._own_seconds: list[Mapping[str, float]] = []
        self._names: dict[str, set[str] | None] = {}

    def learn(self, path: str, log: ImportLog) -> None:
        """`log` is from a forked rank of a test in `path` that has passed."""
        if log.library_seconds >= SLOW_SECONDS:
            self._logs[path] = log
        known = slow_modules(self._own_seconds).keys()
        self._own_seconds.append(log.own_seconds)
        if slow_modules(self._own_seconds).keys() - known:
            self._tell(preload_hint(self._own_seconds))

    def choose(self, base: ForkLauncher, spec: WorldSpec, path: str) -> ForkLauncher:
        while self._stack and not self._stack[-1].server.alive:
            self._stack.pop().launcher.close()
        # A lease of real devices sets variables that are not known yet.
        suitable = base.needs_only_first_server(spec) and (spec.device == "cpu" or spec.virtual is not None)
        if not suitable or not (self._stack or path in self._logs):
            return base
        if path not in self._names:
            self._names[path] = _variables_named_for(path)
        if (named := self._names[path]) is None:
            return base
        # What a rank has. A variable that the tests name counts as changed, since any of them may set it.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, **spec.env}
        assumed = environment | dict.fromkeys(named, "\0")
        launcher = base
        for layer in self._stack:
            stale_read = any(assumed.get(read.name) != read.value for read in layer.plan.reads)
            if stale_read or _may_search_for(layer.plan, assumed, layer.environment):
                return launcher
            launcher = layer.launcher
        if (log := self._logs.pop(path, None)) is None or self._attempts >= _MOST_ATTEMPTS:
            return launcher
        # A rank corrects these modules' idea of its rank as it starts.
        repaired = process_state.REPAIRED_READERS
        reads = tuple(
            read for read in log.reads if not (read.module in repaired and read.name in RANK_VARIABLES)
        )
        plan = replace(log, reads=reads).plan(assumed, self._refused)
        stale = (
            read for read in reads if assumed.get(read.name) != read.value and read.module in log.finished
        )
        if culprit := next(stale, None):
            self._tell(_not_preloaded(log, f"{culprit.module} reads {culprit.name} as it is imported"))
        if not plan.steps or _may_search_for(plan, assumed, environment):
            return launcher
        return self._add(launcher, spec, log, plan, environment)

    def _add(
        self,
        top: ForkLauncher,
        spec: WorldSpec,
        log: ImportLog,
        plan: PreloadPlan,
        environment: dict[str, str],
    ) -> ForkLauncher:
        self._attempts += 1
        try:
            server = top.warm(spec)[0].layer(_LayerImports(plan, environment))
        except Unforkable as error:
            self._refused.update([hazard.module for hazard in error.hazards if hazard.module] or plan.steps)
            self._tell(_not_preloaded(log, error.hazards[0].reason))
            return top
        except (StartError, EOFError):
            # The launcher replaces a server that has died.
            return top
        if plan.steps == log.begun:
            cost = f"{log.library_seconds:.1f} s"
            self._tell(f"everyrank: preloaded {_package(log)}, which had taken a test {cost} to import.")
        self._stack.append(_Layer(server, top.with_first_server(server), plan, environment))
        return self._stack[-1].launcher

    def close(self) -> None:
        while self._stack:
            self._stack.pop().launcher.close()


def _may_search_for(plan: PreloadPlan, now: Mapping[str, str], then: Mapping[str, str]) -> bool:
    """Whether a changed variable has a package's name as its prefix. fsspec looks for its own in a copy."""
    packages = {step.partition(".")[0] for step in plan.steps} - {"torch", *sys.stdlib_module_names}
    prefixes = tuple(f"{package.upper()}_" for package in packages)
    changed = {name for name, _ in now.items() ^ then.items()} - {"PYTEST_CURRENT_TEST"}
    return any(name.startswith(prefixes) for name in changed)


def _package(log: ImportLog) -> str:
    """The one that was asked for, or the largest if that is Python's own."""
    counts = Counter(name.partition(".")[0] for name in log.begun)
    name = next((name for name in counts if name not in sys.stdlib_module_names), counts.most_common()[0][0])
    return name if name in log.begun else f"more of {name}"


def _not_preloaded(log: ImportLog, why: str) -> str:
    return f"everyrank: ranks import {_package(log)} themselves, because {why}."


def _variables_named_for(path: str) -> set[str] | None:
    """Words in a test file and its conftest.py files that may be variables. None for tests of importing."""
    sources = []
    for file in (Path(path), *(folder / "conftest.py" for folder in Path(path).parents)):
        with suppress(OSError):
            sources.append(file.read_text("latin-1"))
    if not sources or _ABOUT_IMPORTING.search(sources[0]):
        return None
    return {quoted or keyword for source in sources for quoted, keyword in _MAY_BE_VARIABLE.findall(source)}


@dataclass(frozen=True)
class _LayerImports:
    plan: PreloadPlan
    environment: dict[str, str]

    def __call__(self) -> list[Hazard]:
        kept = process_state.preloaded
        process_state.change_environment(dict(os.environ), {**kept.variables, **self.environment})
        hazards, effects = preloading.preload_checked(self.plan.steps, allowed_readers=(), may_seed=False)
        kept.variables |= effects.variables
        kept.folders += effects.folders
        _warn_of_late_writes(self.plan)
        return hazards


def _warn_of_late_writes(plan: PreloadPlan) -> None:
    """A helper that the tests call may set a variable which their own files do not name."""
    reads = {os.fsencode(read.name): read for read in plan.reads}
    layer = os.getpid()

    def around(putenv: Callable[..., None]) -> Callable[..., None]:
        def checked(name: Any, value: Any) -> None:
            putenv(name, value)
            if (read := reads.get(name)) and os.fsdecode(value) != read.value and os.getpid() != layer:
                del reads[name]
                warn_without_raising(
                    f"{read.name} was set too late for {read.module}, which reads it on import and which "
                    "everyrank had preloaded. If that matters, set it with the marker's `env`.",
                    stacklevel=3,
                )

        return checked

    patching.wrap(os, "putenv", around)
