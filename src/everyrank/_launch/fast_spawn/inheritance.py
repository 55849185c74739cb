"""What a new process inherits, and whether a fork of a server can take its place."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from multiprocessing import spawn

from everyrank._launch.launchers.forkserver import conditions
from everyrank._launch.launchers.forkserver.observer import Readers

_READ_AT_START = ("PYTHON", "LD_", "GLIBC_", "MALLOC_", "LC_", "LANG", "TZ", "ASAN_", "TSAN_")
_STATUS = {"Umask": "umask", "Uid": "user", "Gid": "group", "Cpus_allowed": "CPU affinity"}


@dataclass(frozen=True)
class InheritedState:
    environment: dict[str, str]
    traits: dict[str, object]
    """What else a new process inherits and a forked one would take from the fork server, by name."""
    ignored: frozenset[int] = frozenset()
    """Signals. A fork can change these, and must: torchrun handles some that `nohup` has ignored."""

    @classmethod
    def now(cls) -> InheritedState:
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        traits = {**traits_of(threading.get_native_id()), "interpreter's flags": flags}
        return cls(conditions.process_environment(), traits, ignored_by(os.getpid()))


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


def difference(began: InheritedState, now: InheritedState, readers: Readers) -> str | None:
    """Why a copy of a fork server that started at `began` is unlike an interpreter started `now`."""
    for name, value in now.traits.items():
        if value != began.traits[name]:
            return f"the {name} changed"
    for name in conditions.changed(began.environment, now.environment):
        if name in readers:
            module, alike = readers[name]
            if not {began.environment.get(name), now.environment.get(name)} <= alike:
                return conditions.reason(module, name)
        elif name.startswith(_READ_AT_START) or conditions.read_natively(name):
            return f"{name} changed, which Python or torch may read as it starts"
    return None
