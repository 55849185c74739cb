"""How far a job's processes have come: which gates open, and when ranks are stopped. No I/O and no clock.

Ranks wait for each other at gates: before the rendezvous, before the body, and before the group is destroyed.
After the first trouble the others get a short time to reach their own end. Then they are interrupted, so that
their teardown runs, and those that are blocked are killed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from everyrank._core.model.messages import Entered
from everyrank._core.model.outcomes import Outcome, Stage, Status
from everyrank._launch.supervisor.decision import Incident, Record
from everyrank._launch.supervisor.policy import (
    AFTER_FAILURE,
    AFTER_SKIP,
    FOR_DEBUGGER,
    FOR_EXIT_CODE,
    FOR_START,
    FOR_TEARDOWN,
    LINGER,
    UNTIL_KILL,
)


@dataclass(eq=False)
class LiveRecord(Record):
    """A rank's record, with what matters only while it runs."""

    entered: float = 0.0
    waiting: bool = False
    """At the gate of its stage."""
    condition: object = None
    tidy: bool = False
    hung_up: bool = False
    """Its channel has closed, which it does as the process dies."""
    gone: bool = False
    """Nothing more will be heard from it."""

    @property
    def in_test(self) -> bool:
        return self.stage is None or self.stage <= Stage.CALL

    @property
    def stage_begun(self) -> Stage:
        """A rank that waits at a stage's gate is still in the stage before."""
        if self.stage is None:
            return Stage.IMPORT
        return Stage(self.stage - 1) if self.waiting else self.stage


class BodyTimes:
    """When the body began, and when the last rank left it."""

    def __init__(self, now: float) -> None:
        self.began = self.left = now

    def seconds(self, now: float) -> dict[Stage, float]:
        return {Stage.CALL: self.left - self.began, Stage.TEARDOWN: now - self.left}


class Progress:
    def __init__(self, size: int, timeout: float, now: float, *, pooled: bool, checked: bool) -> None:
        self.records = [LiveRecord(rank) for rank in range(size)]
        self.timeout = timeout
        self.stopping = False
        self.body: BodyTimes | None = None
        self.to_debug: LiveRecord | None = None
        """The rank that may hold a post-mortem at the place where it was stopped."""
        self._pooled = pooled
        self._checked = checked
        self._began = now
        self._timing = False
        self._deadline = now + timeout + FOR_START
        self._stop_at = self._kill_at = math.inf
        self._spared: LiveRecord | None = None

    @property
    def healthy(self) -> bool:
        return not self.stopping and self._stop_at == math.inf

    @property
    def next_alarm(self) -> float:
        return min(self._stop_time(), self._kill_at, self._deadline)

    def live(self) -> list[LiveRecord]:
        """Without those that a planned fault has taken out."""
        return [record for record in self.records if not record.gone and not record.excused]

    def allow(self, seconds: float, now: float) -> None:
        if not self.stopping:
            self._deadline, self.timeout = now + seconds, seconds

    def extend(self, seconds: float) -> None:
        self._deadline += seconds

    def entered(self, record: LiveRecord, message: Entered, now: float) -> None:
        if message.stage is Stage.RENDEZVOUS and not self._timing:
            # The others get as long for their imports as the first rank took, or the timeout if that is more.
            self._deadline = min(self._deadline, now + max(self.timeout, now - self._began))
        if message.stage is Stage.SETUP and not self._timing:
            self._timing, self._deadline = True, now + self.timeout
        if record.stage is Stage.CALL and self.body:
            self.body.left = now
        record.stage, record.entered = message.stage, now
        record.waiting, record.condition = message.waits, message.condition

    def trouble(
        self, record: LiveRecord, key: object, outcome: Outcome, now: float, *, lost_peer: bool = False
    ) -> None:
        record.incidents[key] = Incident(outcome, now, self.stopping, lost_peer)
        if not self.stopping:
            grace = AFTER_SKIP if outcome.status is Status.SKIPPED else AFTER_FAILURE
            self._stop_at = min(self._stop_at, now + grace)

    def passing(self, now: float) -> Iterator[LiveRecord]:
        """The ranks whose gate opens now."""
        live = self.live()
        slowest = min((record.stage or 0 for record in live), default=0)
        for record in live:
            if (
                record.waiting
                and record.stage is not None
                and (slowest >= record.stage or self._opens_early(record, now))
            ):
                record.waiting = False
                if self.healthy and record.stage is Stage.RENDEZVOUS and not self._timing:
                    self._timing, self._deadline = True, now + self.timeout
                if self.healthy and record.stage is Stage.CALL:
                    record.ran = True
                    self.body = self.body or BodyTimes(now)
                yield record

    def _opens_early(self, record: LiveRecord, now: float) -> bool:
        if record.in_test:
            return not self.healthy
        # A rank that could be kept goes on waiting: if a peer waits for it too, the checker reports that.
        stays = self._pooled and self._checked and record.condition is not None
        lingered = record.stage is Stage.DESTROY and not stays and now - record.entered > LINGER
        return self.stopping or (self.healthy and lingered)

    def fit_for_another(self) -> bool:
        """Whether all ranks are at the last gate, and agree that their world is as it was."""
        conditions = {record.condition for record in self.records}
        return self._pooled and self.healthy and len(conditions) == 1 and None not in conditions

    def must_stop(self, now: float) -> bool:
        return now >= self._stop_time()

    def _stop_time(self) -> float:
        # A busy fork server is late with an exit code, and after the stop that death would count for nothing.
        dying = self._stop_at < math.inf and any(record.hung_up for record in self.live())
        return self._stop_at + (FOR_EXIT_CODE if dying else 0)

    def out_of_time(self, now: float) -> bool:
        return now >= self._deadline and self._stop_at == math.inf

    def stop(self, now: float, debug: Iterable[int] = ()) -> list[LiveRecord]:
        """Returns the ranks to interrupt. The first of `debug` that is among them is to be debugged."""
        unfinished = [record for record in self.live() if record.in_test]
        wanted = (self.records[rank] for rank in debug)
        self.to_debug = self._spared = next((record for record in wanted if record in unfinished), None)
        statuses = {one.outcome.status for record in self.records for one in record.incidents.values()}
        if unfinished or statuses != {Status.SKIPPED}:
            self.allow(FOR_TEARDOWN, now)
        self.stopping, self._stop_at, self._kill_at = True, math.inf, now + UNTIL_KILL
        return unfinished

    def blocked(self, now: float) -> list[LiveRecord]:
        """The ranks to kill, because they have not answered the interruption."""
        if now < self._kill_at:
            return []
        spared, self._spared = self._spared, None
        self._kill_at = math.inf if spared is None else now + FOR_DEBUGGER
        return [record for record in self.live() if _silent(record) and record is not spared]


def _silent(record: LiveRecord) -> bool:
    heard = [incident.outcome for incident in record.incidents.values()]
    if not heard:
        return record.in_test
    return heard[-1].status is Status.TIMED_OUT and heard[-1].stage is (record.stage or Stage.IMPORT)
