"""Makes a rank's test the same case of its function as the pytest process's: parameters, marks and id.

An id such as `cfg0` can name another value in another interpreter: the order of a set differs, for one.
"""

from __future__ import annotations

import pickle
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import UsageError
from everyrank._core.system import pickling


@dataclass(frozen=True)
class SentValue:
    pickled: bytes | None
    description: str | None
    """Identifies a value that cannot be pickled among the rank's own."""


# Keys that no parameter can have.
_NAME = "<name>"
_MARK = "<mark>"
_AS_COLLECTED = pytest.StashKey["dict[str, Any]"]()


def send(item: pytest.Function) -> dict[str, SentValue]:
    values = _case(item)
    pickles = {name: _pickled(value) for name, value in values.items()}
    return {
        name: SentValue(data, None if data else _describe(values[name])) for name, data in pickles.items()
    }


def adopt(item: pytest.Function, sent: dict[str, SentValue]) -> None:
    """`item` is any case of the right function."""
    name = pickle.loads(sent[_NAME].pickled or b"")
    cases = [
        other.stash.setdefault(_AS_COLLECTED, _case(other))
        for other in item.session.items
        if isinstance(other, pytest.Function)
        and (other.parent, other.originalname) == (item.parent, item.originalname)
    ]
    if name is not None:
        # The likeliest first: the case with that id, and then the one in that position.
        cases.sort(key=lambda case: [case[_NAME] is None or case[_NAME][at] != name[at] for at in (0, 2)])
    values = {key: _value(key, value, cases) for key, value in sent.items() if key != _NAME}
    marks = [values.pop(key) for key in list(values) if key.startswith(_MARK)]
    pytest_private.set_marks(item, [*_written(item), *marks])
    pytest_private.set_parameters(item, values)
    if name is not None:
        pytest_private.set_case_name(item, *name)


def _case(item: pytest.Function) -> dict[str, Any]:
    written = _written(item)
    marks = [mark for mark in item.own_markers if not any(mark is other for other in written)]
    numbered = {f"{_MARK}{mark.name}#{at}": mark for at, mark in enumerate(marks)}
    return {**pytest_private.parameters(item), **numbered, _NAME: pytest_private.case_name(item)}


def _written(item: pytest.Function) -> list[pytest.Mark]:
    """The function's decorators, which every case has. The other marks come from a parameter or a hook."""
    marks = getattr(getattr(getattr(item.parent, "obj", None), item.originalname, None), "pytestmark", [])
    decorators = [getattr(mark, "mark", mark) for mark in (marks if isinstance(marks, list) else [marks])]
    return [mark for mark in item.own_markers if any(mark is other for other in decorators)]


def _value(key: str, sent: SentValue, cases: list[dict[str, Any]]) -> Any:
    """Prefers an equal value that this process collected, since the test may compare it with `is`."""
    own = [case[key] for case in cases if key in case]
    if sent.pickled is not None:
        return own[0] if own and _pickled(own[0]) == sent.pickled else pickle.loads(sent.pickled)
    for value in own:
        if _describe(value) == sent.description:
            return value
    what = f"parameter {key!r}"
    if key.startswith(_MARK):
        what = f"mark {key.removeprefix(_MARK).partition('#')[0]!r}"
    raise UsageError(
        f"The {what} is not the same in this rank as in the pytest process, "
        "and it cannot be pickled to be sent. Give the parameters a fixed order, with sorted()."
    )


def _pickled(value: object) -> bytes | None:
    with suppress(Exception):
        return pickling.dumps(value)
    return None


def _describe(value: object, depth: int = 6) -> str:
    """A text that is the same in every interpreter for values with the same structure."""
    if depth and isinstance(value, dict):
        parts = sorted(f"{_describe(k, depth - 1)}: {_describe(v, depth - 1)}" for k, v in value.items())
    elif depth and isinstance(value, set | frozenset):
        parts = sorted(_describe(member, depth - 1) for member in value)
    elif depth and isinstance(value, list | tuple):
        parts = [_describe(member, depth - 1) for member in value]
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
            parts.append(_describe([fields, *inner], depth - 1))
    return f"{type(value).__qualname__}({', '.join(parts)})"
