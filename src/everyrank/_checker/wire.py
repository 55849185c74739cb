"""The stream from a rank's tap to the supervisor.

An event is a tuple: the name of a method of `Matcher`, then its arguments without the rank. A loop makes the
same few calls again and again, so each is sent once, under a key, and `issued` names only the key.
"""

from __future__ import annotations

import pickle
import struct
from dataclasses import replace
from typing import Any

from everyrank._checker.calls import GATE, Call, Group
from everyrank._checker.matching import Matcher

Event = tuple[Any, ...]

MOST_KEYS = 2048
"""A rank uses only the keys that are among its latest so many."""

_LENGTH = struct.Struct("<I")
_EVENTS = (
    *("joined", "left", "accepted", "refused", "waits", "resumed", "completed", "broke", "released"),
    *("flagged", "went_blind", "closed", "failed"),
)


def encode(events: list[Event]) -> bytes:
    body = pickle.dumps(events, 5)
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Turns the ranks' bytes, however they were cut up, into calls of a matcher."""

    def __init__(self, matcher: Matcher):
        self._matcher = matcher
        self._handlers = {name: getattr(matcher, name) for name in _EVENTS}
        self._rest = [b""] * matcher.size
        self._keys: list[dict[int, Call]] = [{} for _ in range(matcher.size)]
        # Equal values become one object, which the matcher compares at a glance whatever the group's size.
        self._groups: dict[Group, Group] = {}
        self._calls: dict[Call, Call] = {}

    def feed(self, rank: int, data: bytes) -> None:
        data = self._rest[rank] + data
        keys, handlers, issued = self._keys[rank], self._handlers, self._matcher.issued
        start = 0
        while start + _LENGTH.size <= len(data):
            end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break
            for event in pickle.loads(data[start + _LENGTH.size : end]):
                if event[0] == "issued":
                    issued(rank, event[1], keys[event[2]], event[3])
                elif event[0] == "define":
                    keys[event[1]] = self._shared(event[2])
                    keys.pop(event[1] - 2 * MOST_KEYS, None)
                else:
                    handlers[event[0]](rank, *event[1:])
            start = end
        self._rest[rank] = data[start:]

    def _shared(self, call: Call) -> Call:
        if len(self._calls) > 4 * MOST_KEYS:
            self._calls.clear()
        if call.group.epoch == GATE:
            call = call._replace(group=replace(call.group, members=tuple(range(self._matcher.size))))
        call = call._replace(group=self._groups.setdefault(call.group, call.group))
        return self._calls.setdefault(call, call)
