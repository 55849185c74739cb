"""Says what a seeded schedule did just before a failure."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from everyrank._launch.engines.thread.scheduler import Task
from everyrank._rules.checker import phrases
from everyrank._rules.checker.calls import GATE, Call

_MOST = 3


class ScheduleTrace:
    """What the schedule has lately done to one rank."""

    def __init__(self) -> None:
        self.last: Call | None = None
        self.delays: deque[tuple[Call | None, slice]] = deque(maxlen=2)
        """The call after which it was held, and the turns that others had meanwhile."""
        self.choices: deque[tuple[Call, str]] = deque(maxlen=_MOST)

    def resumed(self, queued_at: int | None, turns: int) -> None:
        if queued_at is not None and queued_at < turns - 1:
            self.delays.append((self.last, slice(queued_at, turns - 1)))


class TracedTask(Task):
    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.trace = ScheduleTrace()
        self.ran = False
        """It was let into the test's body."""


def describe(ranks: Sequence[TracedTask], failing: TracedTask | None, history: Sequence[int]) -> list[str]:
    lines = []
    if failing is not None:
        for call, turns in failing.trace.delays:
            # What happened in set-up is seldom the cause of a failure in the body.
            if call is not None or not failing.ran:
                lines.append(_held([failing.rank], call, history[turns]))
    waiting: dict[str, list[TracedTask]] = {}
    for rank in ranks:
        if rank is not failing and rank.queued_at is not None and rank.queued_at < len(history):
            waiting.setdefault(_where(rank.trace.last), []).append(rank)
    for same in list(waiting.values())[:_MOST]:
        since = max(rank.queued_at or 0 for rank in same)
        lines.append(_held([rank.rank for rank in same], same[0].trace.last, history[since:]))
    chosen = [(rank, choice) for rank in ([failing] if failing else ranks) for choice in rank.trace.choices]
    for rank, (call, what) in chosen[-_MOST:]:
        lines.append(f"  rank {rank.rank}'s {phrases.call(call)} at {phrases.place(call.site)} {what}")
    return ["In this schedule:", *dict.fromkeys(lines)] if lines else []


def _held(who: list[int], call: Call | None, others: Sequence[int]) -> str:
    return f"  {phrases.verb(who, 'was', 'were')} held {_where(call)} while {phrases.ranks(others)} went on"


def _where(call: Call | None) -> str:
    if call is None:
        return "before set-up"
    if call.group.epoch == GATE:
        return "at the start of the test"
    return f"after {phrases.call(call)} at {phrases.place(call.site._replace(via=''))}"
