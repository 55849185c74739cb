"""Tells of each file that the program is about to read, write, rename or remove, in any thread."""

from __future__ import annotations

import enum
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from everyrank._core.compat import torch_training
from everyrank._core.system import frames, patching
from everyrank._tools.parity.unnoticed import callers

_CACHING = re.compile(r"importlib|linecache|[\\/](_dynamo|_inductor|triton|coverage)[\\/]|cpp_extension")
_CHECKPOINT = re.compile(r"\.(pth?|ckpt|safetensors|distcp)\b")
_DATA = re.compile(r"\.(bin|pkl|pickle|np[yz]|tar|metadata)\b")
"""A checkpoint's too, but as often a dataset's."""


class Action(enum.Enum):
    READ = "read"
    WRITE = "write"
    APPEND = "append to"
    RENAME = "rename"
    REMOVE = "remove"
    LINK = "link"
    RESERVE = "reserve"
    """`tempfile` has chosen the name."""


class FileEvent(NamedTuple):
    action: Action
    path: Path
    source: Path | None = None
    """What is renamed to `path`."""
    is_tensors: bool = False
    """It is known to get tensors, whatever its name."""

    def is_checkpoint(self, *, in_training: bool) -> bool:
        return self.is_tensors or names_checkpoint(self.path, in_training=in_training)


def names_checkpoint(path: Path, *, in_training: bool = True) -> bool:
    return bool(_CHECKPOINT.search(path.name) or (in_training and _DATA.search(path.name)))


class FileEvents:
    """An audit hook sees every way that Python has to touch a file, which patching `open` does not."""

    def __init__(self, listener: Callable[[FileEvent], None]) -> None:
        self._listener = listener
        self._thread = threading.local()

    def install(self) -> None:
        """For the rest of this process's life, since a program may save as it exits."""
        tell = self._tell
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.truncate": lambda path, _: tell(Action.WRITE, path),
            "os.rename": lambda source, path, *_: tell(Action.RENAME, path, source),
            # A name relative to a descriptor comes from `rmtree`, which has told of the whole tree.
            "os.remove": lambda path, folder: tell(Action.REMOVE, path if folder == -1 else None),
            "shutil.rmtree": lambda path, *_: tell(Action.REMOVE, path),
            "os.symlink": lambda _, path, *__: tell(Action.LINK, path),
            "os.link": lambda _, path, *__: tell(Action.LINK, path),
            "tempfile.mkstemp": lambda path: tell(Action.RESERVE, path),
            "tempfile.mkdtemp": lambda path: tell(Action.RESERVE, path),
        }

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*args)

        sys.addaudithook(audit)
        # These open their files in C++ or Rust, or are given a file whose name may say nothing.
        self._before(*torch_training.save_to_path(), Action.WRITE, lambda _, name, *__, **___: name)
        self._before(torch, "save", Action.APPEND, lambda obj, f, *_, **__: _name_of(f))
        patching.when_imported("safetensors.torch", self._patch_safetensors)

    def _patch_safetensors(self, module: object) -> None:
        self._before(module, "serialize_file", Action.WRITE, lambda _, filename, *__, **___: filename)
        self._before(module, "safe_open", Action.READ, lambda filename, *_, **__: filename)

    def _before(self, owner: Any, name: str, action: Action, path_of: Callable[..., object]) -> None:
        original = getattr(owner, name)

        def telling(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            self._tell(action, path_of(*args, **kwargs), is_tensors=True)
            return original(*args, **kwargs)

        patching.wrap(owner, name, lambda _: telling)

    def _opened(self, path: object, mode: object, flags: int) -> None:
        # `numpy.memmap` opens a dataset for writing unless it is told not to.
        only_maps = flags & os.O_RDWR and not flags & os.O_CREAT and _DATA.search(str(path))
        if only_maps or not flags & (os.O_WRONLY | os.O_RDWR):
            self._tell(Action.READ, path)
        else:
            self._tell(Action.APPEND if flags & os.O_APPEND else Action.WRITE, path)

    def _tell(self, action: Action, path: Any, source: Any = None, *, is_tensors: bool = False) -> None:
        if not isinstance(path, str | bytes | os.PathLike) or getattr(self._thread, "inside", False):
            return
        self._thread.inside = True
        try:
            if _is_the_programs():
                follows = action in (Action.READ, Action.WRITE, Action.APPEND)
                moved = source and _resolved(source, follows=False)
                self._listener(FileEvent(action, _resolved(path, follows=follows), moved, is_tensors))
        finally:
            self._thread.inside = False


def _name_of(file: object) -> object:
    """Of an open file. A path is told of when torch opens it."""
    return None if isinstance(file, os.PathLike) else getattr(file, "name", None)


def _resolved(given: Any, *, follows: bool) -> Path:
    path = Path(os.fsdecode(given))
    return Path(os.path.realpath(path)) if follows else Path(os.path.realpath(path.parent), path.name)


def _is_the_programs() -> bool:
    """Not if an import, a compiler or the harness is at work."""
    is_foreign = False
    for frame, kind in callers():
        if kind in (frames.USER, frames.HARNESS):
            return kind == frames.USER or is_foreign
        if _CACHING.search(frame.f_code.co_filename):
            return False
        is_foreign |= kind != frames.PYTHON
    return True
