"""Starts and stops `torch.distributed.rpc` in a rank, so that no peer's failure can hang it."""

from __future__ import annotations

import threading
import warnings
from concurrent.futures import Future, wait

from torch.distributed import rpc

from everyrank._core.model.errors import UsageError
from everyrank._core.model.messages import Entered
from everyrank._core.model.outcomes import Stage
from everyrank._rank.worker.link import Link
from everyrank._rank.worker.world import World

_POLL = 0.05


def start(world: World, link: Link) -> tuple[str, ...]:
    """Returns the workers' names in rank order. They meet through the supervisor's store."""
    if threading.current_thread() is not threading.main_thread():
        raise UsageError(
            'A process can hold only one RPC worker, so threads cannot be ranks. Use engine="fork".'
        )
    names = tuple(f"worker{rank}" for rank in range(world.size))
    link.serving = True
    with warnings.catch_warnings():
        # torch warns of its own call, which would fail a project that turns warnings into errors.
        warnings.filterwarnings("ignore", "You are using a Backend")
        rpc.init_rpc(names[world.rank], rank=world.rank, world_size=world.size)
    return names


def stop(link: Link) -> None:
    """After a failure the agent is left to end with its process: even a local shutdown waits for handlers."""
    if not _running() or not _peers_healthy(link):
        return
    # A shutdown waits without end for a peer that has died, so this thread keeps asking the supervisor.
    stopped: Future[None] = Future()
    threading.Thread(target=_shut_down, args=(stopped,), name="everyrank-rpc-shutdown", daemon=True).start()
    while not wait([stopped], _POLL).done:
        if not _peers_healthy(link):
            return
    stopped.result()


def _running() -> bool:
    try:
        rpc.get_worker_info()
    except RuntimeError:
        return False
    return True


def _peers_healthy(link: Link) -> bool:
    """Waits until every rank has left the test's body."""
    link.healthy = link.healthy and link.ask(Entered(Stage.TEARDOWN, waits=True)).healthy
    return link.healthy


def _shut_down(stopped: Future[None]) -> None:
    try:
        rpc.shutdown()
    except BaseException as error:
        stopped.set_exception(error)
    else:
        stopped.set_result(None)
