"""Fixtures that run in the pytest process, and whose values the ranks receive."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any

import pytest

from everyrank._core.compat import pytest_private
from everyrank._core.model.errors import UsageError
from everyrank._core.system import pickling
from everyrank._front.api.once import is_once

_ALSO_ALLOWED = ("request", "tmp_path", "tmp_path_factory")


def _is_tmp_path(definition: Any) -> bool:
    return bool(definition.argname == "tmp_path" and pytest_private.is_builtin_fixture(definition))


def used_by(item: pytest.Function) -> bool:
    definitions = (pytest_private.fixture_definition(item, name) for name in item.fixturenames)
    return any(definition and is_once(definition.func) for definition in definitions)


def set_up(item: pytest.Function) -> dict[str, bytes]:
    """In the pytest process: runs the item's `once` fixtures and its `tmp_path`, and pickles their values."""
    __tracebackhide__ = True
    definitions = {name: pytest_private.fixture_definition(item, name) for name in item.fixturenames}
    ours = {
        name: one for name, one in definitions.items() if one and (is_once(one.func) or _is_tmp_path(one))
    }
    for name, definition in ours.items():
        for needed in definition.argnames:
            other = definitions.get(needed)
            built_in = needed in _ALSO_ALLOWED and (other is None or pytest_private.is_builtin_fixture(other))
            # A name that does not exist is for pytest to report.
            if not built_in and other is not None and (needed not in ours or needed == name):
                raise UsageError(
                    f"The `once` fixture {name!r} uses {needed!r}, which runs in the ranks. "
                    f"It may use only other `once` fixtures, {', '.join(_ALSO_ALLOWED)}. "
                    f"Put @everyrank.once on {needed!r}, or do without."
                )
    values = {}
    for name in ours:
        value = pytest_private.fixture_value(item, name)
        try:
            values[name] = pickling.dumps(value)
        except Exception as error:
            raise UsageError(
                f"The value of the `once` fixture {name!r} cannot be sent to the ranks: {error}. "
                "Return something plain that leads to it, such as a path or an address."
            ) from None
    return values


def substitute(definition: Any, values: dict[str, bytes], spare_folder: Path | None) -> None:
    """In a rank, just before a fixture is set up: makes one that has already run return its value."""
    original = definition.__dict__.setdefault("_everyrank_function", definition.func)
    definition.func = original
    name = definition.argname
    if name in values and (is_once(original) or _is_tmp_path(definition)):
        definition.func = lambda *_, **__: pickle.loads(values[name])
    elif _is_tmp_path(definition) and spare_folder is not None:
        # Asked for by `request.getfixturevalue`, which the pytest process could not foresee.
        os.makedirs(spare_folder, exist_ok=True)
        definition.func = lambda *_, **__: spare_folder
    elif is_once(original):

        def refuse(*_: object, **__: object) -> None:
            __tracebackhide__ = True
            raise UsageError(
                f"The `once` fixture {name!r} has to run before the ranks start, "
                "so it cannot be looked up in one, or be overridden and then used. "
                f'Name it as an argument, or in @pytest.mark.usefixtures("{name}").'
            )

        definition.func = refuse
