"""The calls that differ between operating systems."""

from __future__ import annotations

import ctypes
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

LINUX = sys.platform == "linux"
POSIX = os.name == "posix"

# Real-time signals leave SIGUSR1 and SIGUSR2 to the code under test. Windows has neither kind.
STOP_SIGNAL: int | None = None
STACKS_SIGNAL: int | None = None
if LINUX:
    STOP_SIGNAL, STACKS_SIGNAL = signal.SIGRTMIN + 9, signal.SIGRTMIN + 10
elif POSIX:
    STOP_SIGNAL, STACKS_SIGNAL = signal.SIGUSR2, signal.SIGUSR1

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25
_HUGE_PAGE_KB = 2048
_ANONYMOUS_REGION = r"(?m)^(\w+)-(\w+) rw-p \w+ 00:00 0 +(?:\[heap\])?\n(?:.*\n)*?Anonymous: +(\d+) kB"


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def die_with_parent(on: bool = True) -> None:
    if LINUX:
        _libc().prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL) if on else 0, 0, 0, 0)


def adopt_orphans() -> None:
    """Makes this process the parent of descendants that lose theirs, so that no daemon escapes."""
    if LINUX:
        _libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def use_huge_pages() -> None:
    """Moves this process's data into huge pages, so that a fork and its exit handle 512 times fewer entries.

    A child that writes still copies only a small page. A kernel before 6.1 refuses, which costs nothing.
    """
    if LINUX:
        with open("/proc/self/smaps", errors="replace") as smaps:
            regions = re.findall(_ANONYMOUS_REGION, smaps.read())
        for first, last, used_kb in regions:
            start, size = int(first, 16), int(last, 16) - int(first, 16)
            # The gaps in a sparse region would be filled.
            if int(used_kb) >= max(_HUGE_PAGE_KB, size // 1024 // 2):
                _libc().madvise(ctypes.c_size_t(start), ctypes.c_size_t(size), _MADV_COLLAPSE)


def signal_main_thread(pid: int, number: int) -> None:
    """Any thread may take a signal that is sent to a process, and the main one would carry on meanwhile."""
    if LINUX and hasattr(_libc(), "tgkill"):
        _libc().tgkill(pid, pid, int(number))
    else:
        os.kill(pid, number)


def descriptors() -> set[str]:
    """What this process has open. Not by number, since a number is used again."""
    if not LINUX:
        return set()
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            found.add(os.readlink(f"/proc/self/fd/{number}"))
    return found


def holds_nothing_but(harmless: set[str]) -> bool:
    """Whether this process has no child, port, lock or file that a test after it could run into."""
    if not LINUX:
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return descriptors() <= harmless
    return False


def remove_openmp_file(pid: int) -> None:
    """LLVM's and Intel's OpenMP keep one for each process, and only a normal exit removes it."""
    with suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


@contextmanager
def locked(folder: str | os.PathLike[str]) -> Iterator[None]:
    """One process at a time. Locking a folder leaves no lock file in it."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        try:
            if stream is not None:
                stream.flush()
        except (OSError, ValueError, AttributeError):
            pass
    if POSIX:
        _libc().fflush(None)


def describe_exit(code: int | None, lost_with: str = "its fork server") -> str:
    if code is None:
        return f"was lost with {lost_with}"
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
