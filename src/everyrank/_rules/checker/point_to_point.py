"""Pairs sends with receives: first in, first out, for each group, sender, receiver and tag."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from everyrank._rules.checker.calls import Group
from everyrank._rules.checker.state import Op

_MOST_TAGS = 4096

_Address = tuple[Group, int, int]
"""The group, the receiver and the tag."""


@dataclass
class _Inbox:
    queues: dict[int, deque[Op]] = field(default_factory=dict)
    """By sender: its sends that nobody has asked for, or else the receives that it has not answered."""
    any_source: Op | None = None
    """A receive from any rank, until its wait tells which rank that was."""
    ambiguous: bool = False
    """Receives competed for the same messages, so which got which is unknown."""


class Messages:
    def __init__(self) -> None:
        self._inboxes: dict[_Address, _Inbox] = {}
        self._pairs = count()
        self._stray_tags: dict[tuple[Group, int, int], tuple[set[int], set[int]]] = {}
        """From one rank to another: the tags of the sends, and of the receives, that met another tag."""

    def add(self, op: Op) -> tuple[Op, Op] | None:
        """File a send or a receive, and return the send and the receive if that completes a pair."""
        address = _address(op)
        inbox = self._inboxes.setdefault(address, _Inbox())
        if op.call.op == "recv" and inbox.any_source is not None:
            self._give_up(inbox)
        if inbox.ambiguous:
            return None
        op.paired = False
        sender = op.rank if op.call.op == "send" else op.call.peer
        if sender is None:
            inbox.any_source = op
            return None
        return self._queue(address, sender, op)

    def crosses(self, send: Op, receive: Op) -> bool:
        """Takes a pair whose tags differ. Tells whether a tag shows that another partner was meant."""
        sent, received = self._stray_tags.setdefault(
            (send.call.group, send.rank, receive.rank), (set(), set())
        )
        crossed = send.call.tag in received or receive.call.tag in sent
        if len(sent) + len(received) < _MOST_TAGS:
            sent.add(send.call.tag)
            received.add(receive.call.tag)
        return crossed

    def resolve(self, op: Op, sender: int | None) -> tuple[Op, Op] | None:
        """An unpaired call has ended, which settles it if it is a receive from any rank."""
        address = _address(op)
        inbox = self._inboxes[address]
        if inbox.any_source is not op:
            return None
        if sender is None:
            self._give_up(inbox)
            return None
        inbox.any_source = None
        return self._queue(address, sender, op)

    def awaited_from(self, op: Op) -> tuple[int, ...]:
        """The ranks of which one must act before `op` can end. Empty if it may end as things are."""
        if op.paired:
            return ()
        inbox = self._inboxes[_address(op)]
        if op.call.op == "send" and inbox.any_source is not None:
            return ()
        if op.call.peer is not None:
            return (op.call.peer,)
        if any(queue[0].call.op == "send" for queue in inbox.queues.values()):
            return ()
        return tuple(rank for rank in op.call.group.members if rank != op.rank)

    def has_partner(self, op: Op) -> bool:
        """Whether a send or a receive that has not been filed would complete a pair, or might."""
        inbox = self._inboxes.get(_address(op))
        if inbox is None:
            return False
        queue = inbox.queues.get(op.rank if op.call.op == "send" else op.call.peer)  # type: ignore[arg-type]
        return (
            inbox.ambiguous
            or inbox.any_source is not None
            or (queue is not None and queue[0].call.op != op.call.op)
        )

    def unpaired(self) -> Iterator[Op]:
        for inbox in self._inboxes.values():
            for queue in inbox.queues.values():
                yield queue[0]

    def _queue(self, address: _Address, sender: int, op: Op) -> tuple[Op, Op] | None:
        inbox = self._inboxes[address]
        queue = inbox.queues.setdefault(sender, deque())
        if not queue or queue[0].call.op == op.call.op:
            queue.append(op)
            return None
        partner = queue.popleft()
        if not queue:
            del inbox.queues[sender]
            if not inbox.queues and inbox.any_source is None:
                del self._inboxes[address]
        op.paired = partner.paired = True
        op.index = partner.index = next(self._pairs)
        return (op, partner) if op.call.op == "send" else (partner, op)

    @staticmethod
    def _give_up(inbox: _Inbox) -> None:
        for queue in inbox.queues.values():
            for op in queue:
                op.paired = True
        if inbox.any_source is not None:
            inbox.any_source.paired = True
        inbox.queues, inbox.any_source, inbox.ambiguous = {}, None, True


def _address(op: Op) -> _Address:
    call = op.call
    receiver = call.peer if call.op == "send" and call.peer is not None else op.rank
    return call.group, receiver, op.own_channel if call.group.nccl_like else call.tag
