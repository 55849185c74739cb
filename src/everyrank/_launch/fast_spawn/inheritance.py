"""What a new process inherits, and whether a fork of a server can take its place."""

from __future__ import annotations

import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from multiprocessing import spawn

# Reads by C code cannot be seen, so these count as read by the interpreter or by torch as they load.
_NATIVE = (
    *("PYTHON", "LD_", "GLIBC_", "MALLOC_", "LC_", "LANG", "TZ", "ASAN_", "TSAN_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "NPY_", "ONEDNN_", "DNNL_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "KINETO_"),
)
# Read when a group is made, or by Python code, whose reads we see.
_READ_LATER = ("TORCH_NCCL_", "TORCH_GLOO_", "TORCH_MP_", "PYTORCH_TEST_", "TORCH_DIST_INIT_BARRIER")
# The start-up hook finds everyrank wherever it is, and a new interpreter tells which sitecustomize it has.
_CHECKED_APART = ("everyrank", "sitecustomize", "__main__", "__mp_main__")
_STATUS = {"Umask": "umask", "Uid": "user", "Gid": "group", "Cpus_allowed": "CPU affinity"}


@dataclass(frozen=True)
class InheritedState:
    environment: dict[str, str]
    traits: dict[str, object]
    """What else a new process inherits and a forked one would take from the fork server, by name."""
    path: list[str]
    ignored: frozenset[int] = frozenset()
    """Signals. A fork can change these, and must: torchrun handles some that `nohup` has ignored."""

    @classmethod
    def now(cls) -> InheritedState:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        traits = {**traits_of(threading.get_native_id()), "interpreter's flags": flags}
        path = [os.path.abspath(entry) for entry in sys.path]
        return cls(process_environment(), traits, path, ignored_by(os.getpid()))


def process_environment() -> dict[str, str]:
    """The C library's, which is what a child gets even where `os.environ` has been replaced or bypassed."""
    block = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    # In one call, so that no other Python thread can move the block meanwhile.
    entries = list(itertools.takewhile(bool, map(block.__getitem__, itertools.count()) if block else ()))
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)


def _status(thread: int) -> dict[str, str]:
    with open(f"/proc/{thread}/status") as status:
        return dict(line.partition(":")[::2] for line in status)


def ignored_by(pid: int) -> frozenset[int]:
    mask = int(_status(pid)["SigIgn"], 16)
    # Every new interpreter ignores these two, whatever it has inherited.
    numbers = signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}
    return frozenset(number for number in numbers if mask >> (number - 1) & 1)


def traits_of(thread: int) -> dict[str, object]:
    """A process's id is that of its main thread."""
    fields = _status(thread)
    with open(f"/proc/{thread}/limits") as limits:
        return {
            **{name: fields.get(key) for key, name in _STATUS.items()},
            "resource limits": limits.read(),
            "priority": os.getpriority(os.PRIO_PROCESS, thread),
            "network namespace": os.readlink(f"/proc/{thread}/ns/net"),
            "mount namespace": os.readlink(f"/proc/{thread}/ns/mnt"),
        }


def obstacle(state: InheritedState) -> str | None:
    """Why no fork server at all will do."""
    if os.fsdecode(spawn.get_executable()) != sys.executable:
        return "multiprocessing.set_executable() names another interpreter"
    for name in ("COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG", "COV_CORE_SOURCE"):
        if name in state.environment:
            return f"{name} has coverage measure each interpreter from its start"
    return None


@dataclass(frozen=True)
class LoadedModules:
    """What a warm fork server has loaded, and what that depended on."""

    packages: Mapping[str, str | None]
    """The file of each top-level module."""
    readers: Mapping[str, str]
    """The module that first read each variable as it was imported."""
    written: Mapping[str, str]
    """The variables that its imports set."""
    interpreter: Mapping[str, object] = field(default_factory=dict)


def difference(began: InheritedState, loaded: LoadedModules, now: InheritedState) -> str | None:
    """Why a copy of a fork server that started at `began` is unlike an interpreter started `now`."""
    for name, value in now.traits.items():
        if value != began.traits[name]:
            return f"the {name} changed"
    for name in sorted({name for name, _ in began.environment.items() ^ now.environment.items()}):
        if name in loaded.written and loaded.written[name] == now.environment.get(name):
            continue
        if reader := read_by(name, loaded):
            return f"{name} changed, which {reader}"
    return shadow(loaded.packages, began.path, now.path)


def read_by(name: str, loaded: LoadedModules) -> str | None:
    """Says what in a server may have read a variable already."""
    if name in loaded.readers:
        return f"{loaded.readers[name]} reads as it is imported"
    if name.startswith(_NATIVE) and not name.startswith(_READ_LATER):
        return "Python or torch may read as it starts"
    return None


def shadow(packages: Mapping[str, str | None], known: Collection[str], path: Sequence[str]) -> str | None:
    """Whether `path` would not find the loaded `packages` where the `known` path did."""
    for folder in (entry for entry in dict.fromkeys([*path, *known]) if (entry in path) != (entry in known)):
        with suppress(OSError):
            for name in sorted({entry.partition(".")[0] for entry in os.listdir(folder)} & packages.keys()):
                file, found = packages[name], PathFinder.find_spec(name, path)
                if file is None or name in _CHECKED_APART:
                    continue
                if found and found.origin and found.origin != file:
                    return f"{found.origin} hides the preloaded module {name}"
                if not found and file.startswith(os.path.join(folder, "")):
                    return f"the preloaded module {name} is not on the import path"
    return None
