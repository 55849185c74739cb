"""`record`, and the part of `assert_size_invariant` that runs in the ranks."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from everyrank._core.model.errors import UsageError
from everyrank._rank.assertions.in_rank import own_calls, require_rank
from everyrank._rank.assertions.leaves import Leaf, flatten
from everyrank._rank.worker import link
from everyrank._rank.worker.world import World


@dataclass(frozen=True)
class Entry:
    name: str | None
    """None for what the function returned."""
    step: int
    """How often this name had been recorded before."""
    leaves: dict[str, Leaf]
    line: str = ""
    rank: int = 0


class Receiver(Protocol):
    def add(self, world: World, name: str | None, value: object, line: str = "") -> None: ...


@dataclass
class _Log:
    entries: list[Entry] = field(default_factory=list)
    steps: Counter[str | None] = field(default_factory=Counter)

    def add(self, world: World, name: str | None, value: object, line: str = "") -> None:
        with own_calls():
            leaves = flatten(value, name or "result", whole=True)
        # No rank knows which names the lower ones record, and asking would add calls to the program.
        if name is not None or world.rank == 0:
            copies = {leaf.path: leaf.copied() for leaf in leaves}
            self.entries.append(Entry(name, self.steps[name], copies, line, world.rank))
            self.steps[name] += 1


# By link, since the ranks may be threads of one process and a rank may record from any thread of its own.
_logs: dict[link.Link | None, Receiver] = {}


@contextmanager
def handing_to(receiver: Receiver) -> Iterator[None]:
    """What this rank records in the block goes to `receiver`."""
    own = link.current
    _logs[own] = receiver
    try:
        yield
    finally:
        del _logs[own]


def record(name: str, value: object) -> None:
    """Hands `assert_size_invariant` or `assert_parity` a value that must not depend on the number of ranks.

    That of the lowest rank that records the name is compared. DTensors are put together first, so every
    rank must record those.
    """
    __tracebackhide__ = True
    if not isinstance(name, str) or not name:
        raise UsageError(f'record() takes a name and then a value, as in record("loss", loss), not {name!r}.')
    if link.current not in _logs:
        raise UsageError(
            "record() works only in a function that assert_size_invariant() or assert_parity() runs: "
            "nothing else would compare the value."
        )
    frame = inspect.currentframe()
    caller = frame.f_back if frame else None
    line = f"{caller.f_code.co_filename}:{caller.f_lineno} in {caller.f_code.co_name}" if caller else ""
    _logs[link.current].add(require_rank("record"), name, value, line)


def recorded(
    world: World, fn: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Entry]:
    """Runs `fn` in a rank."""
    with handing_to(log := _Log()):
        result = fn(world, *args, **kwargs)
        if inspect.iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
    log.add(world, None, result)
    return log.entries
