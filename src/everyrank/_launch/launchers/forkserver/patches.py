"""Finds what imports have set on other modules and their classes, so that it can be hidden with them.

Only code and flags are taken back. An object may be a singleton, and a number a counter. An entry in a
registry is taken back if its key or its value is a new module's code, or an object of its class.
"""

from __future__ import annotations

import operator
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from everyrank._core.system import hidden_modules
from everyrank._core.system.environment_reads import file_of, namespace
from everyrank._core.system.hidden_modules import ABSENT, Bundle, Entry, Patch
from everyrank._launch.launchers.forkserver.conditions import source

_KEEP_NO_REGISTRY = {*sys.stdlib_module_names, "everyrank"}
_REGISTRIES = (dict, set, list, OrderedDict, defaultdict)
# Classes that `torch.load` accepts, and backends. The others have thousands of entries, too slow to restore.
_TORCHS_REGISTRIES = ("_marked_safe_globals_set", "_plugins")


def homes_of(value: Any) -> tuple[str, ...]:
    """The modules that a function or a class comes from. A wrapper has two."""
    kind = type(value)
    if kind in (staticmethod, classmethod, property):
        return homes_of(value.fget if kind is property else value.__func__)
    if kind is FunctionType:
        return str(value.__globals__.get("__name__")), str(value.__module__)
    return (str(vars(value).get("__module__")),) if issubclass(kind, type) else ()


def _authors(home: str, patch: Patch, new: Collection[str]) -> Collection[str]:
    """`home` is the module that was patched. With no author, a patch stays in sight."""
    if sys.modules.get(submodule := f"{home}.{patch.name}", ABSENT) is patch.new:
        return [submodule]
    if homes := homes_of(patch.new):
        lazy = type(patch.owner) is not ModuleType or "__getattr__" in vars(patch.owner)
        cached = lazy and not isinstance(patch.owner, type)
        own = home in new and homes[0].partition(".")[0] == home.partition(".")[0]
        # Our hooks stay, and so does what a new package has done to itself.
        if homes[0].startswith("everyrank.") or (own and not cached):
            return []
        return [name for name in homes if name in new][:1]
    flag = type(patch.new) in (bool, str) or (patch.old is ABSENT and type(patch.new) in (int, float))
    # `_name` is its module's own bookkeeping, and `__name__` is Python's.
    if not flag or home in new or re.fullmatch(r"_[^_].*|__.*__", patch.name):
        return []
    # A flag does not tell who set it, so it comes with any module that spells it, or else with any at all.
    libraries = [name for name in new if name.partition(".")[0] not in sys.stdlib_module_names]
    return [
        name for name in libraries if patch.name in source(file_of(sys.modules.get(name)) or "")
    ] or libraries


class PatchFinder:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._before: list[tuple[str, Any, dict[str, Any]]] = []
        self._registries: list[tuple[str, Any, str, Any]] = []
        self._revealed: int | None = None
        self.on_demand: set[str] = set()
        """Modules that a function has imported. It may think that it need not do so again."""

    def remember_loaded(self) -> None:
        """Called before each import. After the first, only a reveal brings modules that are new to it."""
        revealed = hidden_modules.revealed
        lists = (
            [sys.modules] if self._revealed is None else [one.modules for one in revealed[self._revealed :]]
        )
        self._revealed = len(revealed)
        for name in [name for names in lists for name in names]:
            self.remember(name)

    def remember(self, name: str) -> None:
        if name in sys.modules and name not in self._seen and name != "__main__":
            self._seen.add(name)
            module = sys.modules[name]
            values = namespace(module).values()
            classes = [one for one in values if issubclass(type(one), type) and homes_of(one) == (name,)]
            self._before += [(name, owner, dict(namespace(owner))) for owner in (module, *classes)]
            if name.partition(".")[0] not in _KEEP_NO_REGISTRY:
                self._registries += [
                    (name, owner, key, value.copy())
                    for owner in (module, *classes)
                    for key, value in list(namespace(owner).items())
                    if type(value) in _REGISTRIES and not str(key).startswith("__")
                ]

    def assign(self, imports: Mapping[str, Bundle]) -> None:
        """Gives each patch to the new bundles that may have made it."""
        for home, patch in self._patches():
            for author in {imports[name] for name in _authors(home, patch, imports) if name in imports}:
                if author is not imports.get(home):
                    author.patches.append(patch)

        for home, entry in self._entries():
            parts = entry.value if issubclass(type(entry.value), tuple) else ()
            homes = (one for part in (entry.value, entry.key, *parts) for one in homes_of(part))
            name = next((one for one in (*homes, *homes_of(type(entry.value))) if one in imports), "")
            package = name.partition(".")[0]
            stays = entry.name not in _TORCHS_REGISTRIES if package == "torch" else name in self.on_demand
            if name and package != "everyrank" and not stays and imports[name] is not imports.get(home):
                imports[name].patches.append(entry)
        # A module may keep one of the observer's spies, and with it these copies of the tests' objects.
        self._before, self._registries = [], []

    def _entries(self) -> Iterator[tuple[str, Entry]]:
        for home, owner, name, before in self._registries:
            now = namespace(owner).get(name)
            if type(now) is type(before) and len(now) > len(before):
                if isinstance(now, dict):
                    added = [(key, value) for key, value in now.items() if key not in before]
                else:
                    known = set(map(id, before))
                    added = [(at, value) for at, value in enumerate(now) if id(value) not in known]
                yield from ((home, Entry(owner, name, key, value)) for key, value in added)

    def _patches(self) -> Iterator[tuple[str, Patch]]:
        for home, owner, before in self._before:
            now = namespace(owner)
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                for name, value in list(now.items()):
                    if (old := before.get(name, ABSENT)) is not value and isinstance(name, str):
                        yield home, Patch(owner, name, old, value)
