"""Keeps what a warm server has imported out of sight, until a fork of it makes the import itself.

At that moment the fork checks what the import depended on, and does again what the import did. So a program
cannot use what it has not imported, and never silently gets a module that it would have imported otherwise.
"""

from __future__ import annotations

import _imp
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from everyrank._core.system import patching
from everyrank._core.system.environment_reads import is_installed, namespace, unwatched_copy

ABSENT: Any = object()
bootstrap: Any = import_module("importlib._bootstrap")


class Stale(NamedTuple):
    module: str
    reason: str


class Situation:
    """What the conditions of one import all ask about."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self._names: dict[tuple[str, ...], set[str]] = {}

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

    def swap(self, expected: object, value: object) -> None:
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
    patches: list[Patch] = field(default_factory=list)
    effects: list[Callable[[], object]] = field(default_factory=list)
    hidden: bool = False

    def objection(self, now: Situation) -> str | None:
        if present := sys.modules.keys() & [*self.modules, *self.failed]:
            return f"the program has put another {min(present)} in sys.modules"
        for other in self.needs:
            if not other.hidden and sys.modules.get(other.name) is not other.modules.get(other.name):
                return f"the program has taken {other.name} out of sys.modules"
        return next(filter(None, (condition(now) for condition in self.conditions)), None)


def accept(stale: Stale) -> None:
    """Where no verdict rests on the module."""


bundles: dict[str, Bundle] = {}
revealed: list[Bundle] = []
on_stale: Callable[[Stale], object] = accept
"""If it returns, the program gets the module all the same."""


def holds(name: str) -> bool:
    return name in bundles and bundles[name].hidden and name in bundles[name].modules


def peek(name: str) -> Any:
    """A module that is in this process's memory, whether the program can see it or not."""
    return bundles[name].modules[name] if holds(name) else sys.modules.get(name)


def hide(some: Iterable[Bundle]) -> None:
    for bundle in sorted(some, key=lambda bundle: -bundle.order):
        bundle.hidden = True
        for name in bundle.modules:
            sys.modules.pop(name, None)
        for patch in bundle.patches:
            patch.swap(patch.new, patch.old)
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
    now, reason = Situation(unwatched_copy()), None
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
                patch.swap(patch.old, patch.new)
            for effect in bundle.effects:
                effect()
            if bundle.effects:
                now = Situation(unwatched_copy())
    finally:
        _imp.release_lock()
    patching.announce(ChainMap(*(bundle.modules for bundle in wanted)))


class ImportLock(bootstrap._ModuleLockManager):  # type: ignore[misc]
    """Python takes this lock for each import, and then looks in sys.modules once more.

    A wrapper around the import itself would show in tracebacks, and change the lines that warnings point to.
    """

    def __enter__(self) -> None:
        if holds(self._name) and self._name not in sys.modules:
            reveal(with_needs(bundles[self._name]))
        super().__enter__()
