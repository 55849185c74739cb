"""Brings the members' calls together. It knows nothing of threads: its caller does the waiting."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from everyrank._core.compat import torch_threads
from everyrank._core.model.errors import UsageError
from everyrank._launch.engines.thread import data_movement
from everyrank._launch.engines.thread.memory_operators import Request
from everyrank._rules.checker import compare
from everyrank._rules.checker.calls import Call, Group


@dataclass(eq=False)
class CallPart:
    """One rank's call."""

    owner: Any
    place: int
    request: Request
    call: Call
    match: MatchedCalls | None = None
    """Set once every call that it needs has been made."""
    filled: bool = False


class MatchedCalls:
    """Calls that belong together: a collective's by place, or a send and then its receive."""

    def __init__(self, parts: list[CallPart]) -> None:
        self.parts = parts
        self.problem = _problem(parts)
        self.read = False
        self._results: list[Callable[[int], Tensor]] | None = None
        for part in parts:
            part.match = self

    def fill(self, part: CallPart) -> None:
        """Writes one rank's outputs. The first time, it reads the inputs of all."""
        if part.filled or self.problem or not part.request.shares:
            return
        part.filled = True
        with torch_threads.unobserved():
            try:
                if self._results is None:
                    self._results = self._compute()
                for share, result in zip(part.request.shares, self._results, strict=True):
                    if share.outputs:
                        data_movement.fill(share.outputs, result(part.place))
            except RuntimeError as error:
                self.problem = RuntimeError, f"The in-memory backend cannot do this {part.call.op}: {error}"

    def _compute(self) -> list[Callable[[int], Tensor]]:
        first = self.parts[0].call
        root = 0 if first.op == "send" else self.parts[0].request.peer or 0
        columns = zip(*(part.request.shares for part in self.parts), strict=True)
        return [data_movement.compute(first.op, first.reduce, root, shares) for shares in columns]


def _problem(parts: list[CallPart]) -> tuple[type[Exception], str] | None:
    first = parts[0].call
    differences = compare.messages if first.op == "send" else compare.collectives
    for part in parts[1:]:
        aspects = differences(first, part.call)
        if compare.is_error(aspects):
            return RuntimeError, f"The members' calls of {first.op} differ in their {aspects[0]}."
    if first.sends and not _splits_agree([part.call for part in parts]):
        return RuntimeError, "The members' calls of all_to_all differ in their split sizes."
    written = [
        output.data_ptr()
        for part in parts
        for share in part.request.shares[:1]
        for output in share.outputs[:1]
        if not output.is_sparse and output.numel()
    ]
    if len(set(written)) < len(written):
        return UsageError, (
            f"Two ranks gave {first.op} the very same tensor. On the thread engine the ranks share whatever "
            "was made at import, so make the tensor in the test or in a fixture, or clone it."
        )
    return None


def _splits_agree(calls: list[Call]) -> bool:
    """A single number stands for equal splits."""
    sends = (call.sends * (len(calls) // len(call.sends)) for call in calls)
    receives = [call.receives * (len(calls) // len(call.receives)) for call in calls]
    return list(zip(*sends, strict=True)) == receives


@dataclass(eq=False)
class Exchange:
    """One group, as all of its members share it."""

    group: Group
    creation: Call | None = None
    """The latest call that asked for this group."""
    _made: dict[int, int] = field(default_factory=dict)
    _gathering: dict[int, dict[int, CallPart]] = field(default_factory=dict)
    _sends: dict[tuple[int, int], dict[int, deque[CallPart]]] = field(default_factory=dict)
    """By receiver and tag, then by sender."""
    _receives: dict[tuple[int, int], list[CallPart]] = field(default_factory=dict)

    def post(self, part: CallPart, rng: random.Random | None) -> MatchedCalls | None:
        """Returns the match that this call completes, if it does."""
        if part.call.op == "send":
            return self._send(part)
        if part.call.op == "recv":
            return self._receive(part, rng)
        index = self._made.get(part.place, 0)
        self._made[part.place] = index + 1
        present = self._gathering.setdefault(index, {})
        present[part.place] = part
        if len(present) < len(self.group.members):
            return None
        del self._gathering[index]
        return MatchedCalls([present[place] for place in range(len(present))])

    def withdraw(self, part: CallPart) -> None:
        """A send or a receive that has timed out must not be given a partner later."""
        call, peer = part.call, part.request.peer
        if call.op == "recv" and part in (asked := self._receives.get((part.place, call.tag), [])):
            asked.remove(part)
        elif call.op == "send" and peer is not None:
            offers = self._sends.get((peer, call.tag), {})
            if part in offers.get(part.place, ()):
                offers[part.place].remove(part)
                if not offers[part.place]:
                    del offers[part.place]

    def forget(self) -> None:
        """Drops every unanswered call, so that the members are in step again."""
        for calls in (self._made, self._gathering, self._sends, self._receives):
            calls.clear()

    def _send(self, send: CallPart) -> MatchedCalls | None:
        assert send.request.peer is not None
        address = send.request.peer, send.call.tag
        receives = self._receives.get(address, [])
        for at, receive in enumerate(receives):
            if receive.request.peer in (None, send.place):
                return MatchedCalls([send, receives.pop(at)])
        self._sends.setdefault(address, {}).setdefault(send.place, deque()).append(send)
        return None

    def _receive(self, receive: CallPart, rng: random.Random | None) -> MatchedCalls | None:
        address, sender = (receive.place, receive.call.tag), receive.request.peer
        offers = self._sends.get(address, {})
        if sender is None and offers:
            sender = rng.choice(list(offers)) if rng else next(iter(offers))
        if sender is None or sender not in offers:
            self._receives.setdefault(address, []).append(receive)
            return None
        send = offers[sender].popleft()
        if not offers[sender]:
            del offers[sender]
        return MatchedCalls([send, receive])
