"""Lends the terminal to one rank's debugger, and stops the clock meanwhile."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from everyrank._model.messages import LeaveTerminal, TakeTerminal, UseTerminal


def debugger_attached() -> bool:
    """An IDE's, which may hold a rank at a breakpoint without our knowing."""
    pydevd = sys.modules.get("pydevd")
    return pydevd is not None and getattr(pydevd, "get_global_debugger", lambda: None)() is not None


class Terminal:
    def __init__(self, uncaptured: Callable[[], AbstractContextManager[object]]) -> None:
        self.holder: int | None = None
        self._uncaptured = uncaptured
        self._lent = ExitStack()
        self._since = 0.0
        self._paused = 0.0
        self._had_post_mortem = False

    def clock(self) -> float:
        """Seconds, without those spent in a debugger."""
        return (time.monotonic() if self.holder is None else self._since) - self._paused

    def serve(self, rank: int, request: object, answer: Callable[[object], None]) -> None:
        match request:
            case TakeTerminal(post_mortem=post_mortem):
                answer(self._take(rank, post_mortem=post_mortem))
            case UseTerminal(text=prompt, read=True):
                answer(_read(prompt))
            case UseTerminal(text=text):
                print(text, end="", flush=True)
            case LeaveTerminal():
                self.leave(rank)

    def _take(self, rank: int, *, post_mortem: bool) -> bool:
        if self.holder not in (None, rank) or (post_mortem and self._had_post_mortem):
            return False
        self._had_post_mortem |= post_mortem
        if self.holder is None:
            self.holder, self._since = rank, time.monotonic()
            self._lent.enter_context(self._uncaptured())
        return True

    def leave(self, rank: int | None) -> None:
        if self.holder is not None and self.holder == rank:
            self.holder = None
            self._paused += time.monotonic() - self._since
            self._lent.close()


def _read(prompt: str) -> str:
    """An empty string is the end of input, as for a file."""
    try:
        return input(prompt) + "\n"
    except (EOFError, OSError):
        return ""
