"""The folder that holds the captures, which can take gigabytes, for no longer than they are needed."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
_folders: dict[str, Callable[[str], None]] = {}


@contextmanager
def capture_folder(rescue: Callable[[str], None] = lambda folder: None) -> Iterator[str]:
    """It is removed also if a signal ends this process, unless the program has a handler for that.

    Then `rescue` is given the folder first, since no `finally` runs.
    """
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in _ENDINGS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, _remove_and_end)
    try:
        with tempfile.TemporaryDirectory(prefix="everyrank-parity-") as outer:
            _folders[outer] = rescue
            os.mkdir(folder := os.path.join(outer, "captures"))
            yield folder
    finally:
        for gone in [name for name in _folders if not os.path.exists(name)]:
            del _folders[gone]
        if taken:
            _restore()


def _remove_and_end(number: int, frame: object) -> None:
    for outer, rescue in _folders.items():
        # The ranks may still be writing, and cannot once their folder has another name.
        if os.path.exists(folder := os.path.join(outer, "captures")):
            os.rename(folder, ended := os.path.join(outer, "ended"))
            rescue(ended)
        shutil.rmtree(outer, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _restore() -> None:
    for number in _ENDINGS:
        if signal.getsignal(number) is _remove_and_end:
            signal.signal(number, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)
