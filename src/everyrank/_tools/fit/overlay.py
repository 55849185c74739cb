"""Keeps the program's files as they are. What it writes goes to a folder of ours, where it finds it again."""

from __future__ import annotations

import builtins
import contextlib
import errno
import io
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from everyrank._core.system import frames, patching

__tracebackhide__ = True

_CACHING = re.compile(
    r"<frozen importlib|cpp_extension|op_builder|file_download|_snapshot_download|assertion[\\/]rewrite"
    r"|[\\/](_inductor|triton|coverage|filelock|tiktoken|dynamic_module_utils)\b"
    r"|-packages[\\/]datasets[\\/]"
)
_PATH_KEYWORDS = ("file", "path", "src", "dst", "database")
_MOST_LINKS = 40
_MADE = "made"
"""The file that lists the folders that the ranks have made outside ours."""


def remove_made_folders(own: Path) -> None:
    """An empty folder could be taken for the latest checkpoint."""
    listed = (own / _MADE).read_bytes().split(b"\0") if (own / _MADE).exists() else []
    for folder in sorted(filter(None, listed), reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


class Overlay:
    """Folders are really made, since code in C may need them."""

    def __init__(self, own: Path) -> None:
        self.has_diverted = False
        self._own = os.path.realpath(own)
        self._root = os.path.join(self._own, "files")
        self._removed: set[str] = set()
        self._thread = threading.local()

    def install(self) -> None:
        """For the rest of this process's life, since a program may save as it exits."""
        tempfile.tempdir = self._own
        for owner in (builtins, io):
            self._patch(owner, "open", self._open)
        self._patch(os, "open", self._open_descriptor)
        for names, handler in (
            ("stat lstat access readlink listxattr getxattr", self._look),
            ("chmod chown utime setxattr truncate", self._change),
            ("rename replace", self._rename),
            ("remove unlink rmdir", self._remove),
            ("symlink link", self._link),
            ("mkdir", self._make_folder),
            ("listdir", self._list),
            ("scandir", self._scan),
        ):
            for name in names.split():
                self._patch(os, name, handler)
        for name in ("sqlite3", "sqlite3.dbapi2"):
            patching.when_imported(name, lambda module: self._patch(module, "connect", self._connect))
        sys.addaudithook(self._refuse_the_rest)

    def for_reading(self, path: Any) -> Any:
        """For code that opens its files in C."""
        with self._inside():
            return self._visible(path)

    def for_writing(self, path: Any) -> Any:
        with self._inside():
            real = self._protected(path)
            return path if real is None else self._writable(real)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        before, self._thread.inside = getattr(self._thread, "inside", False), True
        try:
            yield
        finally:
            self._thread.inside = before

    def _patch(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        plain = getattr(owner, name)

        def diverted(*arguments: Any, **keywords: Any) -> Any:
            if getattr(self._thread, "inside", False):
                return plain(*arguments, **keywords)
            # The handlers take their paths by position.
            named = [keywords.pop(key) for key in _PATH_KEYWORDS if key in keywords]
            with self._inside():
                return handler(plain, *arguments, *named, **keywords)

        patching.replace_file_function(owner, name, _Unbound(diverted, plain))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if plain in able:
                able.add(getattr(owner, name))

    def _real(self, path: Any, folder: int | None = None, *, follows: bool = True) -> str | None:
        """None for a descriptor, and for what is ours or is no file."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        text = os.path.join("" if folder in (None, -1) else f"/proc/self/fd/{folder}", os.fsdecode(path))
        parent, name = os.path.split(text.rstrip(os.sep) or text)
        follows = follows or name in ("", ".", "..")
        real = self._resolved(text) if follows else os.path.join(self._resolved(parent), name)
        is_device = real.startswith(("/dev/", "/proc/", "/sys/")) and not real.startswith("/dev/shm/")
        return None if is_device or f"{real}/".startswith(f"{self._own}/") else real

    def _resolved(self, path: str, links: int = 0) -> str:
        """As `realpath`, with the links that the program has made or removed."""
        real = os.sep
        for name in os.path.join(os.getcwd(), path).split(os.sep):
            real = os.path.normpath(os.path.join(real, name))
            ours = self._root + real
            if os.path.lexists(ours) or real in self._removed:
                # One to a file stands for a real file that was renamed, so the kernel is to follow it.
                target = (
                    os.path.islink(ours)
                    and os.path.isdir(ours)
                    and os.readlink(ours).removeprefix(self._root)
                )
            else:
                target = os.path.islink(real) and os.readlink(real)
            if target and links < _MOST_LINKS:
                real = self._resolved(os.path.join(os.path.dirname(real), target), links + 1)
        return real

    def _protected(self, path: Any, folder: int | None = None, *, follows: bool = True) -> str | None:
        real = self._real(path, folder, follows=follows)
        return (
            real if real is not None and (os.path.lexists(self._root + real) or _is_the_programs()) else None
        )

    def _is_removed(self, real: str) -> bool:
        return any(f"{real}/".startswith(f"{gone}/") for gone in self._removed)

    def _visible(self, path: Any, folder: int | None = None, *, follows: bool = True) -> Any:
        if not (self._removed or os.path.isdir(self._root)):
            return path
        if (real := self._real(path, folder, follows=follows)) is None:
            return path
        ours = self._root + real
        is_there = os.path.lexists(ours) and not (os.path.isdir(ours) and os.path.isdir(real))
        if is_there or self._is_removed(real):
            return ours
        return path if isinstance(path, bytes) else real

    def _writable(self, real: str, *, keeps: bool = False) -> str:
        ours, before = self._root + real, os.path.realpath(self._visible(real))
        if not os.path.isdir(self._visible(os.path.dirname(real))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), real)
        os.makedirs(os.path.dirname(ours), exist_ok=True)
        if os.path.islink(ours):
            os.unlink(ours)
        if keeps and before != ours and os.path.isfile(before):
            shutil.copyfile(before, ours)
        self.has_diverted = True
        return ours

    def _open(self, plain: Any, path: Any, mode: str = "r", *more: Any, **named: Any) -> Any:
        if named.get("opener") is not None or not set(mode) & set("wax+"):
            path = path if named.get("opener") else self._visible(path)
        elif (real := self._protected(path)) is not None:
            path = self._writable(real, keeps="w" not in mode)
        # An opener is the program's code.
        self._thread.inside = named.get("opener") is None
        self._thread.has_opener = not self._thread.inside
        try:
            return plain(path, mode, *more, **named)
        finally:
            self._thread.has_opener = False

    def _open_descriptor(self, plain: Any, path: Any, flags: int, *more: Any, **named: Any) -> Any:
        if not _writes(flags):
            path = self._visible(path, named.get("dir_fd"))
        elif (real := self._protected(path, named.get("dir_fd"))) is not None:
            is_unnamed = flags & os.O_TMPFILE == os.O_TMPFILE
            path = self._own if is_unnamed else self._writable(real, keeps=not flags & os.O_TRUNC)
        return plain(path, flags, *more, **named)

    def _connect(self, plain: Any, database: Any, *more: Any, **named: Any) -> Any:
        """Trackers such as MLflow keep their runs in SQLite."""
        is_path = database not in ("", ":memory:") and not named.get("uri")
        if is_path and (real := self._protected(database)) is not None:
            database = self._writable(real, keeps=True)
        return plain(database, *more, **named)

    def _look(self, plain: Any, path: Any, *more: Any, **named: Any) -> Any:
        follows = plain.__name__ not in ("lstat", "readlink") and named.get("follow_symlinks", True)
        return plain(self._visible(path, named.get("dir_fd"), follows=follows), *more, **named)

    def _change(self, plain: Any, path: Any, *more: Any, **named: Any) -> None:
        """Nobody will look at the mode or the time of a file of ours."""
        if (real := self._protected(path, named.get("dir_fd"))) is None:
            plain(path, *more, **named)
        elif plain.__name__ == "truncate":
            plain(self._writable(real, keeps=True), *more, **named)

    def _remove(self, plain: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if (real := self._protected(path, dir_fd, follows=False)) is None:
            plain(path, dir_fd=dir_fd)
            return
        os.lstat(self._visible(real, follows=False))
        self._forget(real)

    def _forget(self, real: str) -> None:
        ours = self._root + real
        if os.path.realpath(os.path.dirname(ours)) == os.path.dirname(ours) and os.path.lexists(ours):
            (shutil.rmtree if os.path.isdir(ours) and not os.path.islink(ours) else os.unlink)(ours)
        if os.path.lexists(real):
            self._removed.add(real)

    def _rename(self, plain: Any, source: Any, target: Any, **folders: Any) -> None:
        old = self._protected(source, folders.get("src_dir_fd"), follows=False)
        new = self._protected(target, folders.get("dst_dir_fd"), follows=False)
        if old is None and new is None:
            plain(source, target, **folders)
        elif old != new:
            self._move(
                old or os.fsdecode(source), os.fsdecode(target) if new is None else self._writable(new)
            )
            if old is not None:
                self._forget(old)

    def _move(self, real: str, target: str) -> None:
        found = self._visible(real, follows=False)
        if os.path.isdir(found) and not os.path.islink(found):
            os.makedirs(target, exist_ok=True)
            for name in self._list(os.listdir, real):
                self._move(os.path.join(real, name), os.path.join(target, name))
        elif found.startswith(f"{self._own}/"):
            os.replace(found, target)
        else:
            os.lstat(found)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(target)
            os.symlink(found, target)

    def _link(self, plain: Any, source: Any, target: Any, *more: Any, **named: Any) -> None:
        if (real := self._protected(target, follows=False)) is None:
            plain(source, target, *more, **named)
        else:
            start = os.path.dirname(real) if plain.__name__ == "symlink" else os.getcwd()
            os.symlink(self._visible(os.path.join(start, os.fsdecode(source))), self._writable(real))

    def _make_folder(self, plain: Any, path: Any, *more: Any, **named: Any) -> None:
        real = self._protected(path, named.get("dir_fd"), follows=False)
        if real is not None and (self._is_removed(real) or not os.path.isdir(os.path.dirname(real))):
            plain(self._writable(real), *more)
            return
        plain(path, *more, **named)
        if real is not None:
            with open(os.path.join(self._own, _MADE), "ab") as made:
                made.write(os.fsencode(real) + b"\0")

    def _list(self, plain: Any, path: Any = ".") -> Any:
        names, real = plain(self._visible(path)), self._real(path)
        if real is None or isinstance(path, bytes):
            return names
        ours = plain(self._root + real) if os.path.isdir(self._root + real) else []
        return list({name for name in names if not self._is_removed(f"{real}/{name}")}.union(ours))

    def _scan(self, plain: Any, path: Any = ".") -> Any:
        real = None if isinstance(path, bytes) else self._real(path)
        if real is None or not (self._removed or os.path.isdir(self._root + real)):
            return plain(path)
        return _Entries(_Entry(os.path.join(path, name), name) for name in self._list(os.listdir, path))

    def _refuse_the_rest(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Code that took its `open` before we came, or that makes a `FileIO`, goes round our functions."""
        if event == "open" and _writes(arguments[2]) and not getattr(self._thread, "has_opener", False):
            paths = [(arguments[0], None)]
        elif event in ("os.remove", "os.rmdir"):
            paths = [(arguments[0], arguments[1])]
        elif event == "os.rename":
            paths = [(arguments[0], arguments[2]), (arguments[1], arguments[3])]
        else:
            return
        if not getattr(self._thread, "inside", False):
            with self._inside():
                for real in filter(None, (self._protected(*path) for path in paths)):
                    raise PermissionError(errno.EACCES, "everyrank fit lets no file be changed", real)


class _Unbound:
    """Like the built-in function that it replaces, it does not become a method in a class."""

    def __init__(self, function: Callable[..., Any], plain: Any) -> None:
        self._function, self.__name__, self.__doc__ = function, plain.__name__, plain.__doc__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)


class _Entry(os.PathLike[str]):
    """As `os.DirEntry`."""

    def __init__(self, path: str, name: str) -> None:
        self.path, self.name = path, name

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self)

    def is_symlink(self) -> bool:
        return os.path.islink(self)

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self, follow_symlinks=follow_symlinks)


class _Entries(contextlib.AbstractContextManager["_Entries"], Iterator[_Entry]):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        pass

    close = __exit__


def _writes(flags: int) -> bool:
    return bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC))


def _is_the_programs() -> bool:
    """Not if an import, a compiler or a download fills its cache."""
    frame = sys._getframe().f_back
    while frame is not None and frames.kinds[frame.f_code.co_filename] not in (frames.USER, frames.HARNESS):
        if _CACHING.search(frame.f_code.co_filename):
            return False
        frame = frame.f_back
    return True
