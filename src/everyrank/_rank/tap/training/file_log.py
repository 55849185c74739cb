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
from multiprocessing import connection, synchronize
from types import FrameType
from typing import Any, Literal

import torch.distributed as dist

from everyrank._core.compat import torch_groups
from everyrank._core.system import frames, patching
from everyrank._rank.tap.call_log import CallLog
from everyrank._rank.tap.training import user_lines
from everyrank._rules.advice.observations import FileAccess, Place

_MOST_FOR_LINE = 256
_MOST_REPEATS = 8
"""What a loop does to one file shows in its first rounds."""
_OWN_BUSINESS = re.compile(r"importlib|linecache|[\\/](_dynamo|_inductor|triton|coverage)[\\/]|cpp_extension")


class FileLog:
    def __init__(self, calls: CallLog, node: str, emit: Callable[[object], None]) -> None:
        self._calls, self._node, self._emit = calls, node, emit
        self._began = time.time() - 1
        self._counts: Counter[Hashable] = Counter()
        self._last_at: dict[Hashable, int] = {}
        self._waited_at = -1

    def waited(self) -> None:
        self._waited_at = self._calls.count

    def opened(self, file: object, flags: str) -> None:
        if not isinstance(file, str | os.PathLike) or (place := _for_the_user(sys._getframe())) is None:
            return
        mode: Literal["read", "write", "append"] = (
            "append" if "a" in flags else "write" if "w" in flags or "+" in flags else "read"
        )
        # An exclusive creation is how ranks agree on who goes first.
        if "x" in flags:
            self.waited()
        # The files of a dataset are counted apart, so that they do not crowd out a checkpoint.
        line = place, mode, mode == "read" and self._is_old(file)
        if self._counts[line] >= _MOST_FOR_LINE:
            return
        path, calls = os.path.realpath(os.fsdecode(file)), self._calls
        if path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/"):
            return
        if self._counts[line, path] >= _MOST_REPEATS or self._last_at.get((path, mode)) == calls.count:
            return
        self._counts.update((line, (line, path)))
        self._last_at[path, mode] = calls.count
        from_anyone = calls.latest is not None and calls.latest.from_anyone
        guarded = self._waited_at == calls.count or from_anyone or torch_groups.serves_rpc()
        self._emit(
            FileAccess(path, mode, place, calls.count, *calls.take_spans(), guarded, self._node, time.time())
        )

    def finish(self) -> None:
        """The calls after a rank's last access still pass on what it did, and what it heard."""
        self._emit(FileAccess("", "read", None, self._calls.count, *self._calls.take_spans()))

    def _is_old(self, file: str | os.PathLike[Any]) -> bool:
        try:
            return os.path.getmtime(file) < self._began
        except (OSError, ValueError):
            return False


def _for_the_user(frame: FrameType | None) -> Place:
    """The user's line, unless an import, the compiler or a traceback with its cache lies between."""
    while frame is not None and frames.kinds[frame.f_code.co_filename] < frames.USER:
        if _OWN_BUSINESS.search(frame.f_code.co_filename):
            return None
        frame = frame.f_back
    return user_lines.here(frame)


class _Open:
    """Stands in for `open`. As a function it would become a method of any class that keeps it."""

    def __init__(self, original: Callable[..., Any], opened: Callable[[object, str], None]) -> None:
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


def patch_open(opened: Callable[[object, str], None]) -> None:
    """An audit hook would see more, but it slows every `id()` and every look at a frame."""
    ours = _Open(io.open, opened)
    # In Python 3.10, pathlib has an `open` of its own.
    for home in (builtins, io, getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)):
        if getattr(home, "open", None) is ours._original:
            patching.replace(home, "open", ours)


def other_waits() -> list[tuple[Any, str]]:
    """The ways in which a rank can wait for another without a collective."""
    # Not `Store` itself, whose C++ would take our wrapper for a Python subclass's method, and call it again.
    stores = (dist.TCPStore, dist.FileStore, dist.PrefixStore)
    waits: list[tuple[Any, str]] = [
        *((store, name) for store in stores for name in ("get", "wait", "check", "multi_get")),
        (synchronize.Condition, "wait"),
        (connection.Connection, "recv"),
        (connection.Connection, "recv_bytes"),
    ]
    if os.name == "posix":
        import fcntl

        waits += [(fcntl, "flock"), (fcntl, "lockf")]
    return waits
