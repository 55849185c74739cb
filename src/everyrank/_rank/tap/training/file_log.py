"""Notes each file that the user's code opens, and the calls that the rank made in between."""

from __future__ import annotations

import builtins
import functools
import io
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from multiprocessing import connection, synchronize
from pathlib import PurePath
from types import FrameType
from typing import Any, Literal

from everyrank._core.compat import torch_groups
from everyrank._core.system import frames, patching
from everyrank._rank.tap.training import user_lines
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rules.advice.observations import FileAccess, LockFile
from everyrank._rules.checker.calls import Line

_MOST_FOR_LINE = 256
_MOST_REPEATS = 8
"""What a loop does to one file shows in its first rounds."""
_OWN_BUSINESS = re.compile(r"importlib|linecache|[\\/](_dynamo|_inductor|triton|coverage)[\\/]|cpp_extension")


class FileLog(Log):
    subject = "files"

    def __init__(self, observer: Observer, node: str) -> None:
        super().__init__(observer)
        self._calls, self._node, self._emit = observer.calls, node, observer.emit
        self._latest = ""
        self._began = time.time() - 1
        self._counts: Counter[Hashable] = Counter()
        self._last_at: dict[Hashable, int] = {}
        self._waited_at = -1

    def waited(self) -> None:
        self._waited_at = self._calls.count

    def locking(self, file: Any) -> None:
        """A file that is opened and then locked may be opened by any number of ranks at once."""
        self.waited()
        with suppress(OSError, TypeError, ValueError):
            descriptor = file.fileno() if type(file).__module__ == "_io" else file
            if self._latest and os.path.samestat(os.fstat(descriptor), os.stat(self._latest)):
                self._emit(LockFile(self._latest))
                self._latest = ""

    def saving(self, _: object, path: object) -> None:
        self.opened(path, "w")

    def opened(self, file: object, flags: str) -> None:
        if not isinstance(file, str | bytes | PurePath) or not (lines := _for_the_user(sys._getframe())):
            return
        mode: Literal["read", "write", "append"] = (
            "append" if "a" in flags else "write" if "w" in flags or "+" in flags else "read"
        )
        # An exclusive creation is how ranks agree on who goes first.
        if "x" in flags:
            self.waited()
        # The files of a dataset are counted apart, so that they do not crowd out a checkpoint.
        line = lines[0], mode, mode == "read" and self._is_old(file)
        if self._counts[line] >= _MOST_FOR_LINE:
            return
        path, calls = os.path.realpath(os.fsdecode(file)), self._calls
        if path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/"):
            return
        if self._counts[line, path] >= _MOST_REPEATS or self._last_at.get((path, mode)) == calls.count:
            return
        self._latest = path
        self._counts.update((line, (line, path)))
        self._last_at[path, mode] = calls.count
        from_anyone = calls.latest is not None and calls.latest.from_anyone
        guarded = self._waited_at == calls.count or from_anyone or torch_groups.serves_rpc()
        self._emit(
            FileAccess(path, mode, lines, calls.count, *calls.take_spans(), guarded, self._node, time.time())
        )

    def settle(self) -> None:
        """The calls after a rank's last access still pass on what it did, and what it heard."""
        self._emit(FileAccess("", "read", (), self._calls.count, *self._calls.take_spans()))

    def _is_old(self, file: str | bytes | PurePath) -> bool:
        try:
            return os.path.getmtime(file) < self._began
        except (OSError, ValueError):
            return False


def _for_the_user(frame: FrameType | None) -> tuple[Line, ...]:
    """The user's lines, unless an import, the compiler or a traceback with its cache lies between."""
    while frame is not None and frames.kinds[frame.f_code.co_filename] < frames.USER:
        if _OWN_BUSINESS.search(frame.f_code.co_filename):
            return ()
        frame = frame.f_back
    return user_lines.stack(frame) if frame else ()


class _Open:
    """Stands in for `open`. As a function it would become a method of any class that keeps it."""

    def __init__(self, original: Callable[..., Any], opened: Callable[..., object]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._opened = original, opened
        # Where pickle looks for it. From Python 3.12 the original names `_io`, which keeps the original.
        self.__module__ = "io"

    def __call__(self, file: object, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # An opener need not open the path that it is given, and that of `tempfile` does not.
        if kwargs.get("opener") is None:
            self._opened(file, str(mode))
        return self._original(file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        return "open"


def patch_open(opened: Callable[..., object]) -> None:
    """An audit hook would see more, but it slows every `id()` and every look at a frame."""
    ours = _Open(io.open, opened)
    for home in (builtins, io):
        if home.open is ours._original:
            patching.replace_file_function(home, "open", ours)


def other_waits() -> list[tuple[Any, str]]:
    """The ways in which a rank can wait for another without a collective."""
    stores = torch_groups.store_classes()
    return [
        *((store, name) for store in stores for name in ("get", "wait", "check", "multi_get")),
        (synchronize.Condition, "wait"),
        (connection.Connection, "recv"),
        (connection.Connection, "recv_bytes"),
    ]


def locks() -> list[tuple[Any, str]]:
    if os.name != "posix":
        return []
    import fcntl

    return [(fcntl, "flock"), (fcntl, "lockf")]
