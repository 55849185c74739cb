"""Finds the tensors in a nest of containers."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_DEEPEST = 8
"""A container may hold itself."""


def tensors_in(
    value: object, path: str = "", *, width: int | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each with a path such as ``output.logits.0``, among the first `width` items of each container.

    Containers are read through the built-in types, since a method of the user's may draw random numbers.
    """
    return _visit(value, path, width, _DEEPEST)


def _visit(value: Any, path: str, width: int | None, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if issubclass(type(value), torch.Tensor):
        yield path, value
    elif depth:
        for key, item in itertools.islice(_items(value), width):
            if type(item) not in (int, float, str):
                label = key if type(key) in (int, str) else type(key).__name__
                yield from _visit(item, f"{path}.{label}", width, depth - 1)


def _items(value: Any) -> Iterable[tuple[object, object]]:
    kind = type(value)
    if issubclass(kind, PackedSequence):
        # The rest describes the batch, and holds no samples.
        return [("data", value.data)]
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, list):
        return enumerate(list.__iter__(value))
    if issubclass(kind, tuple):
        return enumerate(tuple.__iter__(value))
    if dataclasses.is_dataclass(kind):
        return ((field.name, attribute(value, field.name)) for field in dataclasses.fields(kind))
    if issubclass(kind, Mapping):
        # Such as a UserDict, which keeps its items in a dict of its own.
        held = (attribute(value, "__dict__") or {}).values()
        return (pair for inner in held if issubclass(type(inner), dict) for pair in dict.items(inner))
    return ()


def attribute(holder: object, name: str) -> Any:
    """None if it has none. `getattr` would run the code of a proxy or a lazy object."""
    try:
        return object.__getattribute__(holder, name)
    except AttributeError:
        return None


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def awaited(value: Any) -> Any:
    """A functional collective's result waits when it is first used. This uses it."""
    return value.wait() if hasattr(type(value), "trigger_wait") else value
