"""Machine-wide locks that the kernel releases when their process ends."""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import sys
import tempfile
from collections.abc import Callable

Release = Callable[[], None]

_sockets: set[socket.socket] = set()


def try_lock(name: str) -> Release | None:
    """Take the lock and return what releases it, or None if it is taken, also by this process."""
    user = os.getuid() if hasattr(os, "getuid") else 0
    key = f"everyrank-{user}-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    return _bind(key) if sys.platform == "linux" else _lock_file(key)


def _bind(key: str) -> Release | None:
    """A name in the abstract socket namespace has one owner and no file. Nothing listens on it."""
    lock = socket.socket(socket.AF_UNIX)
    _sockets.add(lock)

    def release() -> None:
        _sockets.discard(lock)
        lock.close()

    try:
        lock.bind(f"\0{key}")
    except OSError as error:
        release()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return release


def _lock_file(key: str) -> Release | None:
    from filelock import FileLock, Timeout

    lock = FileLock(os.path.join(tempfile.gettempdir(), f"{key}.lock"), thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock.release


def _drop_inherited() -> None:
    """A fork server that is forked during a lease would otherwise hold the lock for its whole life."""
    while _sockets:
        _sockets.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)
