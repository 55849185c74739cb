"""The thread on which tests run, as the one that waits for the ranks."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

import psutil

from everyrank._core.model.errors import RankFailedError
from everyrank._core.system import oscalls, patching
from everyrank._launch.fast_spawn import proxy
from everyrank._launch.fast_spawn.endless_waits import Hang, endless
from everyrank._launch.fast_spawn.exit_statuses import StatusWatcher
from everyrank._launch.fast_spawn.monitor import Monitor


class MainThreadWaiter:
    def __init__(self, peers: Callable[[], Iterable[subprocess.Popen[Any]]]) -> None:
        """`peers` gives the other ranks of a world in which this process is a rank."""
        self._peers = peers
        self._hang: Hang | None = None
        self._signalled: set[int] = set()

    def watch(self, monitor: Monitor) -> Callable[[], None]:
        """Tells `monitor` which processes the test ends, and whose failure it sees. Returns its undo."""

        def hear(sender: int, target: int, number: int, at: float) -> None:
            self._signalled.add(target)
            monitor.note_signal(sender, target, number, at)

        undo = ExitStack()
        for step in (*proxy.watch_signals(patching.wrap, hear), StatusWatcher(monitor.note_judged).install()):
            undo.callback(step)
        return undo.close

    def next_test(self) -> None:
        self._signalled = set()

    def would_wait_for_ever(self, hang: Hang) -> bool:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        # A launcher that the test has told to stop will end its ranks, though that may take it a while.
        return hang.includes_us or (not self._signalled & hang.held_up and endless(frame, hang))

    def release(self, hang: Hang) -> None:
        if hang.includes_us:
            # Its peers' death ends this rank's wait. Lightning would kill pytest if it saw their codes.
            for peer in self._peers():
                peer.returncode = 0
            return
        self._hang = hang
        if oscalls.STOP_SIGNAL is not None and signal.getsignal(oscalls.STOP_SIGNAL) == self.interrupt:
            oscalls.signal_main_thread(os.getpid(), oscalls.STOP_SIGNAL)
        for launcher in hang.launchers:
            with suppress(psutil.Error):
                launcher.kill()

    def interrupt(self, _: int, frame: FrameType | None) -> None:
        """The handler of the signal that gets the test out of its wait."""
        __tracebackhide__ = True
        hang, self._hang = self._hang, None
        if hang is not None and endless(frame, hang):
            raise RankFailedError("The ranks were stopped, because they would have hung.")
