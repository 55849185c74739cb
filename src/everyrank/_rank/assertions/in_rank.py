"""What every assertion needs of the rank that it runs in."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from everyrank._core.model.errors import UsageError
from everyrank._rank.worker import world

_thread = threading.local()


def require_rank(name: str) -> world.World:
    __tracebackhide__ = True
    if world.joined is None:
        raise UsageError(
            f"{name}() works only inside a rank. "
            "Mark the test with @pytest.mark.ranks(2), or call the code through everyrank.run()."
        )
    return world.joined


@contextmanager
def own_calls() -> Iterator[None]:
    """The collectives in this block are ours, so `collectives()` leaves them out."""
    before, _thread.own = in_own_call(), True
    try:
        yield
    finally:
        _thread.own = before


def in_own_call() -> bool:
    return getattr(_thread, "own", False)
