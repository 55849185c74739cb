"""Lets a fork copy, while it waits for its job, the pages that an earlier fork of its server wrote to.

Copying them one fault at a time is a third of a small test. No byte of any page changes. A kernel before
5.14 refuses, which costs little.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import select
from array import array
from contextlib import suppress

_PAGE = mmap.PAGESIZE
_MADV_POPULATE_WRITE = 23
_WRITABLE_REGION = r"(?m)^(\w+)-(\w+) rw-p "
_ENTRY = 8
"""The bytes that /proc/self/pagemap has for a page. The last holds its flags."""
_IS_OWN_COPY = bytes(flags & 0b1010_0001 == 0b1000_0001 for flags in range(256))
"""By those flags: present, not a file's, and mapped by one process alone."""
_MOST_PAGES = 8192
_LONGEST_RUN = 64
"""A longer one is some test's own data."""
_LARGEST_REGION = 1 << 30
_BATCH = 512

_sample: tuple[WrittenPages, list[tuple[int, int]]] | None = None
"""In the fork that is to record: where to, and the regions that it shares with later forks."""


class WrittenPages:
    """Made in a server, and shared with its forks."""

    def __init__(self) -> None:
        # The count of the words that are in use, and then the address and the length of each run of pages.
        self._words = memoryview(mmap.mmap(-1, 8 * (1 + 2 * _MOST_PAGES))).cast("Q")
        signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
        self._madvise = signature(("madvise", ctypes.CDLL(None)))

    def copy_until_readable(self, channel: int) -> None:
        words, poll = self._words[1 : self._words[0]], select.poll()
        poll.register(channel, select.POLLIN)
        for at in range(0, len(words), 2):
            if at % _BATCH == 0 and poll.poll(0):
                return
            self._madvise(words[at], words[at + 1], _MADV_POPULATE_WRITE)

    def take_as_sample(self) -> None:
        """In place of copying, after which every page would seem written."""
        global _sample
        with open("/proc/self/maps", errors="replace") as maps:
            regions = re.findall(_WRITABLE_REGION, maps.read())
        _sample = self, [(int(first, 16), int(last, 16) - int(first, 16)) for first, last in regions]

    def write_down(self, regions: list[tuple[int, int]]) -> None:
        runs = []
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for start, size in regions:
                size = min(size, _LARGEST_REGION)
                entries = os.pread(pagemap.fileno(), size // _PAGE * _ENTRY, start // _PAGE * _ENTRY)
                own = entries[_ENTRY - 1 :: _ENTRY].translate(_IS_OWN_COPY)
                runs += [(start + run.start() * _PAGE, len(run[0])) for run in re.finditer(b"\1+", own)]
        words, left = array("Q", [0]), _MOST_PAGES
        for address, pages in runs:
            if pages <= min(left, _LONGEST_RUN):
                words.extend((address, pages * _PAGE))
                left -= pages
        words[0] = len(words)
        self._words[: len(words)] = words


def record() -> None:
    """Called by a fork that has done its job."""
    global _sample
    if _sample is not None:
        (pages, regions), _sample = _sample, None
        # Some sandboxes have no pagemap.
        with suppress(OSError):
            pages.write_down(regions)
