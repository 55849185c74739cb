"""On the thread engine: process-wide values of which each rank needs its own.

One rank runs at a time, so it can put its own values in place when its turn begins, and take them away when
it ends. The cost of that follows what the rank has claimed, not the number of ranks.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

_ABSENT = object()
_CONTAINERS = (list, dict, set, Counter)


class _Claim:
    __slots__ = ("common", "get", "own", "put")

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.get, self.put = get, put
        self.common = self.own = None


class RankLocals:
    """One rank's values, and how to put each in place."""

    def __init__(self) -> None:
        self._claims: dict[Hashable, _Claim] = {}
        self._kept: list[_Claim] = []

    def claim(self, key: Hashable, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        """From now on, what this rank does to the value is hidden from the others, and ends with it."""
        if key not in self._claims:
            claim = self._claims[key] = _Claim(get, put)
            claim.common = get()

    def keep(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        """Cheaper than `claim`, for a value that every rank sets when it starts."""
        self._kept.append(_Claim(get, put))

    def attribute(self, target: object, name: str) -> None:
        self.claim((id(target), "attribute", name), _reader(target, name), partial(_set, target, name))

    def set(self, target: object, name: str, value: object) -> None:
        self.attribute(target, name)
        setattr(target, name, value)

    def entry(self, mapping: MutableMapping[Any, Any], key: Hashable) -> None:
        def put(value: object) -> None:
            if value is _ABSENT:
                mapping.pop(key, None)
            else:
                mapping[key] = value

        self.claim((id(mapping), "entry", key), lambda: mapping.get(key, _ABSENT), put)

    def instance(self, target: object, *, containers: bool = False) -> None:
        """Claims all of an object's attributes. With `containers`, also its lists, dicts and sets."""
        if (id(target), "attribute", "__dict__") not in self._claims:
            own = vars(target).copy()
            if containers:
                own.update({name: value.copy() for name, value in own.items() if type(value) in _CONTAINERS})
            self.set(target, "__dict__", own)

    def namespace(self, target: object) -> None:
        """Claims the names in a module or a class, though not the objects that they stand for."""
        names = vars(target)

        def put(wanted: dict[str, object]) -> None:
            for name in [name for name, value in wanted.items() if names.get(name, _ABSENT) is not value]:
                setattr(target, name, wanted[name])
            if len(names) != len(wanted):
                for name in names.keys() - wanted.keys():
                    delattr(target, name)

        self.claim((id(target), "namespace"), names.copy, put)

    def swap_out(self) -> None:
        for claim in reversed(self._claims.values()):
            own = claim.own = claim.get()
            if own is not claim.common:
                claim.put(claim.common)
        for claim in self._kept:
            claim.own = claim.get()

    def swap_in(self) -> None:
        for claim in self._kept:
            claim.put(claim.own)
        for claim in self._claims.values():
            if claim.own is not claim.common:
                claim.put(claim.own)

    def release(self) -> None:
        self._kept.clear()
        self.swap_out()
        self._claims.clear()


def _reader(target: object, name: str) -> Callable[[], object]:
    """Looks past inheritance where it can, so that an attribute which was only inherited is deleted again."""
    described = hasattr(getattr(type(target), name, None), "__set__")
    if name == "__dict__" or described or not hasattr(target, "__dict__"):
        return partial(getattr, target, name, _ABSENT)
    return lambda: target.__dict__.get(name, _ABSENT)


def _set(target: object, name: str, value: object) -> None:
    if value is _ABSENT:
        with suppress(AttributeError):
            delattr(target, name)
    else:
        setattr(target, name, value)


class _Here(threading.local):
    locals: RankLocals | None = None


here = _Here()
"""Holds the `RankLocals` of the rank whose thread this is."""
