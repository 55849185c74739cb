"""Makes a rank's parameters those of the pytest process.

An id such as `cfg0` can name another value in another interpreter: the order of a set differs, for one.
"""

from __future__ import annotations

import pickle
import re
from contextlib import suppress
from dataclasses import dataclass

import pytest

from everyrank._frontends.pytest import private
from everyrank._model.errors import UsageError
from everyrank._rank import pickling


@dataclass(frozen=True)
class Sent:
    pickled: bytes | None
    likeness: str | None
    """Stands for a value that cannot be pickled."""


def send(item: pytest.Function) -> dict[str, Sent]:
    values = private.parameters(item)
    pickles = {name: _pickled(value) for name, value in values.items()}
    return {name: Sent(data, None if data else _likeness(values[name])) for name, data in pickles.items()}


def adopt(item: pytest.Function, sent: dict[str, Sent]) -> None:
    own = private.parameters(item)
    replaced = {}
    for name, value in sent.items():
        if value.pickled is None:
            if name not in own or _likeness(own[name]) != value.likeness:
                raise UsageError(
                    f"The parameter {name!r} is not the same in this rank as in the pytest process, "
                    "and it cannot be pickled to be sent. Give the parameters a fixed order, with sorted()."
                )
        # An equal value of our own is the better one: the test may compare it with `is`.
        elif name not in own or _pickled(own[name]) != value.pickled:
            replaced[name] = pickle.loads(value.pickled)
    private.set_parameters(item, replaced)


def _pickled(value: object) -> bytes | None:
    with suppress(Exception):
        return pickling.dumps(value)
    return None


def _likeness(value: object, depth: int = 6) -> str:
    """The same in every interpreter for values that are built alike."""
    if depth and isinstance(value, dict):
        parts = sorted(f"{_likeness(k, depth - 1)}: {_likeness(v, depth - 1)}" for k, v in value.items())
    elif depth and isinstance(value, set | frozenset):
        parts = sorted(_likeness(member, depth - 1) for member in value)
    elif depth and isinstance(value, list | tuple):
        parts = [_likeness(member, depth - 1) for member in value]
    else:
        parts = [re.sub(r"0x[0-9a-fA-F]+", "", repr(value))]
        inner = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        inner += [
            getattr(value, "__defaults__", None),
            getattr(getattr(value, "__code__", None), "co_firstlineno", 0),
        ]
        if (
            depth
            and not isinstance(value, type)
            and isinstance(fields := getattr(value, "__dict__", None), dict)
        ):
            parts.append(_likeness([fields, *inner], depth - 1))
    return f"{type(value).__qualname__}({', '.join(parts)})"
