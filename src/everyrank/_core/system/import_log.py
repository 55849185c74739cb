"""Learns from one process what it imports, so that a fork server can hold those libraries for the next.

The user's own modules are never preloaded unless named: what they do on import must happen in each process.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from everyrank._core.system import patching
from everyrank._core.system.environment_reads import Read, Watcher, file_of, is_installed

SLOW_SECONDS = 0.2
"""Imports that take less of the processor's time are not worth preloading."""
_SLOW_OWN_SECONDS = 0.05
"""The user is told of a module of their own that takes this long, which is about what a whole test takes."""

# Python locks a module for as long as its import takes. A wrapper around the import itself would show in
# tracebacks, and change the line that a module's warnings point to.
_bootstrap: Any = import_module("importlib._bootstrap")


@dataclass(frozen=True)
class PreloadPlan:
    """What a fork server should import."""

    steps: tuple[str, ...]
    reads: frozenset[Read]


@dataclass(frozen=True)
class ImportLog:
    begun: tuple[str, ...]
    """The libraries' modules, in the order in which their imports began."""
    finished: tuple[str, ...]
    """The same, as their imports ended: a module can depend only on those before it."""
    reads: tuple[Read, ...]
    library_seconds: float = 0.0
    own_seconds: Mapping[str, float] = field(default_factory=dict)
    """For each of the user's modules that a test asked for, with the user's others that it brought."""

    def plan(self, environment: Mapping[str, str], refused: Collection[str]) -> PreloadPlan:
        """Stops short of the first module that would now read another value, or that is `refused`."""
        stale = {read.module for read in self.reads if environment.get(read.name) != read.value}
        end = next((at for at, name in enumerate(self.finished) if name in stale or name in refused), None)
        dropped = set(self.finished[end:] if end is not None else ())
        # Importing a module imports its packages first.
        kept = {name for name in self.finished if dropped.isdisjoint(_lineage(name))}
        return PreloadPlan(
            tuple(name for name in self.begun if name in kept),
            frozenset(read for read in self.reads if read.module in kept),
        )


def _lineage(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


@dataclass(eq=False)
class _Import:
    name: str
    parent: _Import | None
    seconds: float = 0.0
    """Without those of the imports inside it."""


class _ImportRecorder:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.finished: list[_Import] = []
        self._watchers: list[tuple[Watcher, set[str]]] = []
        """One for each outermost import, with the variables that were set as it began."""
        self._begun: dict[str, None] = {}
        self._current: _Import | None = None
        self._since = 0.0
        self._writes: list[tuple[str, str, str]] = []
        """The module that was being imported, the variable and its value."""

    def noting_writes(self, putenv: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def noted(name: Any, value: Any) -> None:
            putenv(name, value)
            if self._current is not None:
                self._writes.append((self._current.name, os.fsdecode(name), os.fsdecode(value)))

        return noted

    def begin(self, name: str) -> None:
        if self._current is None:
            present = set(os.environ) - {"PYTEST_CURRENT_TEST"}
            self._watchers.append((Watcher(), present))
        self._begun.update(dict.fromkeys(reversed(list(_lineage(name)))))
        self._switch_to(_Import(name, self._current))

    def end(self) -> None:
        assert self._current is not None
        self.finished.append(self._current)
        self._switch_to(self._current.parent)
        if self._current is None:
            self._watchers[-1][0].close()

    def _switch_to(self, following: _Import | None) -> None:
        before, self._since = self._since, time.thread_time()
        if self._current is not None:
            self._current.seconds += self._since - before
        self._current = following

    def log(self) -> ImportLog:
        libraries = {one.name: one.seconds for one in self.finished if is_library(one.name)}
        own: dict[str, float] = defaultdict(float)
        for one in (one for one in self.finished if _is_users(one.name)):
            outermost = one
            while outermost.parent is not None and _is_users(outermost.parent.name):
                outermost = outermost.parent
            own[outermost.name] += one.seconds
        # What a library has set for itself, it will set again in the fork server.
        set_anyway = {(name, value) for module, name, value in self._writes if module in libraries}
        reads = (read for watcher, present in self._watchers for read in _asked(watcher.reads(), present))
        return ImportLog(
            tuple(name for name in self._begun if name in libraries),
            tuple(libraries),
            tuple(dict.fromkeys(read for read in reads if (read.name, read.value) not in set_anyway)),
            sum(libraries.values()),
            dict(own),
        )


def _asked(reads: list[Read], present: set[str]) -> Iterator[Read]:
    """Leaves out the reads of `dict(os.environ)`, which like any copy asks for nothing in particular."""
    names = defaultdict(set)
    for read in reads:
        names[read.module].add(read.name)
    for read in reads:
        if read.inferred or read.name not in present or not names[read.module] >= present:
            yield read


class _RecordingLock(_bootstrap._ModuleLockManager):  # type: ignore[misc]
    recorder: _ImportRecorder

    def __enter__(self) -> None:
        own = self.recorder.thread == threading.get_ident() and self._name not in sys.modules
        self._recorded_by = self.recorder if own else None
        if own:
            self.recorder.begin(self._name)
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self._recorded_by is not None:
            self._recorded_by.end()


@contextmanager
def recording(report: Callable[[ImportLog], object], least_seconds: float = 0.0) -> Iterator[None]:
    """Reports this thread's imports in the block, if they took `least_seconds` and it does not raise."""
    recorder = _RecordingLock.recorder = _ImportRecorder()
    undo = patching.replace(_bootstrap, "_ModuleLockManager", _RecordingLock)
    undo_putenv = patching.wrap(os, "putenv", recorder.noting_writes)
    try:
        yield
    finally:
        undo()
        undo_putenv()
    if sum(one.seconds for one in recorder.finished) >= least_seconds:
        report(recorder.log())


def slow_modules(own_seconds: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """The modules that were slow in more than one process, each with its least time."""
    times: dict[str, list[float]] = defaultdict(list)
    for process in own_seconds:
        for name, seconds in process.items():
            if seconds >= _SLOW_OWN_SECONDS:
                times[name].append(seconds)
    return {name: min(slow) for name, slow in times.items() if len(slow) > 1}


def preload_hint(own_seconds: Iterable[Mapping[str, float]]) -> str:
    """A line for the summary, or nothing."""
    if not (slow := slow_modules(own_seconds)):
        return ""
    return (
        f"everyrank: ranks import your {', '.join(slow)} afresh for each test. If one import is enough, "
        f"`ranks_preload = {' '.join(slow)}` would save about {sum(slow.values()):.2f} s a test."
    )


def is_library(name: str) -> bool:
    """Whether a loaded module was installed with Python or into it, and is no test."""
    file = file_of(sys.modules.get(name))
    if file is None:
        return name in sys.builtin_module_names
    return is_installed(file) and not _is_test(name)


def _is_users(name: str) -> bool:
    file = file_of(sys.modules.get(name))
    return file is not None and not (is_installed(file) or _is_test(name) or name.startswith("everyrank."))


def _is_test(name: str) -> bool:
    leaf = name.rpartition(".")[2]
    return leaf == "conftest" or (leaf.startswith("test_") and not name.startswith("torch."))
