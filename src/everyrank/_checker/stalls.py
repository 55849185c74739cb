"""Follows who waits for whom, across groups and sends, to the ranks that can never go on."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable
from typing import NamedTuple

from everyrank._checker.calls import POINT_TO_POINT, Group
from everyrank._checker.matching import Matcher
from everyrank._checker.state import Meeting, Op, Wait


class Doubt(enum.IntEnum):
    """How much must be assumed to say that a wait cannot end."""

    NONE = 0
    """No backend could end it: data that it needs has not been offered."""
    ALGORITHM = 1
    """It waits for members that a backend may or may not involve, such as a broadcast's other receivers."""
    TIMEOUT = 2
    """It will end by raising, which the test may expect."""


class Need(NamedTuple):
    op: Op
    ranks: frozenset[int]
    """Those that have not made the matching call. Empty for a call that clashed, which nobody can mend."""
    any_one: bool = False
    """One of them would do."""


Stall = dict[int, Need]
"""What each stuck rank waits for, counting only the ranks that will never come."""


class Needs:
    """Works out what calls wait for, as of one moment."""

    def __init__(self, matcher: Matcher, doubt: Doubt):
        self._matcher = matcher
        self._doubt = doubt
        self._absent: dict[Meeting, frozenset[int]] = {}

    def of_wait(self, wait: Wait) -> list[Need]:
        if wait.timed and self._doubt < Doubt.TIMEOUT:
            return []
        lanes = self._matcher.lanes
        sound = (op for op in wait.ops if op.call.group not in lanes or not lanes[op.call.group].shaken)
        return [need for op in sound if (need := self.of_op(op))]

    def of_op(self, op: Op) -> Need | None:
        call = op.call
        if not self._matcher.trusts(call.group):
            return None
        if call.op == "new_group":
            need = self._of_birth(op)
        elif call.op in POINT_TO_POINT:
            need = self._of_message(op)
        else:
            need = self._of_collective(op)
        if need and self._doubt < Doubt.TIMEOUT and self._may_raise(call.group, need.ranks):
            return None
        return need

    def _of_birth(self, op: Op) -> Need | None:
        birth, members = self._matcher.births.of(op), op.call.group.members
        if birth is None or op.rank not in members:
            return None
        if op.call.group.backend != "gloo" and self._doubt < Doubt.ALGORITHM:
            return None
        absent = frozenset(members) - birth.lists[members]
        return Need(op, absent) if absent else None

    def _of_message(self, op: Op) -> Need | None:
        # Only gloo is known to hold every send back until the receiver asks for it.
        if op.call.op == "send" and op.call.group.backend != "gloo" and self._doubt < Doubt.ALGORITHM:
            return None
        ranks = self._matcher.mail.awaited_from(op)
        return Need(op, frozenset(ranks), any_one=True) if ranks else None

    def _of_collective(self, op: Op) -> Need | None:
        meeting, call = op.meeting, op.call
        if meeting is None or meeting.index >= meeting.lane.limit:
            return None
        if meeting.clash == "operation" or (meeting.clash and self._doubt >= Doubt.ALGORITHM):
            return Need(op, frozenset())
        if meeting not in self._absent:
            self._absent[meeting] = frozenset(call.group.members).difference(meeting.ops)
        absent = self._absent[meeting]
        if not absent:
            return None
        if self._doubt >= Doubt.ALGORITHM:
            return Need(op, absent)
        if not (all(call.counts) and all(call.receives)):
            return None
        gathers = call.op in ("gather", "reduce", "monitored_barrier")
        if call.peer is None or (gathers and call.peer == op.rank):
            return Need(op, absent)
        if call.peer in absent and not gathers:
            return Need(op, frozenset({call.peer}))
        if len(meeting.ops) == 1 and call.group.backend == "gloo":
            return Need(op, absent, any_one=True)
        return None

    def _may_raise(self, group: Group, awaited: Iterable[int]) -> bool:
        """A peer that destroyed the group closes its connections, and a test may be about just that."""
        states = (self._matcher.ranks[rank] for rank in awaited)
        return any((state.finished and state.lingering) or state.has_left(group) for state in states)


def find_stall(matcher: Matcher, waiting: Collection[int], doubt: Doubt) -> Stall:
    """The ranks of `waiting` that can never go on, if none of them has a thread that we do not know of.

    Every other rank is taken to be running, and so able to make any call, unless it has finished.
    """
    if matcher.blind or matcher.failures:
        return {}
    needs = Needs(matcher, doubt)
    threads = {
        rank: [needs.of_wait(wait) for wait in state.waits.values()]
        for rank in waiting
        if not (state := matcher.ranks[rank]).finished and any(thread >= 0 for thread in state.waits)
    }
    gone = {rank for rank, state in enumerate(matcher.ranks) if state.finished} | set(threads)

    def unmet(thread: list[Need]) -> Need | None:
        for need in thread:
            if not need.ranks or (need.ranks <= gone if need.any_one else not need.ranks.isdisjoint(gone)):
                return need
        return None

    order, freed = sorted(threads), True
    while freed:
        freed = False
        for rank in order:
            if not all(unmet(thread) for thread in threads[rank]):
                gone.remove(rank)
                freed = True
        # Turning round frees a pipeline in two sweeps, whichever way it flows.
        order = [rank for rank in reversed(order) if rank in gone]

    stall = {}
    for rank in sorted(order):
        need = next(filter(None, map(unmet, threads[rank])))
        stall[rank] = need._replace(ranks=need.ranks & gone)
    return stall
