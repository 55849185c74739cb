"""Decides whose turn it is. Only the thread that has the turn calls these methods, so they need no lock.

The order never depends on real time. Sleeps and timeouts are ordered on a clock of the scheduler's own, and
the rank then waits out what is left of the real time in its turn.
"""

from __future__ import annotations

import heapq
import itertools
import math
import random
import threading
import time
from collections.abc import Callable

_TURN_SECONDS = 1e-4
"""Each turn moves the clock, so that busy ranks cannot keep a sleeper from waking."""
_RESHUFFLE_CHANCES = (1.0, 0.5, 0.1)
"""How likely a rank is to draw a new place in the queue. The lower, the longer one rank is held back."""
_LEAD, _MOST_LEAD = 0.1, 0.4
"""Seconds by which a seed may hold the others back while a rank sleeps: at one sleep, and in all."""


class Task:
    """One rank's place in the schedule."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.parked: int | None = None
        """While it cannot run: a number that tells this wait from its earlier ones."""
        self.queued_at: int | None = None
        """While it could run, but has not the turn: the number of turns before it began to wait."""
        self.timer_fired = False
        """It was woken by its own timer."""
        self.priority: float | None = None
        self.lead = 0.0
        self.turn_lock = threading.Lock()
        self.turn_lock.acquire()

    def suspend(self) -> None:
        """Its turn is about to end."""

    def resume(self) -> None:
        """Its turn has begun."""

    def idle(self, seconds: float) -> None:
        """Lets real time pass."""


class Scheduler:
    def __init__(self, seed: int | None, on_stall: Callable[[], None]) -> None:
        """`on_stall` is called when no rank can run. Unless it wakes one, the schedule is over."""
        self.rng = None if seed is None else random.Random(seed)
        self.running: Task | None = None
        self.turns = 0
        self.history: list[int] = []
        """Under a seed, the rank that had each turn."""
        self.over = threading.Event()
        self._on_stall = on_stall
        self._reshuffle_chance = self.rng.choice(_RESHUFFLE_CHANCES) if self.rng else 0.0
        self._tickets = itertools.count()
        self._clock = 0.0
        self._queue: list[tuple[float, int, Task]] = []
        self._sleepers: list[tuple[float, int, Task]] = []
        self._timeouts: list[tuple[float, int, Task]] = []

    def start(self, tasks: list[Task]) -> None:
        for task in tasks:
            self._enqueue(task)
        self.leave()

    def leave(self) -> None:
        """Gives the turn away for good."""
        following = self._choose()
        if following is None:
            self.over.set()
        else:
            following.turn_lock.release()

    def wake(self, task: Task) -> None:
        if task.parked is not None:
            task.parked = None
            self._enqueue(task)

    def give_way(self, task: Task) -> None:
        """Lets others run first, if the order says so."""
        self._enqueue(task)
        self._switch(task)

    def park(self, task: Task, seconds: float = math.inf, *, sleeping: bool = False) -> bool:
        """Waits until woken. Returns False if the time ran out first.

        A timeout, unlike a sleep, runs out only when no rank can run: on a machine of its own, each peer
        might have been quick enough.
        """
        ticket = task.parked = next(self._tickets)
        task.timer_fired = False
        if seconds != math.inf:
            timers = self._sleepers if sleeping else self._timeouts
            lead = self._lead(task, seconds) if sleeping else 0.0
            heapq.heappush(timers, (self._clock + seconds - lead, ticket, task))
        until = time.monotonic() + seconds
        self._switch(task)
        if task.timer_fired and (left := until - time.monotonic()) > 0:
            task.idle(min(left, threading.TIMEOUT_MAX))
        return not task.timer_fired

    def _lead(self, task: Task, seconds: float) -> float:
        """Computing takes no time here, so without this a short sleep would hide a race from every seed."""
        if not self.rng or self.rng.random() < 0.25:
            return 0.0
        lead = min(seconds, _LEAD, _MOST_LEAD - task.lead)
        task.lead += lead
        return lead

    def _enqueue(self, task: Task) -> None:
        rng = self.rng
        if rng and (task.priority is None or rng.random() < self._reshuffle_chance):
            task.priority = rng.random()
        task.queued_at = self.turns
        heapq.heappush(self._queue, (task.priority or 0.0, next(self._tickets), task))

    def _switch(self, task: Task) -> None:
        following = self._choose()
        assert following is not None, "a parked rank was left behind"
        if following is not task:
            task.suspend()
            following.turn_lock.release()
            task.turn_lock.acquire()
            task.resume()
        task.queued_at = None

    def _choose(self) -> Task | None:
        self._clock += _TURN_SECONDS
        while _first(self._sleepers) <= self._clock:
            self._fire(self._sleepers)
        if not self._queue:
            timers = min(self._sleepers, self._timeouts, key=_first)
            if timers:
                self._fire(timers)
            else:
                self._on_stall()
        self.running = heapq.heappop(self._queue)[2] if self._queue else None
        self.turns += 1
        if self.rng and self.running:
            self.history.append(self.running.rank)
        return self.running

    def _fire(self, timers: list[tuple[float, int, Task]]) -> None:
        when, _, task = heapq.heappop(timers)
        self._clock = max(self._clock, when)
        task.timer_fired = True
        self.wake(task)


def _first(timers: list[tuple[float, int, Task]]) -> float:
    """When the earliest one fires. Drops those whose ranks were woken otherwise."""
    while timers and timers[0][2].parked != timers[0][1]:
        heapq.heappop(timers)
    return timers[0][0] if timers else math.inf
