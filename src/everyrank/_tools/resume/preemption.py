"""Ends a rank as a preemption would, but at a known step, so that the result is the same every time."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from pathlib import Path
from typing import Any

from everyrank._core.system import oscalls, patching

_PATIENCE = 10.0
"""Seconds for work in the background, which may be of a kind that never ends."""
_FOR_PEERS = 120.0


def kill() -> None:
    oscalls.flush_output()
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def kill_together(folder: Path, rank: int, ranks: Collection[int]) -> None:
    """A rank that died first would have the others stopped, perhaps in the middle of a save."""
    (folder / f"ready-{rank}").touch()
    deadline = time.monotonic() + _FOR_PEERS
    while not all((folder / f"ready-{peer}").exists() for peer in ranks) and time.monotonic() < deadline:
        time.sleep(0.005)
    kill()


def handles_sigterm() -> bool:
    return callable(signal.getsignal(signal.SIGTERM))


class Background:
    """The threads and futures that training has started, such as an asynchronous save's."""

    def __init__(self, in_training: Callable[[], bool]) -> None:
        self._in_training = in_training
        self._waits: list[Callable[[float], object]] = []
        self._thread = threading.local()

    def install(self) -> None:
        patching.wrap(futures.ThreadPoolExecutor, "submit", self._noting_future)
        patching.wrap(threading.Thread, "start", self._noting_thread)

    def settle(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._waits:
            self._waits.pop()(max(0.0, deadline - time.monotonic()))

    def _noting_future(self, submit: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._thread.submits = True
            try:
                future = submit(*args, **kwargs)
            finally:
                self._thread.submits = False
            if self._in_training():
                self._waits.append(lambda seconds: futures.wait([future], seconds))
            return future

        return noted

    def _noting_thread(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def noted(thread: threading.Thread) -> None:
            start(thread)
            # An executor's thread outlives its work.
            if self._in_training() and not thread.daemon and not getattr(self._thread, "submits", False):
                self._waits.append(thread.join)

        return noted
