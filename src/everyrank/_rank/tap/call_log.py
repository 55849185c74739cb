"""Counts a rank's calls, for the rules on files and on parallelism. Every collective passes through here."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass

from everyrank._core.compat import torch_training
from everyrank._rules.advice.observations import REDUCTIONS, CallSpan, Spans, Traffic
from everyrank._rules.checker.calls import GATE, POINT_TO_POINT, UNCHECKED, Call

_MOST_KINDS = 2048
_FEW_NUMBERS = 3
"""A call of so many elements or fewer carries a loss or a norm, and says nothing about the parallelism."""


@dataclass(slots=True)
class _CallOrder:
    """A group's collectives, or the messages in one direction between two ranks."""

    sends: bool
    receives: bool
    count: int = 0
    reported: int = 0
    first_at: int = 0
    last_at: int = 0


@dataclass(slots=True)
class _CallKind:
    channel: _CallOrder
    traffic: Traffic | None = None
    from_anyone: bool = False
    sums: bool = False
    pools: bool = False
    last_at: int = 0


class CallLog:
    def __init__(self, rank: int) -> None:
        self.count = 0
        self.has_joined = False
        self.latest: _CallKind | None = None
        self.reduced: list[int] | None = None
        """The sizes of the tensors that are summed, while somebody wants them."""
        self._rank = rank
        self._channels: dict[Hashable, _CallOrder] = {}
        self._kinds: dict[int, _CallKind] = {}

    def issued(self, key: int, call: Call) -> None:
        """`key` is equal for equal calls."""
        kind = self.latest = self._kinds.get(key) or self._define(key, call)
        channel = kind.channel
        self.count = kind.last_at = channel.last_at = self.count + 1
        channel.count += 1
        if not channel.first_at:
            channel.first_at = self.count
        if (reduced := self.reduced) is not None and kind.sums and len(reduced) < _MOST_KINDS:
            reduced += call.counts

    def joined(self, epoch: int) -> None:
        """Making the default group is a meeting of all its ranks."""
        self.has_joined = True
        self.count += 1
        self._channels[epoch] = _CallOrder(True, True, 1, 0, self.count, self.count)

    @property
    def pooled_at(self) -> int:
        """How many calls the rank had made with its latest reduction or gather."""
        return max((kind.last_at for kind in list(self._kinds.values()) if kind.pools), default=0)

    def traffic_after(self, count: int) -> frozenset[Traffic]:
        kinds = list(self._kinds.values())
        return frozenset(kind.traffic for kind in kinds if kind.traffic and kind.last_at > count)

    def take_spans(self) -> tuple[Spans, Spans]:
        """The calls since this was last asked by which the rank could tell others something, and be told."""
        sent: dict[Hashable, CallSpan] = {}
        received: dict[Hashable, CallSpan] = {}
        for name, channel in list(self._channels.items()):
            if channel.first_at:
                span = CallSpan(channel.reported + 1, channel.count, channel.first_at, channel.last_at)
                channel.reported, channel.first_at = channel.count, 0
                if channel.sends:
                    sent[name] = span
                if channel.receives:
                    received[name] = span
        return sent, received

    def _define(self, key: int, call: Call) -> _CallKind:
        if len(self._kinds) >= _MOST_KINDS:
            self._kinds.clear()
        group, rank = call.group, self._rank
        name: Hashable
        if call.op in POINT_TO_POINT:
            sends = call.op == "send"
            name, channel = (rank, call.peer) if sends else (call.peer, rank), _CallOrder(sends, not sends)
        else:
            member = rank in group.members or group.epoch == GATE
            name, channel = call.op == "new_group", _CallOrder(member, member)
        channel = self._channels.setdefault((group.epoch, group.name, group.backend, name), channel)
        kind = self._kinds[key] = _CallKind(
            channel,
            self._traffic(call),
            call.op == "recv" and call.peer is None,
            call.op in REDUCTIONS and call.reduce in ("", "SUM", "AVG"),
            call.op in (*REDUCTIONS, "all_gather", "gather") and call.group.epoch != GATE,
        )
        return kind

    def _traffic(self, call: Call) -> Traffic | None:
        of_gradients = torch_training.inside_fsdp(sys._getframe(3))
        bulk = of_gradients or call.op == "all_to_all" or sum(call.counts) > _FEW_NUMBERS
        if not bulk or call.group.epoch == UNCHECKED:
            return None
        if call.op in POINT_TO_POINT and call.peer is not None:
            return Traffic(call.op, (self._rank, call.peer))
        return Traffic(call.op, call.group.members, of_gradients)
