"""The processes that a command has left in the background, which may yet become ranks."""

from __future__ import annotations

import os
import time
from contextlib import suppress

import psutil

from everyrank._core.system.process_trees import kill_tree
from everyrank._launch.fast_spawn import proxy
from everyrank._launch.fast_spawn.commands import names_launcher, rank_variables
from everyrank._launch.supervisor.policy import FOR_START

IDLE_AFTER = 5.0
"""Seconds in which a process that is starting uses more of the CPU than `_LITTLE`."""
_LITTLE = 0.1


class Leftovers:
    """They are known by the monitor's address in their environment, since their parent may be gone."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._used: dict[psutil.Process, float] = {}
        self._found_some = True
        self.start_over()

    def start_over(self) -> None:
        self._since = self._busy_at = time.monotonic()

    def find(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(proxy.VARIABLE) == self._address:
                    found.append(process)
        return found

    def may_bring_ranks(self) -> bool:
        """A launcher or a rank may for as long as it lives. Anything else may be a server that never ends."""
        found, now = self.find(), time.monotonic()
        # One look could miss a process that forks and exits meanwhile.
        found_before, self._found_some = self._found_some, bool(found)
        for process in found:
            with suppress(psutil.Error):
                used = sum(process.cpu_times()[:4])
                if used > self._used.get(process, 0) + _LITTLE:
                    self._used[process], self._busy_at = used, now
        starting = now < self._busy_at + IDLE_AFTER and now < self._since + FOR_START
        return (starting or any(map(_is_distributed, found))) if found else found_before

    def kill(self, *, every_one: bool) -> None:
        """Launchers and ranks go in any case, since they would wait for peers that have gone."""
        for process in self.find():
            if every_one or _is_distributed(process):
                kill_tree(process.pid)


def _is_distributed(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        has_rank = rank_variables(process.environ()) not in ({}, rank_variables(os.environ))
        return has_rank or names_launcher(process.cmdline())
    return False
