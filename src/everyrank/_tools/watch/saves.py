"""Waits until a file is saved or Enter is pressed."""

from __future__ import annotations

import glob
import os
import select
import sys
from collections.abc import Iterable
from importlib.util import cache_from_source
from pathlib import Path

import watchfiles

_CODE = (".py", ".ini", ".toml", ".cfg")
_DATA = (".yaml", ".yml", ".json")
_POLL_MS = 20


class Saves:
    def __init__(self) -> None:
        self._roots: list[Path] = []
        self._keyboard = [sys.stdin] if sys.stdin else []
        self.watch([os.getcwd()])

    def watch(self, folders: Iterable[str]) -> None:
        """Adds folders, such as those of a package that is installed as editable."""
        known = len(self._roots)
        for folder in sorted(map(Path, folders)):
            if folder.is_dir() and not any(map(folder.is_relative_to, self._roots)):
                self._roots.append(folder)
        if len(self._roots) > known:
            earlier = self._next() if known else set()
            self._roots = [root for root in self._roots if root.is_dir()]
            self._changes = watchfiles.watch(
                *self._roots,
                step=_POLL_MS,
                rust_timeout=_POLL_MS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            )
            # The watch begins with the first request, and a save during the next run must be seen.
            self._pending = earlier | self._next()

    def wait(self) -> list[str]:
        """Call it after a run. Returns the saved files, or none for Enter."""
        # Data files that changed during the run are most likely its own output.
        saved = {path for path in self._pending | self._next() if path.endswith(_CODE)}
        self._pending = set()
        while not saved and not self._entered():
            saved = {path for path in self._next() if path.endswith(_CODE + _DATA)}
        for path in saved:
            _forget_bytecode(path)
        return sorted(saved)

    def _next(self) -> set[str]:
        return {path for _, path in next(self._changes)}

    def _entered(self) -> bool:
        if not select.select(self._keyboard, [], [], 0)[0]:
            return False
        if typed := os.read(sys.stdin.fileno(), 4096):
            return b"\n" in typed
        self._keyboard = []
        return False


def _forget_bytecode(source: str) -> None:
    """Python and pytest reuse it if the size and the second of the last save are the same."""
    if source.endswith(".py"):
        for cached in Path(cache_from_source(source)).parent.glob(f"{glob.escape(Path(source).stem)}.*.pyc"):
            cached.unlink(missing_ok=True)
