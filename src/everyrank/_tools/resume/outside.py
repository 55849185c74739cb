"""Guards what lies outside a run's own folder: the user's checkpoints, and what other runs have left.

Before a run changes a file there, it leaves notes that all processes of all runs share. They are named by a
hash of the path: the folder `.before` has the path and a copy of what the user had there, `.state` says that
it was written during training, and one with a run's name that this run has written it.
"""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from everyrank._tools.resume.file_events import Action, FileEvent, names_checkpoint

_SIGNATURES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"\x93NUMPY")
"""How files of `torch.save`, pickle and numpy begin."""
_CACHES = {".cache", "__pycache__"}
"""Libraries fill these when they are first used, which may be in training."""


@dataclass
class Outside:
    notes: Path
    run: str
    _temporary: set[Path] = field(default_factory=set)

    def objection(self, event: FileEvent, *, in_training: bool) -> str | None:
        """What the program was about to do, if it must not. Otherwise what it changes can be put back."""
        path = event.path
        if event.action is Action.RESERVE:
            self._temporary.add(path)
        elif event.action is Action.READ:
            if self._note(path, "state").exists() and not self._note(path, self.run).exists():
                return f"read {path}, which another of the runs left"
        elif not self._is_temporary(path) and event.action is not Action.REMOVE:
            moved = files_in(event.source) if event.source else ()
            if event.is_checkpoint(in_training=in_training) or any(map(_is_checkpoint, moved)):
                return f"write the checkpoint {path}"
        if event.action not in (Action.READ, Action.RESERVE):
            for file in [*files_in(path)] if event.action is Action.REMOVE else [path]:
                if not self._is_temporary(file) and _is_checkpoint(file) and not self._is_ours(file):
                    return (
                        f"{'remove' if event.action is Action.REMOVE else 'overwrite'} the checkpoint {file}"
                    )
                self._remember(file, event.action, in_training=in_training)
        return None

    def _is_temporary(self, path: Path) -> bool:
        return not self._temporary.isdisjoint([path, *path.parents])

    def _is_ours(self, path: Path) -> bool:
        before = self._note(path, "before")
        return before.exists() and not os.path.lexists(before / "copy")

    def _remember(self, path: Path, action: Action, *, in_training: bool) -> None:
        # A log that is appended to stays as it is, since something else may be writing to it.
        before = self._note(path, "before")
        if not before.exists() and (action is not Action.APPEND or not os.path.lexists(path)):
            draft = Path(tempfile.mkdtemp(dir=self.notes))
            (draft / "path").write_bytes(os.fsencode(path))
            if path.is_file() or path.is_symlink():
                with suppress(FileNotFoundError):
                    shutil.copy2(path, draft / "copy", follow_symlinks=False)
            # The first rank to get here wins, and no rank changes the file before that.
            with suppress(OSError):
                draft.rename(before)
        self._note(path, self.run).touch()
        is_state = in_training and _CACHES.isdisjoint(path.parts) and not self._is_temporary(path)
        if is_state and action is not Action.REMOVE:
            self._note(path, "state").touch()

    def _note(self, path: Path, word: str) -> Path:
        return self.notes / f"{hashlib.sha1(os.fsencode(path), usedforsecurity=False).hexdigest()}.{word}"


def files_in(path: Path) -> Iterator[Path]:
    if path.is_symlink() or not path.is_dir():
        yield path
    else:
        yield from (Path(folder, name) for folder, _, names in os.walk(path) for name in names)


def _is_checkpoint(path: Path) -> bool:
    if not path.is_file():
        return False
    with suppress(OSError), io.FileIO(path) as file:
        return names_checkpoint(path) or file.read(8).startswith(_SIGNATURES)
    return False


def _path_of(before: Path) -> Path:
    return Path(os.fsdecode((before / "path").read_bytes()))


def stray_checkpoint(notes: Path) -> Path | None:
    """A new one whose name did not give it away before it was written."""
    written = (_path_of(note) for note in notes.glob("*.before") if note.with_suffix(".state").exists())
    return next(filter(_is_checkpoint, written), None)


def put_back(notes: Path, *, remove_new: bool) -> None:
    """Restores each file that a run overwrote or removed."""
    for before in notes.glob("*.before"):
        path, copy = _path_of(before), before / "copy"
        if os.path.lexists(copy):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink() or copy.is_symlink():
                path.unlink(missing_ok=True)
            shutil.copy2(copy, path, follow_symlinks=False)
        elif remove_new and (path.is_file() or path.is_symlink()):
            path.unlink()
