"""The time by which ranks are judged."""

from __future__ import annotations

import time

_LONGEST_STEP = 0.25


class Clock:
    """Counts the seconds for which the supervisor was there to serve the ranks.

    A supervisor reads it many times a second. After a longer gap it has been suspended, or blocked on its
    own output, and the ranks have been waiting for it.
    """

    def __init__(self) -> None:
        self.running = True
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        if self.running:
            self._seconds += min(self._read_at - before, _LONGEST_STEP)
        return self._seconds
