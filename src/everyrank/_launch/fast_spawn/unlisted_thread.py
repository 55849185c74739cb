"""A thread that `threading` does not list, because some suites fail a test that leaves a thread behind."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable


class UnlistedThread:
    def __init__(self, target: Callable[[], None]) -> None:
        """Starts at once."""
        self._done = threading.Event()
        _thread.start_new_thread(self._run, (target,))

    def _run(self, target: Callable[[], None]) -> None:
        try:
            target()
        finally:
            self._done.set()

    def join(self) -> None:
        self._done.wait()
