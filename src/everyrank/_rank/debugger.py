"""pdb in a rank, talking through the supervisor, which has the terminal."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType
from typing import Any

from everyrank._model.messages import LeaveTerminal, TakeTerminal, UseTerminal
from everyrank._rank import link


class _Terminal:
    """The debugger's stdin and stdout. An unfinished line is held, so the prompt goes with the read."""

    encoding = "utf-8"

    def __init__(self, line: link.Link) -> None:
        self._link = line
        self._text = ""

    def write(self, text: str) -> int:
        lines, newline, self._text = (self._text + text).rpartition("\n")
        if newline:
            self._link.send(UseTerminal(lines + newline, read=False))
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        prompt, self._text = self._text, ""
        return str(self._link.ask(UseTerminal(prompt, read=True)))


class _Busy:
    """Stands in for the debugger while another rank has the terminal: waiting could block that rank."""

    def set_trace(self, frame: FrameType | None = None) -> None:
        pass

    def runcall(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def acquire(*, post_mortem: bool = False) -> Any:
    """A debugger that has the terminal, or one that does nothing."""
    import pdb

    line = link.current
    if line is None or not line.ask(TakeTerminal(post_mortem)):
        return _Busy()
    holder = line

    class RankDebugger(pdb.Pdb):
        def interaction(self, *args: Any, **kwargs: Any) -> None:
            # A `continue` gave the terminal back, and a breakpoint set in the debugger needs it again.
            if holder.ask(TakeTerminal()):
                super().interaction(*args, **kwargs)

        def set_continue(self) -> None:
            holder.send(LeaveTerminal())
            super().set_continue()

    terminal: Any = _Terminal(line)
    debugger = RankDebugger(stdin=terminal, stdout=terminal, nosigint=True)
    debugger.prompt = f"(Pdb rank {line.rank}) "
    return debugger


def set_trace(*_: Any, **__: Any) -> None:
    acquire().set_trace(sys._getframe(1))


def post_mortem(report: str, traceback: TracebackType | None) -> bool:
    """Returns whether the user quit."""
    debugger = acquire(post_mortem=True)
    if isinstance(debugger, _Busy):
        return False
    debugger.stdout.write(report + "\n")
    debugger.reset()
    debugger.interaction(None, traceback)
    return bool(debugger.quitting)


def install() -> None:
    """`breakpoint()` calls `pdb.set_trace`."""
    import pdb

    pdb.set_trace = set_trace
