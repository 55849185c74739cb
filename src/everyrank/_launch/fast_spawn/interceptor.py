"""Runs the monitor and the fork servers for the test process, and decides which processes are forked."""

from __future__ import annotations

import io
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from multiprocessing import context, reduction, resource_tracker, spawn
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FunctionType
from typing import Any

from everyrank._core.compat import torch_harnesses
from everyrank._core.model.spec import WorldSpec
from everyrank._core.system import oscalls, patching
from everyrank._core.system.debug_log import log
from everyrank._core.system.environment_reads import file_of, is_projects
from everyrank._core.system.import_log import ImportLog, Step, opening_imports
from everyrank._launch.fast_spawn import child as fork_side
from everyrank._launch.fast_spawn import messages, proxy
from everyrank._launch.fast_spawn.attach_server import AttachServer
from everyrank._launch.fast_spawn.commands import PythonCommand
from everyrank._launch.fast_spawn.forked_popen import ForkedPopen
from everyrank._launch.fast_spawn.inheritance import InheritedState, ignored_by, traits_of
from everyrank._launch.fast_spawn.main_thread import MainThreadWaiter
from everyrank._launch.fast_spawn.messages import StartRequest
from everyrank._launch.fast_spawn.monitor import Monitor
from everyrank._launch.fast_spawn.monitored import MonitoredProcess
from everyrank._launch.fast_spawn.servers import BaseServer, MustSpawn, ServerPool
from everyrank._launch.fast_spawn.subprocesses import PopenHook
from everyrank._launch.supervisor.rank_process import StartError

# A fork gets what these do from its command, so they need not be the same as its server's.
_APPLIED_IN_THE_FORK = ("PYTHONPATH", "PYTHONUNBUFFERED", "OMP_NUM_THREADS")
_OUTSIDE = "it was started outside a test's set-up and body"


@dataclass
class Tally:
    forked: int = 0
    reasons: list[str] = field(default_factory=list)
    """Why processes were really spawned."""
    overlooked: list[tuple[int, int, MonitoredProcess | None]] = field(default_factory=list)
    """The rank and exit code of each process whose failure torch's test class ignored."""
    own_seconds: list[dict[str, float]] = field(default_factory=list)
    """For some of the processes, how long each of the user's own modules took to import."""


class Interceptor:
    def __init__(self, spec: WorldSpec, preload: tuple[str, ...]) -> None:
        self._waiter = MainThreadWaiter(lambda: self._popen_hook.peers)
        self.monitor = Monitor(spec, self._waiter)
        self._pools = [ServerPool(preload) for _ in range(spec.hash_seeds)]
        self._tally = Tally()
        self._test, self._launched = object(), 0
        self._commands: dict[int, PythonCommand] = {}
        """What each running fork of a command runs."""
        self._unforkable: dict[Hashable, str] = {}
        """The scripts that have found a module stale, with the reason."""
        self._started: set[Hashable] = set()
        self.phase = object()
        self.stale: tuple[str, object] | None = None
        """Why a fork was not like a new process, and the phase in which it was started."""
        self.forbidden: str | None = _OUTSIDE
        """Why no process is forked at present."""
        self._forkserver_environment: dict[str, str] | None = None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._undo = ExitStack()

    def install(self) -> None:
        undo = self._undo.callback
        for step in (torch_harnesses.restore, *(pool.close for pool in self._pools), self.monitor.close):
            undo(step)
        self._intercept(context.SpawnProcess, InheritedState.now)
        if not oscalls.LINUX:
            return
        self._intercept(context.ForkServerProcess, self._forkserver_state)
        if threading.current_thread() is threading.main_thread() and oscalls.STOP_SIGNAL is not None:
            undo(
                signal.signal, oscalls.STOP_SIGNAL, signal.signal(oscalls.STOP_SIGNAL, self._waiter.interrupt)
            )
        undo(self._waiter.watch(self.monitor))
        server = AttachServer(self.monitor, self._start_command)
        undo(server.close)
        for name, value in server.variables(os.environ).items():
            undo(_set_variable, name, os.environ.get(name))
            os.environ[name] = value
        self._first_environment = dict(os.environ)
        """What the first servers start with."""
        self._popen_hook = PopenHook(server)
        undo(self._popen_hook.install())
        undo(self._popen_hook.wait_for_peers)

    def expect_tests(self) -> None:
        """Says that the process is now as most tests will find it. The first call starts the servers."""
        if oscalls.LINUX:
            with self._lock:
                for pool in self._pools:
                    pool.expect(InheritedState.now())

    def next_test(self) -> None:
        self._test, self._launched = object(), 0
        self._waiter.next_test()
        self.monitor.next_test()

    @contextmanager
    def forking(self, unless: str | None) -> Iterator[None]:
        """Goes around what can be run again."""
        self.forbidden = unless
        try:
            yield
        finally:
            self.forbidden = _OUTSIDE
            self.monitor.catch_up()

    def begin_again(self) -> None:
        """Forgets all that the test's processes have done."""
        self.monitor.take_evidence(failed=False)
        self.stale, self._tally = None, Tally()
        self.next_test()

    def take_tally(self) -> Tally:
        tally, self._tally = self._tally, Tally()
        return tally

    def close(self) -> None:
        if os.getpid() == self._pid:
            self._undo.close()

    def _intercept(self, kind: Any, state: Callable[[], InheritedState]) -> None:
        """`_Popen` is the one function through which every launcher starts a Process of this kind."""
        really_start = kind._Popen

        def start(process: BaseProcess) -> Any:
            if os.getpid() == self._pid:
                torch_harnesses.hear_of_overlooked(self._overlooked)
                try:
                    if not oscalls.LINUX:
                        raise MustSpawn("only Linux can fork safely")
                    with self._lock:
                        return self._fork_process(process, state())
                except MustSpawn as reason:
                    self._really_spawns(str(reason))
                    if proxy.VARIABLE not in os.environ or sys.flags.ignore_environment:
                        self.monitor.note_unfollowed(f"processes were really spawned, because {reason}")
            return really_start(process)

        self._undo.callback(patching.replace(kind, "_Popen", staticmethod(start)))

    def _forkserver_state(self) -> InheritedState:
        """multiprocessing starts its own fork server once, and its processes all have that environment."""
        from multiprocessing import forkserver

        theirs: Any = forkserver._forkserver
        if theirs._forkserver_pid is not None or theirs._preload_modules != ["__main__"]:
            raise MustSpawn("multiprocessing's own fork server is running, or has modules to preload")
        now = InheritedState.now()
        self._forkserver_environment = self._forkserver_environment or now.environment
        return replace(now, environment=self._forkserver_environment)

    def _really_spawns(self, reason: str) -> None:
        log.debug("a process is really spawned, because %s", reason)
        self._tally.reasons.append(reason)

    def _overlooked(self, rank: int, process: Any) -> None:
        self._tally.overlooked.append((rank, process.exitcode, getattr(process._popen, "child", None)))

    def _base_for(self, state: InheritedState) -> BaseServer:
        if self.forbidden:
            raise MustSpawn(self.forbidden)
        # By the count of set bits, so that every axis of a mesh mixes the hash seeds.
        return self._pools[self._launched.bit_count() % len(self._pools)].base_for(state, self._test)

    def _fork(
        self,
        base: BaseServer,
        state: InheritedState,
        work: _PickledProcess | PythonCommand,
        descriptors: list[int],
    ) -> MonitoredProcess:
        target, parent = (work, work.parent) if isinstance(work, PythonCommand) else (work.pickles, self._pid)
        kind, phase = work.kind, self.phase
        ignores = {number: number in state.ignored for number in state.ignored ^ base.began.ignored}
        request = StartRequest(state.environment, ignores, target, parent, self.monitor.spec)
        with ExitStack() as unless_started:
            try:
                # A script that a layer's import runs would ask us for a fork, while we wait for the layer.
                variables = {
                    name: value for name, value in state.environment.items() if name != proxy.VARIABLE
                }
                if work.identity not in self._started:
                    self._started.add(work.identity)
                    base.layers.foresee(kind, work.opening(variables))
                [fork] = base.layers.choose(base.server, kind, variables).take(1, fork_side.main)
                unless_started.callback(fork.close)
                messages.send_request(fork.channel, request, descriptors)
            except (StartError, EOFError, OSError) as error:
                raise MustSpawn(f"no process could be forked ({str(error) or 'its server died'})") from None
            unless_started.pop_all()
        log.debug("forked process %d for %s", fork.pid, work.name)
        self._launched += 1
        self._tally.forked += 1

        def keep(imports: ImportLog) -> None:
            if imports.own_seconds:
                self._tally.own_seconds.append(dict(imports.own_seconds))
            if imports.stale:
                self.stale = self.stale or (imports.stale.reason, phase)
            # A command's kind has all scripts in it, and the others are not to blame.
            if imports.stale and isinstance(work, PythonCommand):
                self._unforkable[work.identity] = imports.stale.reason
            else:
                base.layers.learn(kind, imports)

        return MonitoredProcess(fork, work.name, on_import_log=keep)

    def _fork_process(self, process: BaseProcess, state: InheritedState) -> ForkedPopen:
        base = self._base_for(state)
        oscalls.flush_output()
        with ExitStack() as lent, ExitStack() as unless_started:
            theirs, tether = os.pipe()
            lent.callback(os.close, theirs)
            unless_started.callback(os.close, tether)
            pickled = _PickledProcess(process, [0, 1, 2, theirs, resource_tracker.getfd()])
            child = self._fork(base, state, pickled, pickled.descriptors)
            unless_started.pop_all()
        popen = ForkedPopen(child, tether, self.monitor.before_signal)
        self.monitor.add(child)
        torch_harnesses.hasten()
        return popen

    def _start_command(
        self, command: PythonCommand, pid: int, connection: socket.socket, descriptors: list[int]
    ) -> None:
        """On the attach server's thread. An interpreter that gets no answer runs the command itself."""
        if not command.is_worth_forking(self._commands.get(command.parent)):
            return
        try:
            with self._lock:
                child = self._fork_command(command, pid, descriptors)
        except MustSpawn as reason:
            self._really_spawns(f"{command.name}: {reason}")
            return
        fork, to_proxy = child.process.pid, connection.dup()

        def tell(number: int) -> None:
            with suppress(OSError):
                to_proxy.sendall(proxy.encode(number))

        def on_exit(code: int) -> None:
            del self._commands[fork]
            with to_proxy:
                tell(code)

        self._commands[fork] = command
        child.proxy, child.on_exit = pid, on_exit
        tell(fork)
        self.monitor.add(child)

    def _fork_command(self, command: PythonCommand, pid: int, descriptors: list[int]) -> MonitoredProcess:
        if reason := command.obstacle() or self._unforkable.get(command.identity):
            raise MustSpawn(reason)
        ours = InheritedState.now()
        traits = ours.traits | traits_of(pid)
        state = InheritedState(command.environment, traits, ignored_by(pid))
        # A fork can lower the number of threads, but cannot find out what the default would have been.
        threads = command.environment.get("OMP_NUM_THREADS", "").isdecimal()
        applied = [name for name in _APPLIED_IN_THE_FORK if threads or name != "OMP_NUM_THREADS"]
        environment = {name: value for name, value in command.environment.items() if name not in applied}
        environment |= {name: value for name, value in self._first_environment.items() if name in applied}
        base = self._base_for(replace(state, environment=environment))
        for name, value in base.interpreter.items():
            if command.interpreter[name] != value:
                raise MustSpawn(f"the {name} changed")
        return self._fork(base, state, command, descriptors)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class _PickledProcess:
    """A Process, pickled. Queues, pipes and shared tensors ask it to take their descriptors along."""

    DupFd = messages.InheritedDescriptor

    def __init__(self, process: BaseProcess, descriptors: list[Any]) -> None:
        self.name = process.name
        self.descriptors = descriptors
        modules: set[str] = set()

        class ModuleNotingPickler(reduction.ForkingPickler):
            def reducer_override(self, thing: object) -> Any:
                if isinstance(thing, type | FunctionType):
                    modules.add(thing.__module__)
                return NotImplemented

        written = io.BytesIO()
        preparation = spawn.get_preparation_data(process.name)
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            for thing in (preparation, process):
                ModuleNotingPickler(written).dump(thing)
        finally:
            context.set_spawning_popen(None)
        self.pickles = written.getvalue()
        self._files = frozenset(filter(None, (file_of(sys.modules.get(name)) for name in modules)))
        self.kind = self.identity = self._files
        """Processes whose pickles name the same modules import the same libraries."""

    def opening(self, environment: dict[str, str]) -> tuple[Step, ...]:
        own = map(Path, sorted(filter(is_projects, self._files)))
        sources = (file.read_bytes() for file in own if file.is_file())
        names = (name for source in sources for name in opening_imports(source, sys.path))
        return tuple(replace(Step.now(name), environment=environment) for name in names)

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return len(self.descriptors) - 1
