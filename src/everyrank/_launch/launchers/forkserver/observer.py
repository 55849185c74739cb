"""Inside a warm server: watches each import that it makes for its forks, and then hides the modules."""

from __future__ import annotations

import atexit
import builtins
import io
import itertools
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.machinery import PathFinder
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from everyrank._core.system import hidden_modules, oscalls, patching
from everyrank._core.system.environment_reads import is_installed, namespace, unwatched_copy
from everyrank._core.system.frames import PACKAGE
from everyrank._launch.launchers.forkserver import conditions, loggers
from everyrank._launch.launchers.forkserver.bundling import bundle
from everyrank._launch.launchers.forkserver.observation import Observation
from everyrank._launch.launchers.forkserver.patches import PatchFinder, homes_of
from everyrank._rank.worker import process_state

Function = Callable[..., Any]

_C10D = "torch.distributed.distributed_c10d"
_BLANK_MODULES = 8000
_UNWATCHED = ("/proc/", "/sys/", "/dev/", PACKAGE)
_FILE_FUNCTIONS = ("stat", "access", "open", "mkdir", "listdir", "scandir")
# These ask for the working directory, but only to find a temporary folder or to word a message.
_IDLY_CURIOUS = ("tempfile", "rich", "transformers.utils.auto_docstring")

Readers = Mapping[str, tuple[str, set["str | None"]]]
"""For each variable that a hidden module has read: the first such, and the values that make no difference."""

_readers: dict[str, tuple[str, set[str | None]]] = {}


class Contents(NamedTuple):
    """What a server holds."""

    modules: frozenset[str]
    readers: Readers

    @classmethod
    def here(cls) -> Contents:
        return cls(frozenset([*hidden_modules.bundles, *sys.modules]), _readers)

    def suits(self, environment: Mapping[str, str], besides: Container[str]) -> bool:
        """Whether a process that starts so is likely to find nothing stale."""
        return all(
            environment.get(name) in alike for name, (_, alike) in self.readers.items() if name not in besides
        )


class _Spy:
    """Stands in for a built-in function. A module may keep it, or look for it in `os.supports_fd`."""

    def __init__(self, function: Function, tell: Function) -> None:
        self.__wrapped__, self._tell = function, tell

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._tell(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class _Arguments(list[str]):
    """Stands in for sys.argv."""

    tell: Callable[[], object]

    def __getitem__(self, at: Any) -> Any:
        # The program's name alone is for messages.
        if at != 0:
            self.tell()
        return super().__getitem__(at)

    def __iter__(self) -> Iterator[str]:
        self.tell()
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        self.tell()
        return super().__contains__(word)


def _side_by_side(original: Function) -> Function:
    """A reveal counts a reference to each module. Scattered, they would cost a fork a page each."""
    blank = [ModuleType.__new__(ModuleType) for _ in range(_BLANK_MODULES)]

    def new_module(name: str) -> Any:
        if not blank:
            return original(name)
        ModuleType.__init__(module := blank.pop(), name)
        return module

    return new_module


def _asker() -> CodeType:
    """The code that is making an import."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(
        code for code in codes if code.co_filename != __file__ and "importlib" not in code.co_filename
    )


class ImportObserver:
    def __init__(self, *, read_only: bool = False) -> None:
        """`read_only` keeps the imports from changing files that a test could see."""
        self.finished: list[Observation] = []
        self._temporary: set[str] = set()
        self._kept_from_writing = False
        self._read_only = read_only
        self._stack: list[Observation] = []
        self._environment: dict[str, str] = {}
        self._patches = PatchFinder()
        self._claimed: set[object] = set()
        self._output: dict[str, Any] = {}

    @contextmanager
    def hiding(self, forks_begin_with: Mapping[str, str] | None = None) -> Iterator[None]:
        """Hides what is imported in the block, and takes back what that did to the process."""
        before, path, environment, folder = (
            set(sys.modules),
            list(sys.path),
            unwatched_copy(),
            tempfile.tempdir,
        )
        hidden_modules.revealed.clear()
        with ExitStack() as self._undo:
            self._warnings = self._undo.enter_context(warnings.catch_warnings(record=True))
            warnings.simplefilter("always")
            self._install(folder)
            yield
        process_state.change_environment(unwatched_copy(), environment)
        sys.path[:], tempfile.tempdir = path, folder
        for seen in self.finished:
            for name, alike in seen.variables.items():
                alike = alike | {(forks_begin_with or environment).get(name)}
                _readers.setdefault(name, (seen.name, alike))[1].intersection_update(alike)
        again = hidden_modules.revealed
        before.update(*(one.modules for one in again))
        new = [name for name in sys.modules if name not in before]
        hidden_modules.hide({*again, *bundle(self.finished, new, self._patches)})

    def take_back_writes(self) -> bool:
        """Whether the imports since the last call have left a file, or have tried to write one."""
        left = list(filter(os.path.lexists, self._temporary))
        wrote = self._kept_from_writing or bool(left)
        self._temporary, self._kept_from_writing = set(), False
        for path in left:
            with suppress(OSError):
                (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
        return wrote

    def _install(self, temporary_folder: str | None) -> None:
        undo = self._undo.callback
        oscalls.flush_output()
        for number, name in ((1, "stdout"), (2, "stderr")):
            self._output[name] = self._undo.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            undo(os.close, real := os.dup(number))
            undo(os.dup2, real, number)
            os.dup2(self._output[name].fileno(), number)
        undo(oscalls.flush_output)
        tempfile.tempdir = temporary_folder
        # Each fork judges for itself what is revealed here.
        undo(patching.replace(hidden_modules, "on_stale", hidden_modules.accept))
        undo(patching.wrap(hidden_modules.bootstrap, "_find_and_load", self._around_load))
        undo(patching.wrap(hidden_modules.bootstrap, "_new_module", _side_by_side))
        undo(patching.wrap(builtins, "__import__", self._around_statement))
        undo(patching.replace(PathFinder, "find_spec", staticmethod(self._around_find(PathFinder.find_spec))))
        undo(patching.wrap(atexit, "register", self._around_register))
        self._undo.enter_context(loggers.watching(lambda: self._stack[-1:]))
        environ = vars(os)["_Environ"]
        undo(patching.wrap(environ, "__getitem__", self._around_read))
        undo(patching.wrap(environ, "__iter__", self._around_copy))
        spy = _Spy(os.getcwd, partial(self._asks_directory, os.getcwd()))
        undo(patching.replace_file_function(os, "getcwd", spy))
        for owner, name in ((builtins, "open"), (io, "open"), *((os, name) for name in _FILE_FUNCTIONS)):
            spy = _Spy(getattr(owner, name), partial(self._looks_at, name))
            undo(patching.replace_file_function(owner, name, spy))
        argv = _Arguments(sys.argv)
        argv.tell = lambda: self._asks(conditions.arguments, tuple(argv.copy()))
        undo(patching.replace(sys, "argv", argv))
        if c10d := hidden_modules.peek(_C10D):
            self._watch_group(c10d)

    def _watch_group(self, c10d: Any) -> None:
        """All that torch.distributed tells of the default group comes from this property."""
        plain = vars(type(c10d.GroupMember))["WORLD"]
        spy = plain.getter(_Spy(plain.fget, lambda _: self._asks(conditions.no_group)))
        self._undo.callback(patching.replace(type(c10d.GroupMember), "WORLD", spy))

    def _around_load(self, original: Function) -> Function:
        def load(name: str, import_: Callable[[str], object]) -> Any:
            parent, stack = name.rpartition(".")[0], self._stack
            if stack:
                stack[-1].needs.add(name)
                if _asker().co_name != "<module>":
                    self._patches.on_demand.add(name)
            if parent and parent not in sys.modules and name not in sys.modules:
                import_(parent)
            if name in sys.modules:
                return original(name, import_)
            self._take_output()
            if hidden_modules.would_reveal(name):
                # What it does is on its own record already.
                self._stack = []
            else:
                self._patches.remember_loaded()
                self._environment = self._environment if stack else unwatched_copy()
                self._stack = [*stack, Observation(name, self._environment, stack[-1] if stack else None)]
                if stack and stack[-1].name in self._patches.on_demand:
                    self._patches.on_demand.add(name)
            try:
                return original(name, import_)
            finally:
                self._take_output()
                ended, self._stack = self._stack[-1:], stack
                for seen in ended:
                    self._finish(seen)

        return load

    def _finish(self, seen: Observation) -> None:
        seen.finish(self._claimed)
        self.finished.append(seen)
        self._patches.remember(seen.name)
        if seen.name == _C10D and _C10D in sys.modules:
            self._watch_group(sys.modules[_C10D])

    def _around_statement(self, original: Function) -> Function:
        """Python asks `_find_and_load` only for what it does not have yet."""

        def statement(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = original(name, globals, locals, fromlist, level)
            if self._stack:
                self._stack[-1].codes.add(code := sys._getframe(1).f_code)
                needs, names = self._stack[-1].needs, namespace(module)
                needs.add(full := names.get("__name__", "") if level else name)
                if code.co_name != "<module>":
                    self._patches.on_demand.update([full], (f"{full}.{item}" for item in fromlist or ()))
                for item in fromlist or ():
                    # A lazy package imports an item only for the first who asks.
                    needs.update([f"{full}.{item}"], homes_of(names.get(item)))
            return module

        return statement

    def _around_find(self, original: Function) -> Function:
        def find_spec(name: str, path: object = None, target: object = None) -> Any:
            spec = original(name, path, target)
            if self._stack and path is None:
                self._stack[-1].found[name] = spec and spec.origin
            return spec

        return find_spec

    def _around_register(self, original: Function) -> Function:
        def register(function: Function, /, *args: Any, **kwargs: Any) -> Any:
            seen = self._stack[-1] if self._stack else None
            if seen is None or seen.trusted or seen.standard:
                return original(function, *args, **kwargs)
            seen.effects.append(partial(original, function, *args, **kwargs))
            return function

        return register

    def _around_read(self, original: Function) -> Function:
        def read(environ: Any, key: Any) -> Any:
            if self._stack and isinstance(key, str | bytes):
                self._stack[-1].note_read(os.fsdecode(key))
            return original(environ, key)

        return read

    def _around_copy(self, original: Function) -> Function:
        def iterate(environ: Any) -> Any:
            for frame, _ in traceback.walk_stack(sys._getframe(1)) if self._stack else ():
                package = str(frame.f_globals.get("__name__")).partition(".")[0]
                if package not in sys.stdlib_module_names and package != "everyrank":
                    self._stack[-1].copiers.add(frame.f_code.co_filename)
                if frame.f_code.co_name == "<module>":
                    break
            return original(environ)

        return iterate

    def _asks(self, *question: Any) -> None:
        if self._stack and not self._stack[-1].trusted:
            self._stack[-1].questions.add(question)

    def _asks_directory(self, directory: str) -> None:
        if self._stack and {self._stack[-1].name, sys._getframe(2).f_globals["__name__"]}.isdisjoint(
            _IDLY_CURIOUS
        ):
            self._asks(conditions.directory, directory)

    def _looks_at(self, function: str, /, path: object = ".", mode: object = "", *_: Any, **__: Any) -> None:
        if not self._stack or self._stack[-1].trusted or not isinstance(path, str | bytes | os.PathLike):
            return
        path = os.fsdecode(path)
        # Packaging tools search every folder of the import path, where tests write their files too.
        if (
            is_installed(path)
            or f"{path}/".startswith(_UNWATCHED)
            or path in sys.path
            or "__pycache__" in path
        ):
            return
        ask = conditions.listing if function in ("listdir", "scandir") else conditions.stamp
        self._stack[-1].looks.add((ask, path))
        if function == "mkdir":
            writes = not os.path.lexists(path)
        elif isinstance(mode, int):
            writes = function == "open" and bool(mode & (os.O_ACCMODE | os.O_CREAT))
        else:
            writes = function == "open" and not set(str(mode)).isdisjoint("wax+")
        if not writes or not self._read_only or os.path.isdir(path):
            return
        if sys._getframe(2).f_globals["__name__"] == "tempfile":
            self._temporary.add(path)
        elif not any(f"{path}/".startswith(f"{own}/") for own in self._temporary):
            self._kept_from_writing = True
            raise PermissionError(f"a fork server does not write {path}")

    def _take_output(self) -> None:
        oscalls.flush_output()
        for stream, file in self._output.items():
            if size := file.tell():
                file.seek(0)
                for seen in self._stack[-1:]:
                    seen.printed(stream, os.pread(file.fileno(), size, 0).decode(errors="replace"))
        for seen, warning in itertools.product(self._stack[-1:], self._warnings):
            seen.warned(warning)
        self._warnings.clear()
