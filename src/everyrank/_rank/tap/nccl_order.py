"""NCCL runs the calls of a communicator in order, so a wait for one is a wait for all that came before it."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Protocol

from everyrank._rules.checker.calls import POINT_TO_POINT, Call

_MOST_UNCOVERED = 4096


class Coverable(Protocol):
    number: int

    def covered(self) -> None: ...


def communicator_of(call: Call) -> Hashable:
    """None unless the backend is like NCCL. A pair of ranks has its own for sends that are not batched."""
    if not call.group.nccl_like:
        return None
    own = call.op in POINT_TO_POINT and call.site.api != "batch_isend_irecv"
    return call.group, call.peer if own else None


class NcclOrder:
    def __init__(self, release: Callable[[int, bool], None]) -> None:
        """`release` gets each call whose handle was dropped, and whether a later wait has covered it."""
        self._release = release
        self._queues: dict[Hashable, deque[tuple[int, weakref.ref[Coverable]]]] = {}
        self._dropped: dict[int, bool] = {}
        """For each call in the queues."""

    def add(self, communicator: Hashable, pending: Coverable) -> None:
        queue = self._queues.setdefault(communicator, deque())
        queue.append((pending.number, weakref.ref(pending)))
        self._dropped[pending.number] = False
        if len(queue) > _MOST_UNCOVERED:
            self._settle(queue.popleft()[0], covered=False)

    def may_yet_cover(self, number: int) -> bool:
        """Takes a call whose handle has been dropped. If so, `release` will get it."""
        if found := number in self._dropped:
            self._dropped[number] = True
        return found

    def cover(self, communicator: Hashable, last: int) -> None:
        queue = self._queues.get(communicator)
        while queue and queue[0][0] <= last:
            number, reference = queue.popleft()
            if (pending := reference()) is not None:
                pending.covered()
            self._settle(number, covered=True)

    def cover_all(self) -> None:
        for communicator, queue in list(self._queues.items()):
            self.cover(communicator, queue[-1][0] if queue else 0)

    def close(self) -> None:
        self._queues.clear()
        for number in list(self._dropped):
            self._settle(number, covered=False)

    def _settle(self, number: int, *, covered: bool) -> None:
        if self._dropped.pop(number, False):
            self._release(number, covered)
