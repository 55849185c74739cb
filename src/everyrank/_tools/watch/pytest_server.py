"""A process that forks a pytest for each run, and between runs imports the libraries that the last one used.

It starts with nothing imported, so the first run is a plain one. Whenever what it holds may be stale, it
replaces itself with a new interpreter.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import sys
import tempfile
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import pytest

from everyrank import _virtual_gpu
from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._core.system import framing, hidden_modules, import_log, inherited_heap, oscalls
from everyrank._core.system.environment_reads import file_of, is_installed
from everyrank._core.system.frames import is_users_file
from everyrank._core.system.hidden_modules import Stale
from everyrank._core.system.import_log import ImportLog, Step
from everyrank._core.system.patching import when_imported
from everyrank._launch.launchers.forkserver import conditions, orphans, preloading
from everyrank._launch.launchers.forkserver.client import python_command
from everyrank._rank.worker import process_state
from everyrank._tools.watch.protocol import RunResult

_CONFIGURATION = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")


@dataclass
class _Plan:
    """What earlier runs have shown. It outlives a server that has to start again."""

    steps: dict[str, Step] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    """What each run imports for itself, with the reason."""
    stale: str = ""
    """The module that was stale in the last run to find one preloaded."""
    asked: bool = False
    """The command waits for a run."""


@dataclass
class _Probe:
    """The plugin that looks at a run before its first test, and what the run tells the server."""

    steps: list[Step] = field(default_factory=list)
    stale: Stale | None = None
    configuration: str = ""
    folders: set[str] = field(default_factory=set)
    collected: set[str] = field(default_factory=set)
    """The modules that were loaded by then."""

    __hash__ = object.__hash__

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        files = filter(None, map(file_of, list(sys.modules.values())))
        self.folders = {os.path.dirname(file) for file in files if is_users_file(file)}
        self.configuration = str(session.config.inipath or "")
        self.collected = set(sys.modules)
        if "torch" in sys.modules:
            self.steps += map(Step.now, preloading.LAZY)
        return (yield)

    def take(self, imports: ImportLog) -> None:
        # What tests import stays out, since a run that finds it stale would have run those tests in vain.
        ours = [step for step in imports.steps if step.name.startswith("everyrank.")]
        self.steps = [*(step for step in imports.steps if step.name in self.collected), *self.steps, *ours]


class _Stamps(dict[str, object]):
    def add(self, paths: Iterable[str | None]) -> None:
        self.update({path: self._stamp(path) for path in paths if path and path not in self})

    def changed(self) -> str | None:
        return next((path for path, stamp in self.items() if self._stamp(path) != stamp), None)

    @staticmethod
    def _stamp(path: str) -> object:
        return conditions.answer(conditions.listing if os.path.isdir(path) else conditions.stamp, path)


def main() -> None:
    control, saved, arguments = socket.socket(fileno=int(sys.argv[1])), sys.argv[2], sys.argv[3:]
    plan = _Plan()
    if saved:
        with open(int(saved), "rb") as file:
            plan = pickle.load(file)
    environment = dict(os.environ)
    signal.signal(signal.SIGINT, lambda *_: None)
    oscalls.adopt_orphans()
    control.set_inheritable(False)
    sys.argv[:] = ["pytest", *arguments]
    with suppress(EOFError, ConnectionError):
        _serve(control, plan)
        _restart(control, plan, arguments, environment)
    orphans.sweep()
    # There is nothing to save, and tearing torch down takes half a second.
    os._exit(0)


def _serve(control: socket.socket, plan: _Plan) -> None:
    """Returns when this process is of no more use."""
    stamps = _Stamps()
    # A folder's listing changes when pip puts a package into it, or takes one out.
    stamps.add([*filter(is_installed, sys.path), *map(os.path.abspath, _CONFIGURATION)])
    inherited_heap.thaw_on_request()
    while _preload(plan):
        stamps.add(file_of(hidden_modules.peek(name)) for name in [*sys.modules, *hidden_modules.bundles])
        inherited_heap.prepare_for_forks()
        plan.asked = plan.asked or framing.receive(control)
        if changed := stamps.changed():
            print(f"everyrank watch: {changed} has changed, so everything is imported afresh.")
            plan.steps, plan.refused = {}, {}
            return
        status, probe = _run(control)
        if probe.stale:
            print(f"\neveryrank watch: the run starts again, because {probe.stale.reason}.")
            if probe.stale.module == plan.stale:
                plan.refused[plan.stale] = probe.stale.reason
            plan.steps, plan.stale = {}, probe.stale.module
            return
        plan.asked, plan.stale = False, "" if plan.steps else plan.stale
        framing.send(control, RunResult(status, probe.folders, plan.refused))
        stamps.add([probe.configuration])
        plan.steps |= {step.name: step for step in probe.steps}


def _preload(plan: _Plan) -> bool:
    """Imports what the plan has gained. False says that this spoiled the process, and the plan knows why."""
    steps = preloading.without(plan.refused, plan.steps.values())
    if not steps:
        return True
    # A library may look for CUDA as it is imported.
    if not hidden_modules.holds("torch") and (hardware := VirtualHardware.inherited(steps[-1].environment)):
        when_imported("torch", lambda torch: _virtual_gpu.install(*hardware))
    hazards = preloading.hold(steps, plan.refused)
    steps, blamed = preloading.replan(steps, hazards)
    plan.steps = {step.name: step for step in steps}
    plan.refused |= {name: hazard.reason for name, hazard in blamed.items()}
    return not hazards


def _restart(
    control: socket.socket, plan: _Plan, arguments: list[str], environment: Mapping[str, str]
) -> NoReturn:
    orphans.sweep()
    oscalls.flush_output()
    with tempfile.TemporaryFile() as file:
        pickle.dump(plan, file)
        file.seek(0)
        descriptors = control.fileno(), file.fileno()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        # A handler does not survive exec, and Ctrl-C must not end the new interpreter as it starts.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        os.execve(sys.executable, python_command(__name__, *descriptors, *arguments), environment)


def _run(control: socket.socket) -> tuple[int, _Probe]:
    with tempfile.TemporaryFile() as answer:
        oscalls.flush_output()
        if (pid := os.fork()) == 0:
            control.close()
            sys.exit(_pytest(os.dup(answer.fileno())))
        # By polling, since conda's Python has no `os.pidfd_open`.
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            # The command sends nothing during a run, so its socket is ready only when it has gone.
            if select.select([control], [], [], 0.02)[0]:
                raise EOFError
        status = os.waitstatus_to_exitcode(ended[1])
        orphans.sweep()
        answer.seek(0)
        written = answer.read()
    # The first answer counts.
    return status, pickle.loads(written) if written else _Probe()


def _pytest(answer: int) -> int:
    oscalls.die_with_parent()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process_state.unseed_generators()
    tempfile.tempdir = None
    probe = _Probe()

    def on_stale(stale: Stale) -> None:
        os.write(answer, pickle.dumps(_Probe(stale=stale)))
        # Once tests have begun, their fixtures must be torn down.
        if not probe.collected:
            oscalls.flush_output()
            os._exit(1)

    hidden_modules.on_stale = on_stale
    with import_log.recording(probe.take):
        status = pytest.main(sys.argv[1:], plugins=[probe])
    os.write(answer, pickle.dumps(probe))
    return status
