"""Notes which variables of the environment a process's imports depend on."""

# The plugin loads this for every project, so it imports next to nothing.

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple

from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._core.system.frames import PACKAGE

_MAPPING_MODULES = ("os", "copy", "collections.abc", "_collections_abc", __name__)
_NAMES = "|".join(sorted(RANK_VARIABLES))
# A name in a string. The first and last groups match where it goes to the real environment, or is written.
_SPELLED = (
    r"(os\.environ(?:\[|\.\w+\(\s*)|(?:get|set|del|put)env\(\s*)?"
    rf"""["'{{$]({_NAMES})\b(["'](?:\]\s*=(?!=)|: \S| (?:not )?in os\.environ))?"""
)
# The same, where it is plainly looked up in another mapping.
_LOOKED_UP = rf"""(?<!os\.environ)(?:\[|\.get\(\s*)["']({_NAMES})["'](?!\]\s*=[^=])"""
# A field of a class, which a library such as pydantic-settings fills from its own copy.
_FIELD = rf"(?im)^    ({_NAMES}): .*[^,\n]$"


class Read(NamedTuple):
    module: str
    """The one whose import led to it. Outside an import, the one that asked."""
    name: str
    inferred: bool = False
    """The module took a copy, whose use cannot be watched, and code that can reach the copy has the name."""
    plain: bool = True
    """False unless the code that took the copy looks the name up."""


class _Copy(NamedTuple):
    module: str
    files: tuple[str, ...]
    """Of the calls that led from that module to the copy."""


class Watcher:
    """Watches `os.environ` until it is closed."""

    def __init__(self, names: Collection[str]) -> None:
        """It notes the reads of `names`, where the reader could keep the value."""
        self._reads: dict[Read, None] = {}
        self._copies: dict[_Copy, None] = {}
        self._found: dict[tuple[str, str], set[str]] = {}
        self._inferred: tuple[object, list[Read]] = None, []
        self._watched = [os.environ, *([os.environb] if os.supports_bytes_environ else [])]
        self._plain: Any = type(os.environ)
        plain, note_read, note_copy = self._plain, self._note_read, self._note_copy

        class Watched(plain):  # type: ignore[misc,valid-type]
            def __getitem__(self, name: Any) -> Any:
                if isinstance(name, str | bytes) and os.fsdecode(name) in names:
                    note_read(os.fsdecode(name))
                return super().__getitem__(name)

            def __iter__(self) -> Any:
                note_copy()
                return super().__iter__()

            def __reduce_ex__(self, protocol: Any) -> Any:
                note_copy()
                return object.__new__, (plain,), vars(self)

        self._class = Watched
        for environ in self._watched:
            environ.__class__ = Watched

    def close(self) -> None:
        for environ in self._watched:
            if type(environ) is self._class:
                environ.__class__ = self._plain

    def reads(self) -> list[Read]:
        """Those that were seen, in order, and then those that are inferred."""
        # A large project asks once for each of its files.
        if self._copies and self._inferred[0] != (state := (len(self._copies), len(sys.modules))):
            self._inferred = state, list(dict.fromkeys(self._infer()))
        return [*self._reads, *self._inferred[1]]

    def _note_read(self, name: str) -> None:
        methods, module, _ = _caller()
        # A copy asks for nothing in particular, and a default address is overridden anyway.
        idle = {"__iter__", "copy", "pop"}
        if name.startswith("MASTER_"):
            idle.add("setdefault")
        if idle.isdisjoint(methods):
            self._reads[Read(module, name)] = None

    def _note_copy(self) -> None:
        _, module, files = _caller()
        self._copies[_Copy(module, files)] = None

    def _infer(self) -> Iterator[Read]:
        """Only a library can read the copy that it makes for itself. The whole project can read any other."""
        loaded = (file_of(module) for module in list(sys.modules.values()))
        project = [file for file in loaded if file and is_projects(file)]
        for copy in list(self._copies):
            files = {*copy.files, *(project if any(map(is_projects, copy.files)) else ())}
            by_library = not any(map(is_projects, copy.files[:1]))
            names = {name for file in files for name in self._names_in(file, _SPELLED)}
            if by_library:
                names.update(
                    name for file in files if is_projects(file) for name in self._names_in(file, _FIELD)
                )
            plain = {name for file in copy.files for name in self._names_in(file, _LOOKED_UP)}
            for name in sorted(names):
                yield Read(copy.module, name, inferred=True, plain=name in plain)

    def _names_in(self, file: str, pattern: str) -> set[str]:
        if (file, pattern) not in self._found:
            source = ""
            if file.endswith(".py") and not file.startswith(PACKAGE) and os.path.isfile(file):
                with open(file, encoding="latin-1") as opened:
                    source = opened.read()
            parts = (list(filter(None, match.groups())) for match in re.finditer(pattern, source))
            self._found[file, pattern] = {part[0].upper() for part in parts if len(part) == 1}
        return self._found[file, pattern]


def _caller() -> tuple[list[str], str, tuple[str, ...]]:
    """The mapping's own methods that are running, the module responsible, and the files in between."""
    frame: FrameType | None = sys._getframe(1)
    methods, frames = [], []
    while frame is not None and _module(frame) in _MAPPING_MODULES:
        methods.append(frame.f_code.co_name)
        frame = frame.f_back
    while frame is not None and frame.f_back is not None:
        frames.append(frame)
        if frame.f_code.co_name == "<module>" and sys.modules.get(_module(frame)) is not None:
            if _module(frame) != "__main__":
                return methods, _module(frame), tuple(one.f_code.co_filename for one in frames)
            break
        frame = frame.f_back
    asker = frames[0] if frames else frame
    return (methods, "", ()) if asker is None else (methods, _module(asker), (asker.f_code.co_filename,))


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_projects(file: str) -> bool:
    return not is_installed(file) and not file.startswith((PACKAGE, "<"))


def is_installed(file: str) -> bool:
    """Whether it came with Python, or was installed into it."""
    standard = os.path.join(os.path.dirname(os.__file__), "")
    return file.startswith(standard) or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def unwatched_copy() -> dict[str, str]:
    """Of the environment. `os.environ.copy()` would be blamed on the module that is being imported."""
    stored = getattr(os.environ, "_data", os.environ)
    return {os.fsdecode(name): os.fsdecode(value) for name, value in stored.items()}


def namespace(owner: object) -> Any:
    # Not vars, which makes a lazy module load.
    try:
        return vars(owner) if isinstance(owner, type) else object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}


def file_of(module: object) -> str | None:
    file = namespace(module).get("__file__")
    return file if isinstance(file, str) else None
