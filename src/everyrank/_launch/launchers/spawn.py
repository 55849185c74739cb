"""Starts each rank as a new interpreter."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence

from everyrank._core.model.spec import WorldSpec
from everyrank._core.system import oscalls
from everyrank._launch.launchers import detached
from everyrank._launch.launchers.forkserver.client import ForkServer, python_command
from everyrank._launch.supervisor.rank_process import RankProcess


class SpawnLauncher:
    """A fork server without imports starts them, so that a process is left to end them if we are killed."""

    def __init__(self) -> None:
        self._server: ForkServer | None = None
        self._lock = threading.Lock()

    def start(self, spec: WorldSpec, environments: Sequence[Mapping[str, str]]) -> list[RankProcess]:
        if not oscalls.POSIX:
            return detached.start(environments)
        with self._lock:
            if self._server is None or not self._server.answers():
                self.close()
                self._server = ForkServer.fresh(None, os.environ)
            command = python_command("everyrank._rank.worker.entry")
            processes = [self._server.start(command, dict(environment)) for environment in environments]
        for process in processes:
            process.started()
        return processes

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None
