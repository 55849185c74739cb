"""Waits until a file is saved or Enter is pressed.

What has changed is found by looking at the files. The system's events only say when to look, since they come
late under polling, name no file of a renamed folder, and fail on a name that is not UTF-8.
"""

from __future__ import annotations

import glob
import os
import select
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

import watchfiles

from everyrank._launch.launchers.forkserver import conditions

_CODE = (".py", ".ini", ".toml", ".cfg")
_DATA = (".yaml", ".yml", ".json")
_SKIPPED = {*watchfiles.DefaultFilter.ignore_dirs, "site-packages", "dist-packages"}
_POLL_MS = 20
_LEAST_PAUSE = 0.25
_IDLE_SHARE = 0.02
"""Of the processor's time, for looking with no event."""


class Saves:
    def __init__(self) -> None:
        self._roots: list[Path] = []
        self._files: dict[str, object] = {}
        self._next_look = 0.0
        self._keyboard = [sys.stdin] if sys.stdin else []
        self.watch([os.getcwd()])

    def watch(self, folders: Iterable[str]) -> None:
        """Adds folders, such as those of a package that is installed as editable."""
        for folder in sorted(map(Path, folders)):
            inside = [folder.relative_to(root) for root in self._roots if folder.is_relative_to(root)]
            if not any(_SKIPPED.isdisjoint(path.parts) for path in inside):
                self._roots.append(folder)
                self._files = dict(_stamps(folder)) | self._files
                self._events = self._listen()

    def wait(self) -> list[str]:
        """Call it after a run. Returns the saved files, or none for Enter."""
        # Data files that changed during the run are most likely its own output.
        saved = [path for path in self._look() if path.endswith(_CODE)]
        while not saved and not self._entered():
            if next(self._events) or time.monotonic() > self._next_look:
                saved = self._look()
        # Enter may have come just after a save.
        for path in saved or self._look():
            _forget_bytecode(path)
        return saved

    def _look(self) -> list[str]:
        before, began = self._files, time.process_time()
        self._files = {path: stamp for root in self._roots for path, stamp in _stamps(root)}
        self._next_look = time.monotonic() + max((time.process_time() - began) / _IDLE_SHARE, _LEAST_PAUSE)
        return sorted({path for path, _ in before.items() ^ self._files.items()})

    def _listen(self) -> Iterator[bool]:
        """Says, every few milliseconds, whether to look."""
        with suppress(OSError, RuntimeError, ValueError):
            for changes in watchfiles.watch(
                *self._roots,
                watch_filter=None,
                debounce=10 * _POLL_MS,
                step=_POLL_MS,
                rust_timeout=_POLL_MS,
                yield_on_timeout=True,
                ignore_permission_denied=True,
            ):
                yield any(os.path.splitext(path)[1] in ("", *_CODE, *_DATA) for _, path in changes)
        while True:
            time.sleep(_POLL_MS / 1000)
            yield False

    def _entered(self) -> bool:
        if not select.select(self._keyboard, [], [], 0)[0]:
            return False
        if typed := os.read(sys.stdin.fileno(), 4096):
            return b"\n" in typed
        self._keyboard = []
        return False


def _stamps(root: Path) -> Iterator[tuple[str, object]]:
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name not in _SKIPPED]
        for path in (os.path.join(folder, name) for name in names if name.endswith(_CODE + _DATA)):
            # An editor's lock is a link that leads nowhere.
            if stamp := conditions.answer(conditions.stamp, path):
                yield path, stamp


def _forget_bytecode(source: str) -> None:
    """Python and pytest reuse it if the size and the second of the last save are the same."""
    if source.endswith(".py"):
        for cached in Path(cache_from_source(source)).parent.glob(f"{glob.escape(Path(source).stem)}.*.pyc"):
            cached.unlink(missing_ok=True)
