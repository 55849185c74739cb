"""Keeps the folder as a kill would leave it at each point of one save, so that one run serves for all."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_digest

from everyrank._tools.resume.file_events import Action, FileEvent
from everyrank._tools.resume.outside import files_in

_QUIET_SECONDS = 0.3


class Point(NamedTuple):
    when: str
    """As in "killed ..."."""
    folder: Path


class SavePoints:
    def __init__(self, folder: Path, points: Path, rank: int) -> None:
        self._folder, self._points, self._rank = folder, points, rank
        self._is_held = rank > 0

    def before(self, event: FileEvent, line: str) -> None:
        if self._is_held:
            # Rank 0 writes the markers, so it goes as far ahead as the program lets it.
            self._is_held, seen = False, None
            while seen != (seen := _listing(self._points)):
                time.sleep(_QUIET_SECONDS)
        name, who = self._name(event.path), f"rank {self._rank}"
        what = f"{self._name(event.source)} to {name}" if event.source else name
        place = f", at {line}" if line else ""
        self._keep(f"just before {who} would {event.action.value} {what}{place}")
        if event.action is Action.WRITE and event.path.parent.is_dir():
            (self._keep(f"when {who} had begun {name}{place}") / name).write_bytes(b"")

    def _name(self, path: Path) -> Path:
        return path.relative_to(self._folder) if path.is_relative_to(self._folder) else path

    def _keep(self, when: str) -> Path:
        point = self._points / f"{time.monotonic_ns():020}-{self._rank}"
        while True:
            # Other ranks go on writing, and a copy during which they did is of no single moment.
            before = _listing(self._folder)
            with suppress(shutil.Error, FileNotFoundError):
                shutil.copytree(self._folder, point, symlinks=True)
            if before == _listing(self._folder):
                point.with_suffix(".txt").write_bytes(os.fsencode(when))
                return point
            shutil.rmtree(point)


def _listing(folder: Path) -> dict[Path, tuple[int, int]]:
    found = {}
    for path in files_in(folder):
        with suppress(FileNotFoundError):
            found[path] = path.lstat().st_size, path.lstat().st_mtime_ns
    return found


def distinct_points(points: Path, end: Path) -> Iterator[Point]:
    """In the order in which they came, without those that leave the same files as an earlier one."""
    notes = sorted(points.glob("*.txt"))
    seen = set()
    for point in (
        *(Point(os.fsdecode(n.read_bytes()), n.with_suffix("")) for n in notes),
        Point("at its end", end),
    ):
        contents = frozenset(
            (path.relative_to(point.folder), _digest(path)) for path in files_in(point.folder)
        )
        if contents not in seen:
            seen.add(contents)
            yield point


def _digest(path: Path) -> object:
    return path.readlink() if path.is_symlink() else xxh3_128_digest(path.read_bytes())
