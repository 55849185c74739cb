"""Lends the terminal to one rank's debugger, and stops the clock meanwhile."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from everyrank._core.model.messages import Complete
from everyrank._launch.supervisor.clock import Clock


def debugger_attached() -> bool:
    """An IDE's, which may hold a rank at a breakpoint without our knowing."""
    pydevd = sys.modules.get("pydevd")
    return pydevd is not None and getattr(pydevd, "get_global_debugger", lambda: None)() is not None


class Terminal:
    def __init__(self, uncaptured: Callable[[], AbstractContextManager[object]], clock: Clock) -> None:
        self.holder: int | None = None
        self.had_post_mortem = False
        self._uncaptured = uncaptured
        self._clock = clock
        self._lent = ExitStack()

    def take(self, rank: int, *, post_mortem: bool) -> bool:
        if self.holder not in (None, rank) or (post_mortem and self.had_post_mortem):
            return False
        self.had_post_mortem |= post_mortem
        if self.holder is None:
            self.holder, self._clock.running = rank, False
            self._lent.enter_context(self._uncaptured())
        return True

    def leave(self, rank: int | None) -> None:
        if self.holder is not None and self.holder == rank:
            self._clock.now()
            self.holder, self._clock.running = None, True
            self._lent.close()


def read(prompt: str, complete: Callable[[Complete], list[str]]) -> str:
    """An empty string is the end of input, as for a file."""
    try:
        with _completing(complete):
            return input(prompt) + "\n"
    except (EOFError, OSError):
        return ""


@contextmanager
def _completing(complete: Callable[[Complete], list[str]]) -> Iterator[None]:
    try:
        import readline
    except ImportError:
        yield
        return
    words: list[str] = []

    def completer(_: str, index: int) -> str | None:
        if index == 0:
            words[:] = complete(
                Complete(readline.get_line_buffer(), readline.get_begidx(), readline.get_endidx())
            )
        return words[index] if index < len(words) else None

    before = readline.get_completer()
    readline.set_completer(completer)
    readline.parse_and_bind("bind ^I rl_complete" if "libedit" in str(readline.__doc__) else "tab: complete")
    try:
        yield
    finally:
        readline.set_completer(before)
