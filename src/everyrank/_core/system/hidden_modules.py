"""Keeps what a warm server has imported out of sight, until a fork of it makes the import itself.

At that moment the fork checks what the import depended on, and does again what the import did. So a program
cannot use what it has not imported, and never silently gets a module that it would have imported otherwise.
"""

from __future__ import annotations

import _imp
import builtins
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from types import FunctionType
from typing import Any, NamedTuple

from everyrank._core.system import patching
from everyrank._core.system.environment_reads import (
    file_of,
    is_installed,
    is_projects,
    namespace,
    unwatched_copy,
)

ABSENT: Any = object()
bootstrap: Any = import_module("importlib._bootstrap")


class Stale(NamedTuple):
    module: str
    reason: str


class Situation:
    """What the conditions of one import all ask about."""

    def __init__(self, wanted: Collection[Bundle] = (), environment: dict[str, str] | None = None) -> None:
        self._environment = environment
        self.finders = [one for one in sys.meta_path if one not in _finders and is_programs(one)]
        """Import hooks that the program has added."""
        self._wanted = set(wanted)
        self._names: dict[tuple[str, ...], set[str]] = {}

    @property
    def environment(self) -> dict[str, str]:
        if self._environment is None:
            self._environment = unwatched_copy()
        return self._environment

    def renew(self) -> None:
        """After an import's effects, which may have set variables or changed the path."""
        self._environment, self._names = None, {}

    def had(self, name: str) -> bool:
        """Whether the program had the module before this import."""
        return name in sys.modules and not self.brings(name)

    def brings(self, name: str) -> bool:
        return bundles.get(name) in self._wanted

    def unsettled_names(self, then: tuple[str, ...]) -> set[str]:
        """The modules that may lie elsewhere than they did when sys.path was `then`."""
        if then not in self._names:
            names = self._names[then] = set()
            for folder in {*then, *sys.path}:
                if not (folder in then and folder in sys.path and is_installed(f"{folder}{os.sep}")):
                    with suppress(OSError):
                        names.update(entry.partition(".")[0] for entry in os.listdir(folder or "."))
        return self._names[then]


Condition = Callable[[Situation], "str | None"]
"""Says how an import would now go differently, if it would."""


class Patch(NamedTuple):
    """An attribute that an import has set on another module, or on one of its classes."""

    owner: Any
    name: str
    old: object
    new: object

    def make(self) -> None:
        self._swap(self.old, self.new)

    def take_back(self) -> None:
        self._swap(self.new, self.old)

    def _swap(self, expected: object, value: object) -> None:
        names = namespace(self.owner)
        if names.get(self.name, ABSENT) is not expected:
            return
        # A module's own `__setattr__` may load it, or refuse.
        base: Any = type(self.owner) if isinstance(self.owner, type) else object
        with suppress(AttributeError, TypeError):
            if value is ABSENT:
                base.__delattr__(self.owner, self.name)
            else:
                base.__setattr__(self.owner, self.name, value)


class Entry(NamedTuple):
    """What an import has added to a registry: a dict, set or list of another module's, or of its class."""

    owner: Any
    name: str
    key: Any
    value: Any

    def make(self) -> None:
        match namespace(self.owner).get(self.name):
            case dict() as registry:
                registry[self.key] = self.value
            case set() as registry:
                registry.add(self.value)
            case list() as registry:
                registry.insert(self.key, self.value)

    def take_back(self) -> None:
        match namespace(self.owner).get(self.name):
            case dict() as registry:
                registry.pop(self.key, None)
            case set() as registry:
                registry.discard(self.value)
            case list() as registry:
                registry[:] = [one for one in registry if one is not self.value]


@dataclass(eq=False, slots=True)
class Bundle:
    """Modules that import each other, and so come into sight together.

    A fork copies each page that it touches, which makes a walk over single modules cost as much as a test.
    """

    name: str
    order: int
    modules: dict[str, Any] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)
    needs: set[Bundle] = field(default_factory=set)
    conditions: list[Condition] = field(default_factory=list)
    patches: list[Patch | Entry] = field(default_factory=list)
    effects: list[Callable[[], object]] = field(default_factory=list)
    hidden: bool = False
    vendored_in: str | None = None
    """Their folder, if it took another import to put it on sys.path, as setuptools does."""

    def objection(self, now: Situation) -> str | None:
        for name in sorted(sys.modules.keys() & [*self.modules, *self.failed]):
            # One with no spec was never imported: any of Cython's extensions adds `cython_runtime`.
            if name in self.failed or namespace(self.modules[name]).get("__spec__", ABSENT) is not None:
                return f"the program has put another {name} in sys.modules"
        if builtins.__import__ is not _import and is_programs(builtins.__import__):
            return "the program has replaced __import__"
        for finder in now.finders:
            for name in (*self.modules, *self.failed):
                if _claims(finder, name):
                    return f"an import hook of the program's takes {name}"
        for other in self.needs:
            if not other.hidden and sys.modules.get(other.name) is not other.modules.get(other.name):
                return f"the program has taken {other.name} out of sys.modules"
        return next(filter(None, (condition(now) for condition in self.conditions)), None)


def is_programs(thing: Any) -> bool:
    """Whether it is a mock, or a function, a class or an object that the user's own code has defined."""
    if type(thing) is FunctionType:
        return is_projects(thing.__code__.co_filename)
    home = (thing if issubclass(type(thing), type) else type(thing)).__module__
    file = file_of(sys.modules.get(home))
    return home == "unittest.mock" or (file is not None and is_projects(file))


def _claims(finder: Any, name: str) -> bool:
    try:
        return finder.find_spec(name, namespace(peek(name.rpartition(".")[0])).get("__path__")) is not None
    except Exception:
        return True


def accept(stale: Stale) -> None:
    """Where no verdict rests on the module."""


bundles: dict[str, Bundle] = {}
revealed: list[Bundle] = []
on_stale: Callable[[Stale], object] = accept
"""If it returns, the program gets the module all the same."""
_finders: list[object] = []
_import: object = None
"""The hooks with which the hidden modules were imported."""


def holds(name: str) -> bool:
    return name in bundles and bundles[name].hidden and name in bundles[name].modules


def would_reveal(name: str) -> bool:
    """Whether an import gets the hidden module. If it cannot find it, it goes on as in a new process."""
    return holds(name) and ((folder := bundles[name].vendored_in) is None or folder in sys.path)


def peek(name: str) -> Any:
    """A module that is in this process's memory, whether the program can see it or not."""
    return bundles[name].modules[name] if holds(name) else sys.modules.get(name)


def hide(some: Iterable[Bundle]) -> None:
    global _import
    _finders[:], _import = sys.meta_path, builtins.__import__
    for bundle in sorted(some, key=lambda bundle: -bundle.order):
        bundle.hidden = True
        for name in bundle.modules:
            sys.modules.pop(name, None)
        for patch in bundle.patches:
            patch.take_back()
    bootstrap._ModuleLockManager = ImportLock


def with_needs(first: Bundle) -> list[Bundle]:
    """And the hidden bundles that it needs, directly or not."""
    found, seen = [first], {first}
    for bundle in found:
        more = [other for other in bundle.needs if other.hidden and other not in seen]
        found += more
        seen.update(more)
    return found


def reveal(wanted: Collection[Bundle]) -> None:
    now, reason = Situation(wanted), None
    # Python's own lock, which a fork leaves in order.
    _imp.acquire_lock()
    try:
        for bundle in sorted(wanted, key=lambda bundle: bundle.order):
            # Another thread may have been quicker, or an effect have made an import.
            if not bundle.hidden:
                continue
            if reason is None and (reason := bundle.objection(now)):
                on_stale(Stale(bundle.name, reason))
            bundle.hidden = False
            revealed.append(bundle)
            sys.modules.update(bundle.modules)
            for patch in bundle.patches:
                patch.make()
            for effect in bundle.effects:
                effect()
            if bundle.effects:
                now.renew()
    finally:
        _imp.release_lock()
    patching.announce(ChainMap(*(bundle.modules for bundle in wanted)))


class ImportLock(bootstrap._ModuleLockManager):  # type: ignore[misc]
    """Python takes this lock for each import, and then looks in sys.modules once more.

    A wrapper around the import itself would show in tracebacks, and change the lines that warnings point to.
    """

    def __enter__(self) -> None:
        if would_reveal(self._name) and self._name not in sys.modules:
            reveal(with_needs(bundles[self._name]))
        super().__enter__()
