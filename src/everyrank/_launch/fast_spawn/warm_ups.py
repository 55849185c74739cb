"""Inside the fork servers. A base holds torch. A layer is a copy of a base with some targets' libraries."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import closing
from dataclasses import dataclass, field
from typing import NoReturn

from everyrank._core.system import framing
from everyrank._core.system.environment_reads import Watcher, file_of
from everyrank._launch.fast_spawn import proxy
from everyrank._launch.fast_spawn.inheritance import InheritedState, LoadedModules
from everyrank._launch.launchers.forkserver import preloading
from everyrank._launch.launchers.forkserver.hazards import Hazard
from everyrank._rank.worker import process_state


@dataclass
class ServerEffects:
    """What this fork server's imports did that a process would have seen, had it made them itself."""

    readers: dict[str, str] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict)
    inherited: dict[str, str] = field(default_factory=dict)
    """Those of `written` that every process gets. The others come from modules that it might never import."""
    folders: list[str] = field(default_factory=list)
    """Appended to sys.path."""
    seeded_torch: bool = False


effects = ServerEffects()


@dataclass(frozen=True)
class BaseWarmUp:
    extra: tuple[str, ...]

    def __call__(self) -> list[Hazard]:
        _hide_monitor()
        environment, path = dict(os.environ), list(sys.path)
        ours = (f"{__package__}.child", "multiprocessing.resource_tracker")
        with closing(Watcher()) as watcher:
            hazards = preloading.warm(lambda: preloading.preload(preloading.LAZY, (*ours, *self.extra)), None)
        effects.readers = {read.name: read.module for read in reversed(watcher.reads())}
        effects.written = dict(os.environ.items() - environment.items())
        effects.folders = [folder for folder in sys.path if folder not in path]
        return hazards


@dataclass(frozen=True)
class LayerWarmUp:
    steps: tuple[str, ...]
    state: InheritedState
    argv: list[str]

    def __call__(self) -> list[Hazard]:
        process_state.change_environment(dict(os.environ), self.state.environment)
        _hide_monitor()
        sys.path[:], sys.argv[:] = self.state.path + effects.folders, self.argv
        hazards, new = preloading.preload_checked(self.steps, allowed_readers=None, may_seed=True)
        effects.seeded_torch, effects.inherited = new.seeded_torch, new.variables
        effects.folders += new.folders
        return hazards


def _hide_monitor() -> None:
    """A script that an import runs would ask the monitor for a fork, while the monitor waits for us."""
    os.environ.pop(proxy.VARIABLE, None)


def describe(channel: socket.socket, calls: socket.socket, stacks: int) -> NoReturn:
    packages = {name: file_of(module) for name, module in list(sys.modules.items()) if "." not in name}
    framing.send(channel, LoadedModules(packages, effects.readers, effects.written, proxy.interpreter()))
    os._exit(0)
