"""`collectives`: the calls that a block of code makes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from everyrank._core.model.errors import UsageError
from everyrank._rank import tap
from everyrank._rank.assertions.in_rank import in_own_call, require_rank
from everyrank._rules.checker import phrases
from everyrank._rules.checker.calls import Call


@dataclass(frozen=True)
class Collective:
    """One collective, send or receive of this rank, as `collectives` lists it."""

    op: str
    """The operation, such as ``all_gather``, whichever form of it was called."""
    group: tuple[int, ...]
    """The group's members, by their ranks in the world."""
    bytes: int
    """The size of this rank's own piece."""
    where: str
    """The line that made the call."""


@contextmanager
def collectives() -> Iterator[list[Collective]]:
    """Gives a list that grows by each collective, send and receive that this rank starts in the block."""
    __tracebackhide__ = True
    require_rank("collectives")
    calls: list[Collective] = []

    def hear(call: Call) -> None:
        if not in_own_call():
            calls.append(Collective(call.op, call.group.members, call.nbytes, phrases.place(call.site)))

    with tap.listen(hear) as listening:
        if not listening:
            reason = tap.install() or "no test is running in this process"
            raise UsageError(f"collectives() would miss every call here: {reason}.")
        yield calls
