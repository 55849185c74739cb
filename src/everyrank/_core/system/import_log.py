"""Learns from one process what it imports, so that a warm server can hold those libraries for the next.

The user's own modules are never preloaded unless named: what they do on import must happen in each process.
"""

from __future__ import annotations

import ast
import os
import re
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from itertools import accumulate

from everyrank._core.system import hidden_modules, patching
from everyrank._core.system.environment_reads import file_of, is_installed, unwatched_copy
from everyrank._core.system.frames import PACKAGE

SLOW_SECONDS = 0.2
"""Imports that take less of the processor's time are not worth a new server for a marked test."""
_SLOW_OWN_SECONDS = 0.05
"""The user is told of a module of their own that takes this long, which is about what a whole test takes."""


@dataclass(frozen=True)
class Step:
    """An import of a library that the program asked for, and how things stood at the time."""

    name: str
    environment: dict[str, str]
    path: list[str]
    directory: str
    argv: list[str]
    in_group: bool

    @classmethod
    def now(cls, name: str) -> Step:
        directory = os.readlink("/proc/self/cwd")
        path = [os.path.normpath(os.path.join(directory, folder)) for folder in sys.path]
        return cls(name, unwatched_copy(), path, directory, list(sys.argv), in_group())


@dataclass(frozen=True)
class ImportLog:
    steps: tuple[Step, ...] = ()
    library_seconds: float = 0.0
    own_seconds: Mapping[str, float] = field(default_factory=dict)
    """For each of the user's modules that a test asked for, with the user's others that it brought."""
    stale: hidden_modules.Stale | None = None
    """A preloaded module was not what the process would have imported, so its result must not count."""


def in_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return bool(getattr(dist, "is_initialized", bool)())


@contextmanager
def recording(report: Callable[[ImportLog], object], least_seconds: float = 0.0) -> Iterator[None]:
    """Reports this thread's imports in the block, if they took `least_seconds` and it does not raise."""
    thread = threading.get_ident()
    running: list[str] = []
    steps: list[Step] = []
    seconds: dict[str | None, float] = defaultdict(float)
    """By the outermost of the user's modules. None stands for the libraries."""

    class RecordingLock(hidden_modules.ImportLock):
        step: Step | None = None

        def __enter__(self) -> None:
            super().__enter__()
            asked = not (running and is_library(running[-1]))
            if asked and self._name not in sys.modules and threading.get_ident() == thread:
                self.step = Step.now(self._name)
                self.began = time.thread_time() - sum(seconds.values())
                running.append(self._name)

        def __exit__(self, *error: object) -> None:
            super().__exit__(*error)
            if self.step is None:
                return
            spent = time.thread_time() - sum(seconds.values()) - self.began
            if is_library(self._name):
                steps.append(self.step)
                seconds[None] += spent
            elif _is_users(self._name):
                seconds[next(filter(_is_users, running))] += spent
            running.pop()

    undo = patching.replace(hidden_modules.bootstrap, "_ModuleLockManager", RecordingLock)
    try:
        yield
    finally:
        undo()
    if sum(seconds.values()) >= least_seconds:
        own = {name: spent for name, spent in seconds.items() if name is not None}
        report(ImportLog(tuple(steps), seconds[None], own))


def opening_imports(source: bytes, path: list[str]) -> Iterator[str]:
    """The libraries that a program imports before it does anything else, so that nothing can affect them."""
    head = re.split(rb"(?m)^(?:def |class |if |@)", source, maxsplit=1)[0]
    with suppress(SyntaxError, ValueError):
        for statement in ast.parse(head).body:
            match statement:
                case ast.Expr(ast.Constant()):
                    names = []
                case ast.Import(aliases):
                    names = [alias.name for alias in aliases]
                case ast.ImportFrom(str(name), level=0):
                    names = [name]
                case _:
                    return
            for name in names:
                if (package := name.partition(".")[0]) not in sys.stdlib_module_names:
                    file = getattr(PathFinder.find_spec(package, path), "origin", None)
                    if not file or not is_installed(file) or _is_test(name):
                        return
                    yield from accumulate(name.split("."), "{}.{}".format)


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
    """Whether a loaded module is ours, or was installed with Python or into it, and is no test."""
    file = file_of(sys.modules.get(name))
    return file is not None and (is_installed(file) or file.startswith(PACKAGE)) and not _is_test(name)


def _is_users(name: str) -> bool:
    return file_of(sys.modules.get(name)) is not None and not (is_library(name) or _is_test(name))


def _is_test(name: str) -> bool:
    leaf = name.rpartition(".")[2]
    return leaf == "conftest" or (leaf.startswith("test_") and not name.startswith("torch."))
