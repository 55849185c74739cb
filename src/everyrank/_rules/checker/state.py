"""What the checker remembers. Matched calls are forgotten, so memory follows the work in flight."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from everyrank._rules.checker.calls import PATIENCE, Call, Group, Line

BUFFER = "buffer"
SCALER = "scaler", ""


class Fact(NamedTuple):
    """Something about a rank that may explain a finding, if it is not so on the others."""

    text: str
    line: Line | None = None


Facts = Mapping[tuple[str, str], Fact]
"""By kind and name."""


class Op:
    """One call by one rank."""

    __slots__ = (
        "accepted",
        "began",
        "call",
        "cut_off",
        "ended",
        "facts",
        "index",
        "meeting",
        "own_channel",
        "paired",
        "raised",
        "rank",
        "released",
        "timed",
    )

    def __init__(self, rank: int, call: Call, began: float, facts: Facts):
        self.rank = rank
        self.call = call
        self.began = began
        self.facts = facts
        """As they were when it was made."""
        self.ended: float | None = None
        self.accepted = False
        self.raised = False
        self.released = False
        """Its handle was dropped, or the test ended, before anybody waited for it."""
        self.cut_off = False
        """It was refused because the connection to the peer had closed."""
        self.timed = call.timeout < PATIENCE
        self.meeting: Meeting | None = None
        """Where a collective waits for the other members. None once they have all come."""
        self.paired = True
        """False while a send or a receive is known to have no partner."""
        self.own_channel = False
        """A send or a receive on a communicator of its pair's, where only one of its like can meet it."""
        self.index: int | None = None
        """Shared with the calls of the same group and kind that it was matched with."""


class Meeting:
    """The calls that hold the same place in each member's order."""

    __slots__ = ("even", "first", "index", "mismatch", "ops", "order")

    def __init__(self, order: GroupOrder, index: int, first: Op):
        self.order = order
        self.index = index
        self.first = first
        self.ops: dict[int, Op] = {}
        self.mismatch = ""
        """What differs, if the calls cannot work together."""
        self.even = True
        """All splits so far are of one size, which spares comparing each pair of members."""


@dataclass(eq=False)
class GroupOrder:
    """The order of calls in one group."""

    group: Group
    made: dict[int, int] = field(default_factory=dict)
    """How many collectives each rank has made."""
    meetings: dict[int, Meeting] = field(default_factory=dict)
    limit: float = math.inf
    """From this index on, the ranks' counts say nothing about which calls belong together."""
    errored: set[int] = field(default_factory=set)
    """Ranks on which a wait in this group has raised."""
    last_diverged: int = -2
    """The latest index at which the members called from different lines."""

    @cached_property
    def places(self) -> dict[int, int]:
        """Each member's rank within the group."""
        return {rank: place for place, rank in enumerate(self.group.members)}


@dataclass(slots=True)
class Wait:
    ops: Sequence[Op]
    timed: bool
    frame: str
    """The innermost Python function of the thread for as long as it waits, if that is known."""
    line: str | None = None
    """Where the host waits for a virtual GPU. It is None for any other wait."""


Communicator = tuple[Group, frozenset[int], bool]
"""The group, the members, and whether it is one that a pair of ranks has for its unbatched sends."""


@dataclass(eq=False)
class DeviceQueue:
    """What a rank on virtual GPUs tells of its NCCL calls, which real NCCL keeps to itself.

    A call is queued on a stream, starts when those before it have ended, and only then can meet its peers.
    The host goes on meanwhile, and waits wherever it needs a result.
    """

    calls: dict[int, Op] = field(default_factory=dict)
    """Those that the backend has taken and has not ended, whatever has become of their handles."""
    unstarted: set[Op] = field(default_factory=set)
    connecting: dict[Op, Communicator] = field(default_factory=dict)
    connections: Counter[Communicator] = field(default_factory=Counter)
    """How often the rank has begun to make each."""

    def holds(self, op: Op) -> bool:
        return op in self.calls.values()


@dataclass(eq=False)
class RankState:
    recent: deque[Op]
    ops: dict[int, Op] = field(default_factory=dict)
    """Calls that may still be waited for."""
    waits: dict[int, Wait] = field(default_factory=dict)
    """By thread. A negative key is a future's callback, which is as good as a thread that waits."""
    order: GroupOrder | None = None
    """That of its latest call, which spares hashing the group for the next."""
    raised: tuple[Op, ...] = ()
    """The calls that raised, if that is the last thing that the rank did."""
    destroyed: set[tuple[int, str | None]] = field(default_factory=set)
    """The epoch and the name of each group that it destroyed. None is all of that epoch."""
    errored: bool = False
    """A wait has raised, or a connection was lost."""
    interrupted: bool = False
    """The supervisor has told it to stop."""
    silenced: bool = False
    """Its further calls may be consequences of a failure."""
    failed: bool = False
    finished: bool = False
    may_still_call: bool = True
    """Even if it has finished, there may be more calls: its stream has not ended, or it left threads."""

    facts: Facts = field(default_factory=dict)
    calls: int = 0
    """How many collectives, sends and receives it has made, and their bytes."""
    nbytes: int = 0
    steps: int = 0
    batches: int = 0

    device: DeviceQueue = field(default_factory=DeviceQueue)

    def in_backend(self) -> list[Op]:
        """The calls whose operator has not returned. They have no place in the order, as it may yet raise."""
        return [op for op in self.ops.values() if not op.accepted and op not in self.device.unstarted]

    def has_left(self, group: Group) -> bool:
        return (group.epoch, group.name) in self.destroyed or (group.epoch, None) in self.destroyed
