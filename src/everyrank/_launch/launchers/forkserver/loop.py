"""Inside a fork server. It runs no test: it forks ranks, reports their deaths, and ends them."""

from __future__ import annotations

import atexit
import os
import select
import signal
import socket
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from everyrank._core.system import coverage, framing, inherited_heap, oscalls, written_pages
from everyrank._launch.launchers.forkserver import orphans
from everyrank._launch.launchers.forkserver.hazards import Hazard

Entry = Callable[[socket.socket, socket.socket, int], object]
"""Takes the place of `worker.lifecycle.serve` in a forked child."""

PING = b"?"
"""The server sends it back, to show that it is alive."""

_FORKS_UNTIL_HUGE_PAGES = 64
"""Moving to huge pages costs what 30 to 150 forks save, by the machine, so a short run does without."""
_FORKS_BETWEEN_RENEWALS = 256
"""The server's own writes split some of those pages again."""
_FORKS_BETWEEN_SAMPLES = 32


def main() -> NoReturn:
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    orphans.fork_reaper(control)
    sys.path[:] = framing.receive(control)
    serve_on(control, lambda: framing.receive(control))


def serve_copy(control: socket.socket, warm_up: Callable[[], Sequence[Hazard]]) -> NoReturn:
    try:
        os.setsid()
        coverage.stop_inherited()
        with open(os.devnull, "r+b") as nothing:
            for standard in range(3):
                os.dup2(nothing.fileno(), standard)
        orphans.fork_reaper(control)
        serve_on(control, lambda: warm_up)
    finally:
        os._exit(1)


def serve_layer(channel: socket.socket, calls: socket.socket, stacks: int) -> NoReturn:
    """An `Entry`: the forked child becomes a fork server in its turn."""
    calls.close()
    os.close(stacks)
    with open(os.devnull, "wb") as nothing:
        # Nobody reads the pipes that it was given.
        for standard in (1, 2):
            os.dup2(nothing.fileno(), standard)
    serve_on(channel, lambda: framing.receive(channel))


def answer(question: Callable[[], object], channel: socket.socket, *_: object) -> NoReturn:
    """An `Entry`, once it has its question."""
    framing.send(channel, question())
    os._exit(0)


def serve_on(
    control: socket.socket, prepare: Callable[[], Callable[[], Sequence[Hazard]] | None]
) -> NoReturn:
    try:
        parent = os.getppid()
        # Nothing watches the socket during the imports.
        oscalls.die_with_parent()
        hazards: Sequence[Hazard] = ()
        try:
            inherited_heap.thaw_on_request()
            warm_up = prepare()
            if warm_up is not None:
                hazards = warm_up()
                _forget_exit_handlers()
                _forget_helpers()
                inherited_heap.prepare_for_forks()
        except BaseException as error:
            last_line = traceback.format_exception_only(error)[-1].strip()
            hazards = [Hazard(f"the process that ranks are forked from failed to start ({last_line})")]
        oscalls.flush_output()
        if not hazards:
            oscalls.die_with_parent(False)
        framing.send(control, hazards)
        if not hazards:
            _ServerLoop(control, parent).run()
    finally:
        oscalls.remove_openmp_file(os.getpid())
        os._exit(0)


def _forget_exit_handlers() -> None:
    """A rank runs the exit handlers that it registered itself. Inherited ones would remove others' files."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False
    if (process := sys.modules.get("multiprocessing.process")) is not None:
        process._children.clear()
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        # These check the process's id themselves.
        atexit.register(util._run_finalizers)


def _forget_helpers() -> None:
    """multiprocessing takes its helper processes for children, which they are not to a rank."""
    if (module := sys.modules.get("multiprocessing.forkserver")) is not None:
        # Each rank starts a server of its own, whose processes then have that rank's environment.
        server = module._forkserver
        if server._forkserver_alive_fd is not None:
            os.close(server._forkserver_alive_fd)
        server._forkserver_address = server._forkserver_alive_fd = server._forkserver_pid = None
    if (module := sys.modules.get("multiprocessing.resource_tracker")) is not None:
        # The tracker stays shared, as with any child: it knows what the imports made, and outlives a rank.
        module._resource_tracker._pid = None


class _ServerLoop:
    def __init__(self, control: socket.socket, parent: int) -> None:
        self._control = control
        self._parent = parent
        self._lives: dict[int, socket.socket] = {}
        self._watched: dict[int, int] = {}
        """The process behind each life socket that the supervisor still holds, by descriptor."""
        self._not_ranks: set[int] = set()
        """Started with an `Entry`. Their orphans are spared, as torch's shared-memory manager must be."""
        self._forks = 0
        self._pages = written_pages.WrittenPages()
        self._poll = select.poll()
        self._signals, self._signals_writer = socket.socketpair()
        self._signals_writer.setblocking(False)
        self._handlers = {
            number: signal.signal(number, lambda *_: None) for number in (signal.SIGCHLD, *orphans.ENDING)
        }
        signal.set_wakeup_fd(self._signals_writer.fileno(), warn_on_full_buffer=False)
        # What the imports started may be a service that the tests use.
        self._spared = {child.pid for child in psutil.Process().children()}
        oscalls.adopt_orphans()

    def run(self) -> None:
        self._poll.register(self._control, select.POLLIN)
        self._poll.register(self._signals, select.POLLIN)
        try:
            while os.getppid() == self._parent and self._step():
                pass
        finally:
            for pid in self._lives:
                orphans.kill(pid)
            orphans.sweep()

    def _step(self) -> bool:
        ready = {descriptor for descriptor, _ in self._poll.poll(orphans.PARENT_CHECK_SECONDS * 1000)}
        for descriptor in ready & self._watched.keys():
            self._poll.unregister(descriptor)
            orphans.kill(self._watched.pop(descriptor))
        if self._signals.fileno() in ready:
            if set(self._signals.recv(4096)) & set(orphans.ENDING):
                return False
            self._reap()
        if self._control.fileno() in ready:
            request, descriptors, _, _ = socket.recv_fds(self._control, 1, 6)
            if request == PING:
                self._control.sendall(request)
            elif descriptors:
                self._fork(descriptors, *framing.receive(self._control))
            else:
                return False
        return True

    def _fork(
        self,
        descriptors: list[int],
        command: Sequence[str],
        environment: Mapping[str, str],
        entry: Entry | None,
    ) -> None:
        life = socket.socket(fileno=descriptors[0])
        pid = os.fork()
        if pid == 0:
            try:
                life.close()
                self._become_rank(descriptors[1:], command, environment, entry)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
            os._exit(1)
        for descriptor in descriptors[1:]:
            os.close(descriptor)
        self._lives[pid] = life
        if entry is not None:
            self._not_ranks.add(pid)
        self._watched[life.fileno()] = pid
        self._poll.register(life, select.POLLIN)
        with suppress(OSError):
            framing.send(life, pid)
        if not command:
            self._forks += 1
            if self._forks % _FORKS_BETWEEN_RENEWALS == _FORKS_UNTIL_HUGE_PAGES:
                oscalls.use_huge_pages()

    def _become_rank(
        self,
        descriptors: list[int],
        command: Sequence[str],
        environment: Mapping[str, str],
        entry: Entry | None,
    ) -> None:
        channel, calls, stdout, stderr, stacks = descriptors
        os.setpgid(0, 0)
        oscalls.die_with_parent()
        oscalls.adopt_orphans()
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for connection in (self._control, self._signals, self._signals_writer, *self._lives.values()):
            connection.close()
        for standard, pipe in ((1, stdout), (2, stderr)):
            os.dup2(pipe, standard)
            os.close(pipe)
        for descriptor in (channel, calls, stacks):
            os.set_inheritable(descriptor, bool(command))
        if command:
            os.execve(command[0], [*command, str(channel), str(calls), str(stacks)], environment)
        if (util := sys.modules.get("multiprocessing.util")) is not None:
            # As in a child of multiprocessing's own. Ranks would otherwise share a manager's connection.
            util._run_after_forkers()
        from everyrank._rank.worker.lifecycle import serve

        if entry is None and self._forks % _FORKS_BETWEEN_SAMPLES == 0:
            self._pages.take_as_sample()
        elif entry is None:
            self._pages.copy_until_readable(channel)
        (entry or serve)(socket.socket(fileno=channel), socket.socket(fileno=calls), stacks)

    def _reap(self) -> None:
        ended = {}
        for pid in self._lives:
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                ended[pid] = os.waitstatus_to_exitcode(status)
        lives = {pid: self._lives.pop(pid) for pid in ended}
        for pid in ended.keys() - self._not_ranks:
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        if ended.keys() & self._not_ranks:
            self._not_ranks -= ended.keys()
            self._spared |= orphans.children() - self._lives.keys()
        # A live rank adopts its own orphans, so none of these is in use.
        orphans.sweep(self._lives.keys() | self._spared)
        for pid, life in lives.items():
            oscalls.remove_openmp_file(pid)
            if self._watched.pop(life.fileno(), None) is not None:
                self._poll.unregister(life)
            with life, suppress(OSError):
                framing.send(life, ended[pid])
