"""The private names of torch and pytest that this package uses, and a check that they still exist."""

from __future__ import annotations

import importlib
import json
import pkgutil
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

Version = tuple[int, int]
_T = TypeVar("_T")

TESTED: dict[str, tuple[Version, Version]] = {"torch": ((2, 6), (2, 14)), "pytest": ((8, 0), (9, 2))}
"""The oldest and the newest version on which the suite has run."""


@dataclass(frozen=True)
class Declaration:
    name: str
    since: Version | None
    until: Version | None
    optional: bool


DECLARED: list[Declaration] = []


def uses(
    *names: str, since: Version | None = None, until: Version | None = None, optional: bool = False
) -> Callable[[_T], _T]:
    """Declares private names by their dotted paths. Use it as a decorator, or as a statement for a module.

    An attribute of instances is named through their class: ``pytest.Function._fixtureinfo``. `since` and
    `until` are the first and the last version known to have the names. `optional` is for names that cannot be
    looked up: they depend on the build, or are set on an object from outside its class.
    """
    DECLARED.extend(Declaration(name, since, until, optional) for name in names)
    return lambda declared: declared


def installed(library: str) -> Version:
    major, minor = re.findall(r"\d+", importlib.import_module(library).__version__)[:2]
    return int(major), int(minor)


def exists(name: str) -> bool:
    """Raises ModuleNotFoundError if a package that holds the name, or that its module needs, is absent."""
    path, *attributes = name.split(".")
    library = path
    owner: Any = importlib.import_module(path)
    for attribute in attributes:
        path += f".{attribute}"
        try:
            # A package may have a function and a module of one name. The module is meant.
            owner = importlib.import_module(path)
        except ModuleNotFoundError as error:
            if (error.name or library).partition(".")[0] != library:
                raise
            if not hasattr(owner, attribute):
                return path == name and isinstance(owner, type) and attribute in _instance_attributes(owner)
            owner = getattr(owner, attribute)
    return True


def _instance_attributes(cls: type) -> Iterator[str]:
    """Those that the class annotates, and those that its methods mention."""
    for base in cls.__mro__:
        yield from getattr(base, "__annotations__", ())
        for member in vars(base).values():
            yield from getattr(getattr(member, "__code__", None), "co_names", ())


def check() -> dict[str, list[str]]:
    """The declared names that apply to the installed versions, as "found", "missing" and "unchecked".

    It imports torch's test helpers, which change torch's flags, so run it in a process of its own.
    """
    for module in pkgutil.iter_modules(importlib.import_module("everyrank._core.compat").__path__):
        importlib.import_module(f"everyrank._core.compat.{module.name}")
    result: dict[str, list[str]] = {"found": [], "missing": [], "unchecked": []}
    for name in sorted({each.name for each in DECLARED if _applies(each)}):
        try:
            result["found" if exists(name) else "missing"].append(name)
        except ImportError:
            result["unchecked"].append(name)
    return result


def _applies(declaration: Declaration) -> bool:
    version = installed("torch" if declaration.name.startswith("torch.") else "pytest")
    in_range = (declaration.since or version) <= version <= (declaration.until or version)
    return in_range and not declaration.optional


def main() -> None:
    print(json.dumps(check()))
