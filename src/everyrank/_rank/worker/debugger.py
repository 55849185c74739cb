"""pdb in a rank, talking through the supervisor, which has the terminal."""

from __future__ import annotations

import functools
import sys
from contextlib import suppress
from types import TracebackType
from typing import Any

from everyrank._core.model.messages import Complete, Completions, LeaveTerminal, TakeTerminal, UseTerminal
from everyrank._core.model.outcomes import Status
from everyrank._core.system import patching
from everyrank._core.system.frames import is_harness_file, is_users_file
from everyrank._rank.worker import exceptions, link


class _RemoteTerminal:
    """A debugger's stdin and stdout. An unfinished line is held, so the prompt goes with the read."""

    encoding = "utf-8"

    def __init__(self, to_supervisor: link.Link, debugger: Any) -> None:
        self._link = to_supervisor
        self._debugger = debugger
        self._text = ""
        self._taken = False

    def take(self) -> bool:
        self._taken = bool(self._link.ask(TakeTerminal()))
        return self._taken

    def leave(self) -> None:
        if self._taken:
            self._taken = False
            self._link.send(LeaveTerminal())

    def write(self, text: str) -> int:
        self._text += text
        if self._taken and "\n" in self._text:
            lines, newline, self._text = self._text.rpartition("\n")
            self._link.send(UseTerminal(lines + newline, read=False))
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        prompt, self._text = self._text, ""
        answer = self._link.ask(UseTerminal(prompt, read=True))
        while isinstance(answer, Complete):
            answer = self._link.ask(Completions(_completions(self._debugger, answer)))
        return str(answer)


def _completions(debugger: Any, request: Complete) -> list[str]:
    """What pdb would give readline, which is in the supervisor."""
    line, begin, end = request.line, request.begin, request.end
    before = line[:begin].split()
    # A line that begins with no command is an expression, as after `p`.
    sources = (
        [getattr(debugger, f"complete_{before[0]}", debugger.complete_p)]
        if before
        else [debugger.completenames, debugger.complete_p]
    )
    words = set()
    for source in sources:
        # It evaluates the user's attributes. readline, too, ignores what a completer raises.
        with suppress(Exception):
            words.update(source(line[begin:end], line, begin, end))
    return sorted(words)


def acquire() -> Any:
    import pdb

    return pdb.Pdb()


def set_trace(*_: Any, **__: Any) -> None:
    acquire().set_trace(sys._getframe(1))


def post_mortem(to_supervisor: link.Link, error: BaseException, report: str | None = None) -> bool:
    """Opens the debugger where `error` was raised, if the supervisor agrees. True if the user quit."""
    import bdb

    status = exceptions.describe(error, to_supervisor.rank, to_supervisor.stage, "").status
    stopped = status is Status.STOPPED or exceptions.lost_peer(error)
    traceback = _trimmed(error.__traceback__, to_users_code=stopped)
    if traceback is None or status is Status.SKIPPED or isinstance(error, bdb.BdbQuit):
        return False
    if not to_supervisor.ask(TakeTerminal(post_mortem=True, stopped=stopped)):
        return False
    debugger = acquire()
    what = "was stopped here:" if stopped else f"failed:\n{report or exceptions.render(error)}"
    debugger.message(f"\nRank {to_supervisor.rank} {what}")
    debugger.reset()
    debugger.interaction(None, traceback)
    to_supervisor.send(LeaveTerminal())
    return bool(debugger.quitting)


def _trimmed(traceback: TracebackType | None, *, to_users_code: bool) -> TracebackType | None:
    """Without the harness's frames, so that the prompt opens in the test."""
    entries = []
    while traceback is not None:
        if not is_harness_file(traceback.tb_frame.f_code.co_filename):
            entries.append(traceback)
        traceback = traceback.tb_next
    users = [at for at, entry in enumerate(entries) if is_users_file(entry.tb_frame.f_code.co_filename)]
    for entry in reversed(entries[: users[-1] + 1] if to_users_code and users else entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def install() -> None:
    """Changes the class itself, since `dist.breakpoint()` and others make a debugger of their own."""
    import pdb

    make, interact, go_on = pdb.Pdb.__init__, pdb.Pdb.interaction, pdb.Pdb.set_continue

    @functools.wraps(make)
    def made(self: Any, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        # One that was given streams, such as a socket's, keeps them.
        if self.use_rawinput and link.current is not None:
            self.stdin = self.stdout = _RemoteTerminal(link.current, self)
            self.use_rawinput, self.nosigint = False, True
            self.prompt = f"(Pdb rank {link.current.rank}) "

    def interaction(self: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self.stdout, _RemoteTerminal) or self.stdout.take():
            interact(self, *args, **kwargs)
        else:
            # Another rank has the terminal, and waiting for it could block that rank.
            go_on(self)

    def set_continue(self: Any) -> None:
        if isinstance(self.stdout, _RemoteTerminal):
            self.stdout.leave()
        go_on(self)

    for name, method in (("__init__", made), ("interaction", interaction), ("set_continue", set_continue)):
        patching.replace(pdb.Pdb, name, method)
    # `breakpoint()` calls this, and pytest has put its own there.
    patching.replace(pdb, "set_trace", set_trace)
