"""Ends a process together with its descendants."""

from __future__ import annotations

from contextlib import suppress

import psutil


def kill_tree(pid: int) -> None:
    """The process itself goes last, so it may be the caller."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for member in (*root.children(recursive=True), root):
            with suppress(psutil.Error):
                member.kill()
