"""The processes that met on one store, and the checker's view of them."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from everyrank._core.compat import torch_harnesses
from everyrank._core.model.findings import Finding
from everyrank._core.model.names import name_ranks
from everyrank._core.model.observed import Observed
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.fast_spawn.messages import GroupJoined
from everyrank._launch.fast_spawn.monitored import MonitoredProcess, since_boot
from everyrank._launch.supervisor import stack_dumps
from everyrank._launch.supervisor.clock import Clock
from everyrank._launch.supervisor.connection import drain
from everyrank._launch.supervisor.live_checker import LiveChecker
from everyrank._launch.supervisor.policy import UNTIL_HUNG


class SpawnedWorld:
    def __init__(self, spec: WorldSpec, first: GroupJoined, name: str = "world") -> None:
        self._name = name
        self.members: dict[int, MonitoredProcess] = {}
        self.closed = False
        self._size = spec.size
        self._now = Clock().now
        self._fake = first.fake
        self._checker = LiveChecker(spec, stacks=self._stacks)
        self._stores = {first.epoch: first.store}
        self._first = first.epoch, first.store
        self._trusted = first.store is not None
        self._first_exit = self._stuck_at = math.inf
        self._heard_at: dict[int, float] = {}
        self._counted = False
        self._told: list[Finding] = []

    def admits(self, child: MonitoredProcess, joined: GroupJoined) -> bool:
        """A later launch may use the same file or port."""
        same = (joined.epoch, joined.store) == self._first
        return same and joined.rank not in self.members and child.started < self._first_exit

    def rejoined(self, joined: GroupJoined) -> None:
        # If members part for different stores, their next groups are with processes that we cannot name.
        if self._stores.setdefault(joined.epoch, joined.store) != joined.store or joined.store is None:
            self._trusted = False

    @property
    def live(self) -> dict[int, MonitoredProcess]:
        return {rank: child for rank, child in self.members.items() if child.exit_code is None}

    @property
    def all_ended(self) -> bool:
        return len(self.members) == self._size and all(child.ended for child in self.live.values())

    @property
    def unchecked(self) -> str:
        """Why its calls are not checked, if they are not."""
        if self._trusted:
            return self._checker.evidence.unchecked
        alone = self._fake or len(self.members) < 2
        return "" if alone else "the ranks' store does not tell which processes belong together"

    @property
    def absent(self) -> str:
        """Says which of its ranks never reported to us, if any."""
        missing = set(range(self._size)) - self.members.keys()
        if not missing or self._fake or not self._trusted:
            return ""
        return f"{name_ranks(missing)} of a world of {self._size} could not be followed"

    def read_calls(self) -> None:
        for rank, child in self.members.items():
            if child.process.calls.fileno() >= 0:
                drain(child.process.calls, partial(self._feed, rank))

    def _feed(self, rank: int, data: bytes) -> None:
        self._heard_at[rank] = self._now()
        self._checker.feed(rank, data)

    def ended(self, child: MonitoredProcess, *, cleanly: bool) -> None:
        assert child.rank is not None
        self.read_calls()
        self._first_exit = min(self._first_exit, since_boot())
        self._checker.ended(child.rank, cleanly=cleanly, killed=child.ended is None and not child.crashed)

    def poll(self) -> None:
        self.read_calls()
        self._checker.poll(self._now())
        if self._checker.stuck:
            self._stuck_at = min(self._stuck_at, self._now())

    def hung(self) -> set[int]:
        """The ranks that will never go on."""
        if not self._trusted or self._now() - self._stuck_at < UNTIL_HUNG:
            return set()
        named = self._checker.evidence.convicted
        still = {rank for rank in self.live if self._heard_at.get(rank, 0) <= self._stuck_at}
        return set() if named & self.live.keys() - still else named & still

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.read_calls()
            self._checker.close()

    def take_findings(self) -> list[Finding]:
        """Each only once: some harnesses keep their ranks for several tests."""
        new = [
            finding
            for finding in self._checker.evidence.findings
            if self._trusted and finding not in self._told
        ]
        self._told += new
        return new

    def take_observed(self) -> Observed:
        """Only once, as for findings."""
        counted, self._counted = self._counted, True
        if counted or not self._trusted or not (observed := self._checker.observed()).ranks:
            return Observed()
        return replace(observed, ranks=len(self.members))

    def last_calls(self) -> list[str]:
        return self._checker.last_calls() if self._trusted else []

    def write_trace(self, *, failed: bool) -> list[str]:
        """Returns notes that say where, or why not."""
        return (
            self._checker.write_trace(self._name, lambda problem: None, failed=failed)
            if self._trusted
            else []
        )

    def _stacks(self, ranks: list[int]) -> dict[int, str]:
        lines = {
            rank: child.connection for rank, child in self.live.items() if rank in ranks and child.answers
        }
        dumps = stack_dumps.dump(lines)
        return {rank: torch_harnesses.without_helper_threads(dump) for rank, dump in dumps.items()}
