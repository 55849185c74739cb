"""Learns from one process which libraries its target imports, so that a host can hold exactly those.

The user's own modules are never preloaded: what they do on import must happen in each process. Nor is a
library that the target does not import, since importing one can change torch's state.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

_COPYING = ("__iter__", "copy")


class Read(NamedTuple):
    module: str
    name: str
    value: str | None


@contextmanager
def recording_reads() -> Iterator[list[Read]]:
    """The variables that imports ask for, in order."""
    reads: list[Read] = []
    plain: Any = type(os.environ)

    class Watched(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            value = None
            try:
                value = super().__getitem__(name)
                return value
            finally:
                if name != "PYTEST_CURRENT_TEST" and (module := _importer(sys._getframe(1))):
                    reads.append(Read(module, name, value))

    os.environ.__class__ = Watched
    try:
        yield reads
    finally:
        if type(os.environ) is Watched:
            os.environ.__class__ = plain


def _importer(frame: FrameType | None) -> str | None:
    """The module whose import led here. None for a copy of the environment, which asks for no one name."""
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function in _COPYING and module in ("os", "collections.abc"):
            return None
        if function == "<module>" and module in sys.modules:
            return str(module)
        frame = frame.f_back
    return None


@dataclass(frozen=True)
class Syllabus:
    """What a host should import."""

    steps: tuple[str, ...]
    reads: frozenset[Read]


@dataclass(frozen=True)
class Lesson:
    begun: tuple[str, ...]
    """The libraries' modules, in the order in which their imports began."""
    finished: tuple[str, ...]
    """The same, as their imports ended: a module can depend only on those before it."""
    reads: tuple[Read, ...]

    def syllabus(self, environment: Mapping[str, str], refused: Collection[str]) -> Syllabus:
        """Stops short of the first module that would now read another value, or that is `refused`."""
        stale = {read.module for read in self.reads if environment.get(read.name) != read.value}
        end = next((at for at, name in enumerate(self.finished) if name in stale or name in refused), None)
        dropped = set(self.finished[end:] if end is not None else ())
        # Importing a module imports its packages first.
        kept = {name for name in self.finished if dropped.isdisjoint(_lineage(name))}
        return Syllabus(
            tuple(name for name in self.begun if name in kept),
            frozenset(read for read in self.reads if read.module in kept),
        )


def _lineage(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


class _Bystander:
    def __init__(self) -> None:
        self.asked: dict[str, None] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.asked[name] = None


@contextmanager
def learning(lessons: list[Lesson]) -> Iterator[None]:
    """Appends what the block's imports teach."""
    before, bystander = set(sys.modules), _Bystander()
    sys.meta_path.insert(0, bystander)
    try:
        with recording_reads() as reads:
            yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not bystander]
    # Python moves a module to the end of sys.modules when its import ends.
    finished = [name for name in list(sys.modules) if name not in before and name in bystander.asked]
    libraries = dict.fromkeys(name for name in finished if is_library(name))
    begun = tuple(name for name in bystander.asked if name in libraries)
    lessons.append(Lesson(begun, tuple(libraries), tuple(dict.fromkeys(reads))))


def file_of(module: object) -> str | None:
    # Not getattr, which makes a lazy module load.
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


def is_library(name: str) -> bool:
    """Whether a loaded module was installed with Python or into it, and is no test."""
    file = file_of(sys.modules.get(name))
    if file is None:
        return name in sys.builtin_module_names
    leaf = name.rpartition(".")[2]
    is_test = leaf == "conftest" or (leaf.startswith("test_") and not name.startswith("torch."))
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return (installed or file.startswith(_standard_library())) and not is_test


def _standard_library() -> str:
    return os.path.join(os.path.dirname(os.__file__), "")
