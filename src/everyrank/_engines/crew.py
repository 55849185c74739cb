"""A world's processes together with all that they need: a store, devices and an environment."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from everyrank import _platform
from everyrank._engines.fork import hash_seed, shared_hash_seed
from everyrank._engines.process import Engine, RankProcess
from everyrank._model.spec import WorldSpec
from everyrank._model.variables import rank_variables

_LOOPBACK = "127.0.0.1"


@dataclass(eq=False)
class Crew:
    spec: WorldSpec
    processes: list[RankProcess]
    store: tuple[str, int]
    device_indices: tuple[int | None, ...]
    variables: list[dict[str, str]]
    """What each rank has on top of the supervisor's environment."""
    _held: ExitStack
    _restart: Callable[[int], RankProcess]

    @classmethod
    def start(cls, spec: WorldSpec, engine: Engine) -> Crew:
        with ExitStack() as held:
            reservation = held.enter_context(_platform.reserve(spec))
            store = _LOOPBACK, _serve_store(held)
            run_id = secrets.token_hex(8)
            shared = {
                "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
                **reservation.env,
                **spec.env,
            }
            variables = [
                {**shared, **rank_variables(rank, spec.size, spec.local_size, store, run_id)}
                for rank in range(spec.size)
            ]
            at_start = [
                {**os.environ, **own, "PYTHONHASHSEED": hash_seed(spec, rank) or shared_hash_seed(spec)}
                for rank, own in enumerate(variables)
            ]
            processes = engine.start(spec, at_start)

            def restart(rank: int) -> RankProcess:
                return engine.start(replace(spec, size=1, nodes=1), [at_start[rank]])[0]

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


def _serve_store(held: ExitStack) -> int:
    """Each world has a store of its own, on a socket that is never released in between. Returns its port."""
    import torch
    import torch.distributed as dist

    with socket.create_server((_LOOPBACK, 0), backlog=1024) as listener:
        port: int = listener.getsockname()[1]
        # The store closes the descriptor.
        serve = partial(
            dist.TCPStore,
            _LOOPBACK,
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
    return port
