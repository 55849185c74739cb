"""Injects planned faults around a rank's calls, and the delays of `--ranks-explore`, called holds."""

from __future__ import annotations

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from everyrank._core.model.faults import Fault
from everyrank._core.model.messages import Assignment, FaultFired, HoldBegan
from everyrank._core.model.outcomes import Stage
from everyrank._core.system import oscalls
from everyrank._rank import tap
from everyrank._rank.worker.link import Link

if TYPE_CHECKING:
    from everyrank._rules.checker.calls import Call

_HOLD_SECONDS = (0.1, 0.2, 0.4)
_MOST_HOLDS = 12


@contextmanager
def injections(assignment: Assignment, link: Link, rendezvous_counts: Counter[int]) -> Iterator[None]:
    spec = assignment.spec
    with ExitStack() as hooks:
        ours = {
            at: f for at, f in enumerate(spec.faults) if f.rank == link.rank and at not in assignment.fired
        }
        if ours:
            hooks.enter_context(tap.listen(_FaultInjector(ours, link, rendezvous_counts).before))
        if spec.schedule is not None and link.rank in held_ranks(spec.schedule, spec.size):
            holds = _ScheduleHolds(spec.schedule, link)
            link.on_body = holds.at_start
            hooks.enter_context(tap.listen(holds.before, after=holds.after))
        yield


def _place(call: Call) -> str:
    line = f" at {call.site.lines[0].file}:{call.site.lines[0].number}" if call.site.lines else ""
    return f"{call.site.api or call.op}{line}"


class _FaultInjector:
    def __init__(self, faults: dict[int, Fault], link: Link, rendezvous_counts: Counter[int]) -> None:
        self._faults = faults
        self._link = link
        self._rendezvous_counts = rendezvous_counts
        self._seen: Counter[int] = Counter()

    def before(self, call: Call) -> None:
        if self._link.stage is not Stage.CALL:
            return
        matching = [at for at, fault in self._faults.items() if fault.op in (None, call.op, call.site.api)]
        self._seen.update(matching)
        for at in matching:
            if self._seen[at] == self._faults[at].at:
                oscalls.flush_output()
                # The supervisor must know before the peers can notice.
                self._link.ask(FaultFired(at, _place(call), dict(self._rendezvous_counts)))
                _inject(self._faults[at])


def _inject(fault: Fault) -> None:
    if fault.action == "kill":
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    elif fault.action == "delay":
        time.sleep(fault.seconds or 0)
    elif fault.action == "error":
        import torch.distributed as dist

        raise fault.error or dist.DistBackendError(f"The planned {fault}")
    else:
        while True:
            time.sleep(60)


def _turn(schedule: int) -> tuple[int, bool]:
    """Two schedules in a row hold the same ranks: the first after their calls, and the second before."""
    return (schedule - 1) // 2, schedule % 2 == 1


def held_ranks(schedule: int, size: int) -> set[int]:
    """Rank 0, which has the special jobs; then all the others; then single ranks; then random halves."""
    turn, _ = _turn(schedule)
    if size == 1:
        return set()
    fixed = [{0}, set(range(1, size)), *({rank} for rank in range(1, min(size, 5)) if size > 2)]
    if size == 2 or turn < len(fixed):
        return fixed[turn % len(fixed)]
    return set(random.Random(schedule).sample(range(size), size // 2))


class _ScheduleHolds:
    """A race belongs to a place in the code, so each place gets a hold, in one of its first rounds."""

    def __init__(self, schedule: int, link: Link) -> None:
        turn, self._holds_after = _turn(schedule)
        self._link = link
        self._seconds = _HOLD_SECONDS[min(turn // 2, len(_HOLD_SECONDS) - 1)]
        # Early turns take every place's first round. Later ones reach into loops and long programs.
        self._chance = random.Random(schedule) if turn >= 6 else None
        self._done: set[object] = set()

    def at_start(self) -> None:
        if self._holds_after:
            self._hold("at the start of the test")

    def before(self, call: Call) -> None:
        if not self._holds_after:
            self._consider(call, "before")

    def after(self, call: Call) -> None:
        if self._holds_after:
            self._consider(call, "after")

    def _consider(self, call: Call, side: str) -> None:
        place = call.op, call.site
        if place in self._done or len(self._done) >= _MOST_HOLDS or not self._link.healthy:
            return
        if self._chance is None or self._chance.random() < 0.4:
            self._done.add(place)
            self._hold(f"{side} {_place(call)}")

    def _hold(self, where: str) -> None:
        self._link.send(HoldBegan(where, self._seconds))
        time.sleep(self._seconds)
