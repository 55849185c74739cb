"""Replaces other packages' attributes, at once or when their module is imported.

A child interpreter with virtual GPUs loads this file by its path as it starts, so it imports next to nothing.
"""

from __future__ import annotations

import sys
from functools import partial, wraps
from importlib.util import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Function = Callable[..., Any]
    Undo = Callable[[], None]


def replace(owner: Any, name: str, value: object) -> Undo:
    """Sets an attribute of a module, a class or an instance. Calling the result undoes that."""
    # Not getattr, which would lose a staticmethod, and make an inherited attribute the owner's own.
    own = vars(owner)
    undo = partial(setattr, owner, name, own[name]) if name in own else partial(delattr, owner, name)
    setattr(owner, name, value)
    return undo


def replace_file_function(owner: Any, name: str, value: object) -> Undo:
    """For `io` and `os`, and the copies that pathlib uses. `value` must not bind as a method."""
    plain = getattr(owner, name)
    # Those of Python 3.10 and 3.13.
    copiers = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))
    homes = [owner, *(getattr(sys.modules.get(module), copier, None) for module, copier in copiers)]
    undos = [replace(home, name, value) for home in homes if getattr(home, name, None) is plain]

    def undo() -> None:
        for each in undos:
            each()

    return undo


def wrap(owner: Any, name: str, around: Callable[[Function], Function]) -> Undo:
    """Replaces a function with `around(function)`, which takes over its name, signature and docstring."""
    original = getattr(owner, name)
    return replace(owner, name, wraps(original)(around(original)))


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action` with the module: now if it is loaded, or else when something imports it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _NotifyingFinder(name, action))


def announce(names: Container[str]) -> None:
    """For modules that have entered sys.modules without being loaded. An action is not repeated."""
    for finder in sys.meta_path[::-1]:
        if isinstance(finder, _NotifyingFinder) and finder.name in names and finder.name in sys.modules:
            finder.act(sys.modules[finder.name])


class _NotifyingFinder:
    def __init__(self, name: str, action: Callable[[Any], object]):
        self.name, self.action, self.asking = name, action, False
        self.acted_on: object = None

    def act(self, module: ModuleType) -> None:
        if module is not self.acted_on:
            self.acted_on = module
            self.action(module)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.asking:
            return None
        self.asking = True
        try:
            spec = None if name in sys.modules else find_spec(name)
        finally:
            self.asking = False
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec.loader, self.act)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, loader: Any, action: Callable[[Any], object]):
        self.loader, self.action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.action(module)
