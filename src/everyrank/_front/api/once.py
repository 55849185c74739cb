"""`@everyrank.once`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from everyrank._core.model.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

_FLAG = "_everyrank_once"


def once(function: F) -> F:
    """Makes a fixture run only in the pytest process, once for its scope, and sends its value to the ranks.

    It goes below ``@pytest.fixture``.
    """
    if not inspect.isfunction(function) or hasattr(function, "_pytestfixturefunction"):
        raise UsageError("Put @everyrank.once directly on the function, below @pytest.fixture.")
    setattr(function, _FLAG, True)
    return function


def is_once(function: object) -> bool:
    return getattr(function, _FLAG, False) is True
