"""Follows who waits for whom, across groups and sends, to the ranks that can never go on."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from everyrank._rules.checker import compare
from everyrank._rules.checker.calls import POINT_TO_POINT, Group
from everyrank._rules.checker.matching import Matcher
from everyrank._rules.checker.state import Meeting, Op, Wait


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
    """Those that have not made the matching call. Empty for a mismatched call, which can never end."""
    any_one: bool = False
    """One of them would do."""


Stall = dict[int, Need]
"""What each stuck rank waits for, counting only the ranks that will never come."""


class NeedFinder:
    """Works out what calls wait for, from the matcher's present state."""

    def __init__(self, matcher: Matcher, doubt: Doubt):
        self._matcher = matcher
        self._doubt = doubt
        self._absent: dict[Meeting, frozenset[int]] = {}

    def of_wait(self, wait: Wait) -> list[Need]:
        if wait.timed and self._doubt < Doubt.TIMEOUT:
            return []
        orders = self._matcher.orders
        sound = (op for op in wait.ops if op.call.group not in orders or not orders[op.call.group].errored)
        return [need for op in sound if (need := self.of_op(op))]

    def of_op(self, op: Op) -> Need | None:
        call = op.call
        if not self._matcher.trusts(call.group):
            return None
        if not op.accepted:
            need = self._of_operator(op)
        elif call.op == "new_group":
            need = self._of_new_group(op)
        elif call.op in POINT_TO_POINT:
            need = self._of_message(op)
        else:
            need = self._of_collective(op)
        if need and self._doubt < Doubt.TIMEOUT and self._may_raise(call.group, need.ranks):
            return None
        return need

    def _of_operator(self, op: Op) -> Need | None:
        """NCCL waits inside the operator: in a barrier, and in each call that has to connect to its peers.

        Connecting is slow, and any call on the group may be a peer's part in it.
        """
        call, matcher = op.call, self._matcher
        device = matcher.ranks[op.rank].device
        if op in device.unstarted:
            return None
        if communicator := device.connecting.get(op):
            count = device.connections[communicator]
            late = (r for r in communicator[1] if matcher.ranks[r].device.connections[communicator] < count)
            return Need(op, absent) if (absent := frozenset(late)) else None
        if not call.blocks and call.group.backend == "gloo":
            return None
        if self._doubt < Doubt.ALGORITHM and not (call.blocks and call.op == "barrier"):
            return None
        inside = self._inside.get(call.group, {})
        if call.op in POINT_TO_POINT:
            connecting = call.peer in inside and not (call.blocks and call.op == "recv")
            if call.peer is None or connecting or matcher.messages.has_partner(op):
                return None
            return Need(op, frozenset({call.peer}))
        order = matcher.order(call.group)
        index = order.made.get(op.rank, 0)
        if index >= order.limit:
            return None
        met = dict(order.meetings[index].ops) if index in order.meetings else {}
        for rank, other in inside.items():
            if other.call.op not in POINT_TO_POINT and order.made.get(rank, 0) == index:
                met[rank] = other
        if any(compare.is_error(compare.collectives(call, other.call)) for other in met.values()):
            return Need(op, frozenset())
        absent = frozenset(call.group.members).difference(met, inside)
        return Need(op, absent) if absent else None

    @cached_property
    def _inside(self) -> dict[Group, dict[int, Op]]:
        """The calls that are inside their operators, by group and rank."""
        inside: dict[Group, dict[int, Op]] = {}
        for state in self._matcher.ranks:
            for op in state.in_backend():
                inside.setdefault(op.call.group, {})[op.rank] = op
        return inside

    def _of_new_group(self, op: Op) -> Need | None:
        if op.call.group.backend != "gloo" and self._doubt < Doubt.ALGORITHM:
            return None
        absent = self._matcher.creations.awaited_from(op)
        return Need(op, absent) if absent else None

    def _of_message(self, op: Op) -> Need | None:
        # Only gloo and the virtual GPUs are known to hold every send back until the receiver asks for it.
        holds_back = op.call.group.backend == "gloo" or self._matcher.ranks[op.rank].device.holds(op)
        if op.call.op == "send" and not holds_back and self._doubt < Doubt.ALGORITHM:
            return None
        ranks = self._matcher.messages.awaited_from(op)
        return Need(op, frozenset(ranks), any_one=True) if ranks else None

    def _of_collective(self, op: Op) -> Need | None:
        meeting, call = op.meeting, op.call
        if meeting is None or meeting.index >= meeting.order.limit:
            return None
        if meeting.mismatch == "operation" or (meeting.mismatch and self._doubt >= Doubt.ALGORITHM):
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
        return any(
            (state.finished and state.may_still_call) or (state.has_left(group) and not group.nccl_like)
            for state in states
        )


def find_stall(matcher: Matcher, waiting: Collection[int], doubt: Doubt) -> Stall:
    """The ranks of `waiting` that can never go on, if none of them has a thread that we do not know of.

    Every other rank is taken to be running, and so able to make any call, unless it has finished.
    """
    if matcher.blind or matcher.failures:
        return {}
    needs = NeedFinder(matcher, doubt)
    threads = {}
    for rank in waiting:
        state = matcher.ranks[rank]
        inside = [Wait([op], op.timed, "") for op in state.in_backend()]
        if not state.finished and (inside or any(thread >= 0 for thread in state.waits)):
            threads[rank] = [needs.of_wait(wait) for wait in (*state.waits.values(), *inside)]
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
        # Reversing the direction frees a pipeline in two sweeps, whichever way it flows.
        order = [rank for rank in reversed(order) if rank in gone]

    stall = {}
    for rank in sorted(order):
        need = next(filter(None, map(unmet, threads[rank])))
        stall[rank] = need._replace(ranks=need.ranks & gone)
    return stall


def unanswered(matcher: Matcher) -> Iterator[Stall]:
    """Calls that a finished rank never answered, and that nobody is seen to wait for.

    NCCL's waits return at once and leave the waiting to the device, and MPI's small sends need no receiver.
    """
    finished = {
        rank for rank, state in enumerate(matcher.ranks) if state.finished and not state.may_still_call
    }
    if finished and not matcher.failures:
        yield from _unanswered_collectives(matcher, finished)
        yield from _unanswered_messages(matcher, finished)


def _unanswered_collectives(matcher: Matcher, finished: set[int]) -> Iterator[Stall]:
    for group, order in matcher.orders.items():
        if not order.meetings or order.errored or not matcher.trusts(group):
            continue
        absent = finished.intersection(group.members)
        index = min((order.made.get(rank, 0) for rank in absent), default=-1)
        meeting = order.meetings.get(index)
        if meeting is None or meeting.mismatch or index >= order.limit:
            continue
        # gloo goes on working after a group is destroyed, but the tap no longer knows its members.
        if group.backend == "gloo" and any(matcher.ranks[rank].has_left(group) for rank in absent):
            continue
        if any(map(_was_left_to_the_backend, meeting.ops.values())):
            yield {
                op.rank: Need(op, frozenset(absent.difference(meeting.ops))) for op in meeting.ops.values()
            }


def _unanswered_messages(matcher: Matcher, finished: set[int]) -> Iterator[Stall]:
    # On gloo, a message that ended had a partner, whether or not we saw it.
    ops = [op for op in matcher.messages.unpaired() if op.call.group.backend != "gloo"]
    # Two ends that differ only in their tags, and ended all the same, were paired by their order.
    ended = {(op.call.group, op.rank, op.call.peer, op.call.op) for op in ops if op.ended is not None}
    for op in ops:
        group, peer, partner = op.call.group, op.call.peer, "recv" if op.call.op == "send" else "send"
        if (
            peer in finished
            and _was_left_to_the_backend(op)
            and (group, peer, op.rank, partner) not in ended
            and matcher.trusts(group)
            and not matcher.order(group).errored
            and (awaited := matcher.messages.awaited_from(op))
        ):
            yield {op.rank: Need(op, frozenset(awaited))}


def _was_left_to_the_backend(op: Op) -> bool:
    """A call without data may have been skipped."""
    over = op.ended is not None or (op.released and op.call.group.nccl_like)
    return over and all(op.call.counts + op.call.sends)
