"""Starts each rank as a copy of a fork server that has done the imports."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module

from everyrank._core.model.shared_hardware import Hardware, inherited_hardware
from everyrank._core.model.spec import WorldSpec, derive_seed
from everyrank._core.system.debug_log import log
from everyrank._launch.launchers.forkserver.client import ForkServer, WarmUp
from everyrank._launch.supervisor.rank_process import RankProcess, StartError
from everyrank._rank.platform import node_gpus

_Kind = tuple[str | None, Hardware | None]
"""What a fork cannot change: the hash seed, and the GPUs that modules saw as they were imported."""


def hash_seed(spec: WorldSpec, rank: int) -> str | None:
    """None where any seed will do, so long as all ranks share it."""
    if spec.hash_seeds == 1:
        return None
    # By the count of set bits, so that every axis of a mesh mixes the seeds.
    return str(derive_seed(spec.seed, "hash", rank.bit_count() % spec.hash_seeds))


def shared_hash_seed(spec: WorldSpec) -> str:
    given = os.environ.get("PYTHONHASHSEED", "")
    return given if given.isdigit() else str(derive_seed(spec.seed, "hash", 0))


class ForkLauncher:
    """Keeps one server of each kind, and replaces one that has died."""

    def __init__(self, warm_up: WarmUp, first: ForkServer | None = None) -> None:
        self._warm_up = warm_up
        self._servers: dict[_Kind, ForkServer] = {}
        if first is not None:
            self._servers[None, inherited_hardware(os.environ)] = first
        self._lock = threading.RLock()

    def first_server(self, spec: WorldSpec) -> ForkServer:
        """Once it has been warmed."""
        return self._servers[None, spec.hardware]

    def needs_only_first_server(self, spec: WorldSpec) -> bool:
        return spec.hash_seeds == 1 and spec.hardware == inherited_hardware(os.environ)

    def servers(self, spec: WorldSpec) -> list[ForkServer]:
        """Each rank's server, which may still be making its imports."""
        with self._lock:
            kinds = [(hash_seed(spec, rank), spec.hardware) for rank in range(spec.size)]
            for kind in set(kinds):
                if kind in self._servers and not self._servers[kind].answers():
                    log.debug("replacing fork server %d, which does not answer", self._servers[kind].pid)
                    self._servers.pop(kind).close()
                if kind not in self._servers:
                    environment = {**os.environ, "PYTHONHASHSEED": kind[0] or shared_hash_seed(spec)}
                    environment.setdefault("OMP_NUM_THREADS", "1")
                    environment |= node_gpus.environment(spec.hardware, environment)
                    self._servers[kind] = ForkServer.fresh(self._warm_up, environment)
            return [self._servers[kind] for kind in kinds]

    def warm(self, spec: WorldSpec) -> list[ForkServer]:
        """Raises Unforkable if a server turns out to be unsafe to fork."""
        with self._lock:
            servers = self.servers(spec)
            # The world's store will need it, and now it is imported side by side with the servers' own.
            import_module("torch.distributed")
            for server in set(servers):
                server.wait_until_warm()
            return servers

    def start(self, spec: WorldSpec, environments: Sequence[Mapping[str, str]]) -> list[RankProcess]:
        with self._lock:
            try:
                return _take(self.warm(spec))
            except (StartError, EOFError):
                log.debug("replacing the fork servers, since one of them or a spare rank has just died")
                self.close()
                return _take(self.warm(spec))

    def close(self) -> None:
        with self._lock:
            while self._servers:
                self._servers.popitem()[1].close()


@dataclass(frozen=True)
class LayerLauncher:
    layer: ForkServer
    base: ForkLauncher

    def start(self, spec: WorldSpec, environments: Sequence[Mapping[str, str]]) -> list[RankProcess]:
        try:
            return self.layer.take(spec.size)
        except (StartError, EOFError):
            return self.base.start(spec, environments)


def _take(servers: list[ForkServer]) -> list[RankProcess]:
    """A process from each."""
    with ExitStack() as undo:
        taken = {}
        for server, count in Counter(servers).items():
            taken[server] = server.take(count)
            for process in taken[server]:
                undo.callback(process.close)
        undo.pop_all()
    return [taken[server].pop(0) for server in servers]
