"""The stream from a rank's tap to the supervisor.

An event is a tuple: the name of a method of `Matcher`, then its arguments without the rank. A loop makes the
same few calls again and again, so each is sent once, under a key, and `issued` names only the key.
"""

from __future__ import annotations

import pickle
import struct
from dataclasses import replace
from typing import Any

from everyrank._rules.checker.calls import GATE, Call, Group
from everyrank._rules.checker.matching import Matcher

Event = tuple[Any, ...]

MOST_KEYS = 2048
"""A rank uses only the keys that are among its latest so many."""

_LENGTH = struct.Struct("<I")


def encode(events: list[Event]) -> bytes:
    body = pickle.dumps(events, 5)
    return _LENGTH.pack(len(body)) + body


class EventDecoder:
    """Turns the ranks' bytes, however they were cut up, into calls of a matcher."""

    def __init__(self, matcher: Matcher):
        self._matcher = matcher
        self._rest = [b""] * matcher.size
        self._keys: list[dict[int, Call]] = [{} for _ in range(matcher.size)]
        # Equal values become one object, so that the matcher can compare them by identity.
        self._groups: dict[Group, Group] = {}
        self._calls: dict[Call, Call] = {}

    def feed(self, rank: int, data: bytes) -> None:
        data = self._rest[rank] + data
        keys, matcher = self._keys[rank], self._matcher
        start, size = 0, len(data)
        while (body := start + _LENGTH.size) <= size:
            if (end := body + _LENGTH.unpack_from(data, start)[0]) > size:
                break
            for event in pickle.loads(data[body:end]):
                # Every call brings the first five, and to name them is quicker than to look them up.
                match event:
                    case "accepted", number:
                        matcher.accepted(rank, number)
                    case "resumed", thread:
                        matcher.resumed(rank, thread)
                    case "issued", number, key, time:
                        matcher.issued(rank, number, keys[key], time)
                    case "completed", number, sender, time:
                        matcher.completed(rank, number, sender, time)
                    case "waits", thread, numbers, timeout, frame:
                        matcher.waits(rank, thread, numbers, timeout, frame)
                    case "define", key, call:
                        keys[key] = self._shared(call)
                        keys.pop(key - 2 * MOST_KEYS, None)
                    case name, *arguments:
                        getattr(matcher, name)(rank, *arguments)
            start = end
        self._rest[rank] = data[start:]

    def _shared(self, call: Call) -> Call:
        if len(self._calls) > 4 * MOST_KEYS:
            self._calls.clear()
        if call.group.epoch == GATE:
            call = call._replace(group=replace(call.group, members=tuple(range(self._matcher.size))))
        call = call._replace(group=self._groups.setdefault(call.group, call.group))
        return self._calls.setdefault(call, call)
