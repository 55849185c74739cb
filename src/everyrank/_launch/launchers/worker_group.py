"""A world's processes together with all that they need: a store, devices and an environment."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from everyrank._core.compat import name_lookups
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.variables import OUR_RUNS, rank_variables
from everyrank._launch.launchers.fork import hash_seed, shared_hash_seed
from everyrank._launch.supervisor.rank_process import RankProcess
from everyrank._rank import platform

_LOOPBACK = "127.0.0.1"


class Launcher(Protocol):
    def start(self, spec: WorldSpec, environments: Sequence[Mapping[str, str]]) -> list[RankProcess]:
        """One process on this machine for each rank, each waiting for its assignment."""


@dataclass(eq=False)
class WorkerGroup:
    spec: WorldSpec
    processes: list[RankProcess]
    store: tuple[str, int]
    device_indices: tuple[int | None, ...]
    variables: list[dict[str, str]]
    """What each rank has on top of the supervisor's environment."""
    _held: ExitStack
    _restart: Callable[[int], RankProcess]

    @classmethod
    def start(cls, spec: WorldSpec, launcher: Launcher) -> WorkerGroup:
        with ExitStack() as held:
            store, run_id = serve_store(_LOOPBACK, held), new_run_id()
            told = [
                rank_variables(rank, spec.size, spec.local_size, store, run_id) for rank in range(spec.size)
            ]
            group = cls.on_this_machine(spec, launcher, store, told)
            group._held.push(held.pop_all())
            return group

    @classmethod
    def on_this_machine(
        cls,
        spec: WorldSpec,
        launcher: Launcher,
        store: tuple[str, int],
        told: Sequence[Mapping[str, str]],
        network: Mapping[str, str] | None = None,
    ) -> WorkerGroup:
        """`told` has torchrun's variables for each rank. With `network`, there are ranks elsewhere too."""
        with ExitStack() as held:
            reservation = held.enter_context(platform.reserve(spec, loopback=network is None))
            shared = {
                "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
                **(network or {}),
                **reservation.env,
                **spec.env,
            }
            variables = [{**shared, **own} for own in told]
            at_start = [
                {**os.environ, **own, "PYTHONHASHSEED": hash_seed(spec, rank) or shared_hash_seed(spec)}
                for rank, own in enumerate(variables)
            ]
            processes = launcher.start(spec, at_start)

            def restart(rank: int) -> RankProcess:
                return launcher.start(replace(spec, size=1, nodes=1), [at_start[rank]])[0]

            variables = [
                {**own, **process.variables} for own, process in zip(variables, processes, strict=True)
            ]
            return cls(spec, processes, store, reservation.indices, variables, held.pop_all(), restart)

    def restart(self, rank: int) -> RankProcess:
        """A new process in place of one that has died."""
        self._held.callback(self.processes[rank].close)
        self.processes[rank] = self._restart(rank)
        return self.processes[rank]

    def close(self, *, wait: bool = True) -> None:
        """Without `wait` the processes may take some milliseconds more to go, beside the next job."""
        try:
            for process in self.processes:
                process.kill()
            if wait:
                for process in self.processes:
                    process.wait()
        finally:
            for process in self.processes:
                process.close()
            self._held.close()


def new_run_id() -> str:
    return OUR_RUNS + secrets.token_hex(8)


def serve_store(address: str, held: ExitStack) -> tuple[str, int]:
    """Each world has a store of its own, on a socket that is never released in between."""
    import torch
    import torch.distributed as dist

    name_lookups.stop()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family, backlog=1024) as listener:
        port: int = listener.getsockname()[1]
        # The store closes the descriptor.
        serve = partial(
            dist.TCPStore,
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    try:
        # Before torch 2.7, libuv takes no socket of ours.
        servers = [serve(use_libuv=torch.__version__ >= "2.7")]
    except RuntimeError:
        # This build lacks it.
        servers = [serve(use_libuv=False)]
    held.callback(servers.clear)
    return address, port
