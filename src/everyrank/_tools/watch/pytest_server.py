"""A process that forks a pytest for each run, and between runs imports the libraries that the last one used.

It starts with nothing imported, so the first run is a plain one. Whenever what it holds may be stale, it
replaces itself with a new interpreter.
"""

from __future__ import annotations

import gc
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import pytest

from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._core.system import framing, oscalls
from everyrank._core.system.environment_reads import file_of
from everyrank._core.system.frames import is_users_file
from everyrank._launch.launchers.forkserver import orphans
from everyrank._launch.launchers.forkserver.client import python_command
from everyrank._tools.watch.libraries import ImportPlan, PreloadedLibraries, loaded_libraries
from everyrank._tools.watch.protocol import RunResult

# pytest would warn that it cannot rewrite the asserts of plugins that are imported already.
_PRELOADED_PLUGINS = "ignore:Module already imported:pytest.PytestAssertRewriteWarning"


@dataclass
class _Collected:
    """What a run tells the server."""

    libraries: list[str] = field(default_factory=list)
    conflicts: dict[str, str] = field(default_factory=dict)
    configuration: str | None = None
    folders: set[str] = field(default_factory=set)
    hardware: VirtualHardware | None = None


class _Probe:
    """The plugin that looks at a run between its collection and its first test."""

    def __init__(self, libraries: PreloadedLibraries) -> None:
        self._libraries = libraries
        self.collected: _Collected | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        config = session.config
        files = filter(None, map(file_of, list(sys.modules.values())))
        folders = {os.path.dirname(file) for file in files if is_users_file(file)}
        ini = str(config.inipath) if config.inipath else None
        hardware = VirtualHardware.inherited(os.environ)
        self.collected = _Collected(loaded_libraries(), self._libraries.conflicts(), ini, folders, hardware)
        if self.collected.conflicts:
            pytest.exit("everyrank watch starts again with fewer libraries preloaded")
        try:
            return (yield)
        finally:
            # What tests import stays out, since they may prepare the environment for it first.
            self.collected.libraries += (name for name in loaded_libraries() if name.startswith("everyrank."))


def main() -> None:
    control, saved, arguments = socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3:]
    plan, asked = ImportPlan(), False
    if saved:
        with open(int(saved), "rb") as file:
            plan, asked = pickle.load(file)
    environment = dict(os.environ)
    signal.signal(signal.SIGINT, lambda *_: None)
    oscalls.adopt_orphans()
    control.set_inheritable(False)
    libraries = PreloadedLibraries(plan)
    with suppress(EOFError, ConnectionError):
        while libraries.load():
            gc.freeze()
            asked = asked or framing.receive(control)
            if changed := libraries.changed_file():
                print(f"everyrank watch: {changed} has changed, so everything is imported afresh.")
                plan = ImportPlan()
                break
            status, collected = _run(control, libraries, arguments)
            if collected.conflicts:
                plan.excluded.update(collected.conflicts)
                break
            asked = False
            framing.send(control, RunResult(status, collected.folders, plan.excluded))
            libraries.depend_on([collected.configuration])
            plan.hardware = plan.hardware or collected.hardware
            plan.modules[:] = dict.fromkeys((*plan.modules, *collected.libraries))
        _restart(control, (plan, asked), arguments, environment)
    orphans.sweep()
    # There is nothing to save, and tearing torch down takes half a second.
    os._exit(0)


def _restart(
    control: socket.socket, state: object, arguments: list[str], environment: Mapping[str, str]
) -> NoReturn:
    orphans.sweep()
    oscalls.flush_output()
    with tempfile.TemporaryFile() as file:
        pickle.dump(state, file)
        file.seek(0)
        descriptors = control.fileno(), file.fileno()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        # A handler does not survive exec, and Ctrl-C must not end the new interpreter as it starts.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.execve(sys.executable, python_command(__name__, *descriptors, *arguments), environment)


def _run(
    control: socket.socket, libraries: PreloadedLibraries, arguments: list[str]
) -> tuple[int, _Collected]:
    with tempfile.TemporaryFile() as answer:
        oscalls.flush_output()
        if (pid := os.fork()) == 0:
            control.close()
            sys.exit(_pytest(libraries, arguments, answer.fileno()))
        # By polling, since conda's Python has no `os.pidfd_open`.
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            # The command sends nothing during a run, so its socket is ready only when it has gone.
            if select.select([control], [], [], 0.02)[0]:
                raise EOFError
        status = os.waitstatus_to_exitcode(ended[1])
        orphans.sweep()
        answer.seek(0)
        written = answer.read()
    return status, pickle.loads(written) if written else _Collected()


def _pytest(libraries: PreloadedLibraries, arguments: list[str], answer: int) -> int:
    oscalls.die_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Each run would otherwise draw the same numbers, unlike a new interpreter.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    sys.argv[:] = ["pytest", *arguments]
    probe = _Probe(libraries)
    status = pytest.main(["-W", _PRELOADED_PLUGINS, *arguments], plugins=[probe])
    os.write(answer, pickle.dumps(probe.collected or _Collected(conflicts=libraries.conflicts())))
    return status
