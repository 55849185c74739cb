"""Keeps the worlds of different processes off each other's devices, first come first served."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from everyrank._rank.platform.devices import device_of
from everyrank._rank.platform.locks import Release, try_lock

# Waiters beyond this many still get their turn, but join the queue in no particular order.
_PLACES = 128
_POLL = 0.005
_NOTICE_AFTER = 60.0


@dataclass
class _Holdings:
    """This process's devices of one type."""

    locks: dict[str, Release] = field(default_factory=dict)
    users: Counter[str] = field(default_factory=Counter)
    mutex: threading.RLock = field(default_factory=threading.RLock)


_holdings: dict[str, _Holdings] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_holdings.clear)


@contextmanager
def lease(kind: str, candidates: Sequence[str], needed: int) -> Iterator[list[str]]:
    """Hold `needed` of the devices named in `candidates`, waiting for them if need be."""
    mine = _holdings.setdefault(kind, _Holdings())
    with mine.mutex:
        try:
            chosen = _choose(kind, mine, candidates, needed)
            mine.users.update(chosen)
        finally:
            _release_unused(mine)
    try:
        yield chosen
    finally:
        with mine.mutex:
            mine.users.subtract(chosen)
            _release_unused(mine)


@contextmanager
def lease_for_ranks(
    kind: str, candidates: Sequence[str], needed: int
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """Also yields a variable that tells a rank, and what it starts, what is leased on its behalf."""
    marker = _marker(kind)
    with ExitStack() as stack:
        if inherited := os.environ.get(marker):
            # Waiting here could be waiting for our own supervisor, which waits for us.
            chosen = sorted(candidates, key=lambda name: name not in inherited.split(","))[:needed]
        else:
            chosen = stack.enter_context(lease(kind, candidates, needed))
        yield chosen, {marker: ",".join(chosen)}


def awaited(device: str) -> bool:
    """Whether a process is waiting for devices of this kind, so that idle ranks should give theirs up."""
    kind = device_of(device).torch_type
    # What was leased on this process's behalf is not its to give.
    return device != "cpu" and not os.environ.get(_marker(kind)) and _has_queue(kind)


def _marker(kind: str) -> str:
    return f"EVERYRANK_LEASED_{kind.upper()}"


def _has_queue(kind: str) -> bool:
    release = try_lock(f"{kind} queue 0")
    if release:
        release()
    return release is None


def _choose(kind: str, mine: _Holdings, candidates: Sequence[str], needed: int) -> list[str]:
    def held(names: Sequence[str]) -> int:
        return sum(name in mine.locks for name in names)

    def take(names: Sequence[str], enough: int) -> bool:
        for name in names:
            if held(names) < enough and (release := try_lock(f"{kind} device {name}")):
                mine.locks[name] = release
        return held(names) >= enough

    # A process never waits for itself: a world inside a world takes free devices, and then the outer one's.
    in_use = list(mine.locks)
    if in_use and not _has_queue(kind):
        take([name for name in candidates if name not in in_use], needed)
    if held(candidates) < needed:
        # Two processes that each kept their devices while waiting for more would wait for ever.
        while mine.locks:
            mine.locks.popitem()[1]()
        with _first_in_queue(kind) as pause:
            while not (take(in_use, len(in_use)) and take(candidates, needed)):
                pause()
    best = sorted((name for name in candidates if name in mine.locks), key=mine.users.__getitem__)[:needed]
    return [name for name in candidates if name in best]


@contextmanager
def _first_in_queue(kind: str) -> Iterator[Callable[[], None]]:
    """Walk to the front, taking each place before leaving the last, so that nobody can overtake.

    Only the first in the queue takes devices, and keeps them as they come free, so a large world
    is not starved by a stream of small ones.
    """
    notice_at = time.monotonic() + _NOTICE_AFTER

    def pause() -> None:
        nonlocal notice_at
        if time.monotonic() > notice_at:
            notice_at = float("inf")
            print(f"everyrank: waiting for {kind} devices that another run holds", file=sys.stderr)
        time.sleep(_POLL)

    place: Release | None = None
    try:
        for number in reversed(range(_PLACES)):
            while (ahead := try_lock(f"{kind} queue {number}")) is None:
                pause()
            place, behind = ahead, place
            if behind is not None:
                behind()
        yield pause
    finally:
        if place:
            place()


def _release_unused(mine: _Holdings) -> None:
    for name in [name for name in mine.locks if not mine.users[name]]:
        mine.locks.pop(name)()
