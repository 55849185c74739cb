"""Takes each rank's events, in that rank's order, and matches the calls.

How the ranks' streams interleave makes no difference to what is found.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from everyrank._core.model.findings import Finding
from everyrank._core.model.observed import Observed
from everyrank._rules.checker import compare
from everyrank._rules.checker.calls import (
    GATE,
    IMAGINARY,
    PATIENCE,
    POINT_TO_POINT,
    UNCHECKED,
    Call,
    Group,
    share,
)
from everyrank._rules.checker.group_creation import Creation, Creations
from everyrank._rules.checker.point_to_point import Messages
from everyrank._rules.checker.state import Facts, GroupOrder, Meeting, Op, RankState, Wait


class Mismatch(NamedTuple):
    """Calls that met and differ."""

    aspects: list[str]
    ops: dict[int, Op]
    """By rank. Members that make the call later are added."""
    meeting: Meeting | None


class Matcher:
    def __init__(self, size: int, *, history: int = 3):
        self.size = size
        self.ranks = [RankState(deque(maxlen=history)) for _ in range(size)]
        self.orders: dict[Group, GroupOrder] = {}
        self.messages = Messages()
        self.creations = Creations(size)
        self.failures: list[int] = []
        """The ranks that failed, earliest first."""
        self.blind = ""
        """Why some rank's record is incomplete, if it is. Nothing can be concluded then."""
        self.unchecked: Call | None = None
        """The first call between processes that may not be our ranks."""
        self.divergences: list[Meeting] = []
        """Where the members' lines first differed, and where they last began to."""
        self.mismatches: list[Mismatch] = []
        self.differing_creations: list[Creation] = []
        self.flags: list[tuple[str, Op]] = []
        """What ranks found out by themselves, with its code."""
        self.found_by_ranks: list[Finding] = []
        self.observations: list[list[object]] = [[] for _ in range(size)]
        """Of each rank's training and files, for the rules of advice."""
        self._joined: dict[int, set[int]] = {}
        self.absent: frozenset[int] = frozenset()
        """Ranks that are stood in for. They tell nothing, and so count as running for ever."""
        self._foreign_epochs = {UNCHECKED}
        self._seen: set[object] = set()

    def trusts(self, group: Group) -> bool:
        """Whether the group's members are known to be our ranks."""
        return group.epoch == GATE or len(self._joined.get(group.epoch, ())) == self.size

    def order(self, group: Group) -> GroupOrder:
        return self.orders.get(group) or self.orders.setdefault(group, GroupOrder(group))

    def joined(self, rank: int, epoch: int, as_rank: int, size: int) -> None:
        """The rank has made a default group, which need not be the world that we started."""
        if (as_rank, size) == (rank, self.size):
            self._joined.setdefault(epoch, set(self.absent)).add(rank)
        else:
            self._foreign_epochs.add(epoch)

    def left(self, rank: int, epoch: int, name: str | None) -> None:
        """The rank has destroyed one group, or all."""
        self.ranks[rank].destroyed.add((epoch, name))

    def issued(self, rank: int, number: int, call: Call, time: float = 0.0) -> None:
        """The rank is about to hand a call to the backend, which may refuse it or abort the process."""
        state = self.ranks[rank]
        if state.silenced:
            return
        if state.errored and call.site.handling:
            # Cleaning up after a lost connection is no part of the program that the other ranks are running.
            self._stop_matching(rank, call.group)
        op = state.ops[number] = Op(rank, call, time, state.facts)
        state.recent.append(op)
        state.raised = ()

    def accepted(self, rank: int, number: int) -> None:
        state = self.ranks[rank]
        op = state.ops.get(number) or state.device.calls.get(number)
        if op is None or op.accepted or op in state.device.unstarted:
            return
        op.accepted = True
        call = op.call
        if call.misfilled:
            self.flagged(rank, number, "strided-tensor")
        kind, group, order = call.op, call.group, state.order
        if group.epoch in self._foreign_epochs:
            if len(group.members) > 1 and group.backend not in IMAGINARY:
                self.unchecked = self.unchecked or call
            return
        if kind == "new_group":
            creation = self.creations.enter(op)
            if creation is not None and len(creation.lists) > 1 and creation not in self.differing_creations:
                self.differing_creations.append(creation)
            return
        if group.epoch != GATE:
            state.calls += 1
            state.nbytes += call.nbytes
        if order is None or order.group is not group:
            order = state.order = self.order(group)
        if rank in order.errored:
            return
        if kind in POINT_TO_POINT:
            self._paired(self.messages.add(op))
        else:
            self._meet(order, op)

    def accept_all(self, rank: int) -> None:
        """The rank's operators will never return, so they cannot refuse their calls any more."""
        for number in list(self.ranks[rank].ops):
            self.accepted(rank, number)

    def refused(self, rank: int, number: int, cut_off: bool = False, time: float = 0.0) -> None:
        """The call raised before the backend took it, so it has no place in the order."""
        state = self.ranks[rank]
        if op := state.ops.pop(number, None):
            op.raised, op.cut_off, op.ended = True, cut_off, time
            state.raised = (op,)
            state.errored = state.errored or cut_off

    def waits(
        self, rank: int, thread: int, numbers: Iterable[int], timeout: float | None, frame: str
    ) -> None:
        state = self.ranks[rank]
        ops, timed = [], False
        for number in numbers:
            if op := state.ops.get(number) or state.device.calls.get(number):
                ops.append(op)
                if op.timed or (timeout is not None and timeout < PATIENCE):
                    timed = op.timed = True
        state.waits[thread] = Wait(ops, timed, frame)

    def resumed(self, rank: int, thread: int) -> None:
        self.ranks[rank].waits.pop(thread, None)

    def completed(self, rank: int, number: int, sender: int | None = None, time: float = 0.0) -> None:
        if op := self.ranks[rank].ops.pop(number, None):
            op.ended = time
            if not op.paired:
                self._paired(self.messages.resolve(op, sender))

    def broke(self, rank: int, numbers: Iterable[int], time: float = 0.0) -> None:
        """A wait for these calls raised."""
        state = self.ranks[rank]
        state.errored = True
        found = [(state.ops.pop(number, None), state.device.calls.pop(number, None)) for number in numbers]
        state.raised = tuple(op for held, queued in found if (op := held or queued))
        for op in state.raised:
            op.raised, op.ended = True, time
            self._stop_matching(rank, op.call.group)

    def released(self, rank: int, number: int) -> None:
        """No wait for this call will be seen."""
        if op := self.ranks[rank].ops.pop(number, None):
            op.released = True
            if not op.paired:
                self.messages.resolve(op, None)

    def flagged(self, rank: int, number: int, code: str) -> None:
        state = self.ranks[rank]
        op = state.ops.get(number)
        # An exception drops the handles that the rank was about to wait for.
        if code == "never-awaited" and (state.errored or state.interrupted):
            return
        if op is not None and not state.silenced and self._is_new((code, rank, op.call.site.lines[:1])):
            self.flags.append((code, op))

    def found(self, rank: int, finding: Finding, key: object) -> None:
        """Findings with one `key` are one mistake."""
        if not self.ranks[rank].silenced and self._is_new(("found", key)):
            self.found_by_ranks.append(replace(finding, ranks=(rank,)))

    def connecting(self, rank: int, number: int, places: Sequence[int], pair: bool) -> None:
        """This and the next four come from virtual GPUs alone."""
        state = self.ranks[rank]
        if (op := state.ops.get(number)) and not op.accepted:
            group = op.call.group
            communicator = group, frozenset(group.members[place] for place in places), pair
            state.device.connecting[op] = communicator
            state.device.connections[communicator] += 1

    def enqueued(self, rank: int, number: int, pair: bool) -> None:
        state = self.ranks[rank]
        if (op := state.ops.get(number)) and not op.accepted:
            op.own_channel = pair
            state.device.connecting.pop(op, None)
            state.device.calls[number] = op
            state.device.unstarted.add(op)

    def started(self, rank: int, numbers: Sequence[int]) -> None:
        device = self.ranks[rank].device
        for number in numbers:
            device.unstarted.discard(device.calls.get(number))
            self.accepted(rank, number)
        # Its end starts the calls behind it, whatever the host does, so it is as good as a thread that waits.
        self.waits(rank, -numbers[0], numbers, None, "")

    def ran(self, rank: int, numbers: Sequence[int], failed: bool) -> None:
        """A call that has failed is kept until the host learns of that."""
        self.resumed(rank, -numbers[0])
        for number in () if failed else numbers:
            self.ranks[rank].device.calls.pop(number, None)

    def host_waits(
        self, rank: int, thread: int, numbers: Sequence[int], timeout: float | None, frame: str, line: str
    ) -> None:
        self.waits(rank, thread, numbers, timeout, frame)
        self.ranks[rank].waits[thread].line = line

    def observed(self, rank: int, observation: object) -> None:
        self.observations[rank].append(observation)

    def learned(self, rank: int, facts: Facts) -> None:
        self.ranks[rank].facts = {**self.ranks[rank].facts, **facts}

    def progressed(self, rank: int, steps: int, batches: int) -> None:
        self.ranks[rank].steps, self.ranks[rank].batches = steps, batches

    def totals(self) -> Observed:
        """Of the calls that could be checked."""
        counts = ((state.calls, state.nbytes, state.steps, state.batches) for state in self.ranks)
        calls, nbytes, steps, batches = map(max, zip(*counts, strict=True))
        return Observed() if self.blind else Observed(self.size, calls, nbytes, steps, batches)

    def went_blind(self, rank: int, reason: str) -> None:
        self.blind = self.blind or reason

    def closed(self, rank: int, busy_threads: bool = False) -> None:
        """The last event of a rank's stream."""
        self.ranks[rank].may_still_call = busy_threads

    def finished(self, rank: int) -> None:
        state = self.ranks[rank]
        state.finished = not state.failed

    def failed(self, rank: int) -> None:
        """The rank raised, skipped or died."""
        state = self.ranks[rank]
        if state.failed:
            return
        # gloo aborts on a thread of its own, at times before the rank can say that the call was accepted.
        self.accept_all(rank)
        state.failed = state.silenced = True
        state.finished = False
        self.failures.append(rank)

    def silence(self) -> None:
        """From here on, any rank's calls may be consequences of a failure."""
        for state in self.ranks:
            state.silenced = True

    def _stop_matching(self, rank: int, group: Group) -> None:
        order = self.order(group)
        order.errored.add(rank)
        order.limit = min(order.limit, order.made.get(rank, 0))

    def _meet(self, order: GroupOrder, op: Op) -> None:
        rank, call = op.rank, op.call
        index = order.made.get(rank, 0)
        order.made[rank] = index + 1
        if index >= order.limit:
            return
        meeting = order.meetings.get(index)
        if meeting is None:
            meeting = order.meetings[index] = Meeting(order, index, op)
        op.meeting, op.index = meeting, index
        meeting.ops[rank] = op
        first = meeting.first.call
        if call is not first:
            if call.site.lines != first.site.lines and index > order.last_diverged:
                if index > order.last_diverged + 1:
                    self.divergences[1:] = [meeting]
                order.last_diverged = index
            if aspects := compare.collectives(first, call):
                self._mismatch(aspects, meeting.ops, meeting, first, call)
        if call.sends and not meeting.mismatch:
            self._compare_splits(meeting, op)
        if len(meeting.ops) == len(order.group.members):
            del order.meetings[index]
            if not meeting.mismatch:
                for member in meeting.ops.values():
                    member.meeting = None

    def _compare_splits(self, meeting: Meeting, op: Op) -> None:
        call, places = op.call, meeting.order.places
        meeting.even = meeting.even and len(call.sends) == 1 and call.sends == meeting.first.call.sends
        if meeting.even:
            return
        mine = places[op.rank]
        for other in meeting.ops.values():
            theirs = places[other.rank]
            if other.call.sends and (
                share(call.sends, theirs) != share(other.call.receives, mine)
                or share(call.receives, theirs) != share(other.call.sends, mine)
            ):
                self._mismatch(["split sizes"], meeting.ops, meeting, other.call, call)
                return

    def _paired(self, pair: tuple[Op, Op] | None) -> None:
        if pair is not None:
            send, receive = pair
            if send.call.tag != receive.call.tag and self.messages.crosses(send, receive):
                self._mismatch(["tag"], {op.rank: op for op in pair}, None, send.call, receive.call)
            if aspects := compare.messages(send.call, receive.call):
                self._mismatch(aspects, {op.rank: op for op in pair}, None, send.call, receive.call)

    def _mismatch(
        self, aspects: list[str], ops: dict[int, Op], meeting: Meeting | None, *calls: Call
    ) -> None:
        if meeting is not None and aspects[0] == "operation":
            meeting.mismatch = "operation"
            meeting.order.limit = min(meeting.order.limit, meeting.index + 1)
        elif meeting is not None and compare.CODE_OF[aspects[0]] == "argument-mismatch":
            meeting.mismatch = meeting.mismatch or aspects[0]
        # A mistake in a loop comes up on every pass. Only an operation's mismatch is always kept: it ends the
        # matching in its group, and the earliest one may be the last to come to light.
        timed = any(call.timeout < PATIENCE for call in calls)
        lines = frozenset(call.site.lines[:1] for call in calls)
        if self._is_new(meeting if aspects[0] == "operation" else (aspects[0], timed, lines, calls[0].group)):
            self.mismatches.append(Mismatch(aspects, ops, meeting))

    def _is_new(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new
