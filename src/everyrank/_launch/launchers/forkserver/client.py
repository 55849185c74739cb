"""The supervisor's handle on a fork server: a process that starts ranks, and ends them when we go."""

from __future__ import annotations

import os
import select
import socket
import subprocess
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from typing import TypeVar

import psutil

from everyrank._core.system import framing, oscalls
from everyrank._core.system.debug_log import log
from everyrank._core.system.frames import PACKAGE
from everyrank._core.system.process_trees import kill_tree
from everyrank._launch.launchers.forkserver import loop
from everyrank._launch.launchers.forkserver.hazards import Hazard
from everyrank._launch.launchers.forkserver.observer import Contents
from everyrank._launch.supervisor.clock import Clock
from everyrank._launch.supervisor.rank_process import RankProcess, StartError

T = TypeVar("T")
WarmUp = Callable[[], Sequence[Hazard]]
"""Runs in a new server, and returns what would make forking from it wrong."""

_WARM_UP_SECONDS = 600.0
_ANSWER_SECONDS = 60
_MOST_SPARES = 8


class Unforkable(Exception):
    def __init__(self, hazards: Sequence[Hazard]) -> None:
        super().__init__("; ".join(hazard.reason for hazard in hazards))
        self.hazards = hazards


def python_command(module: str, *arguments: object) -> list[str]:
    """Runs `module.main()` in an interpreter like this one, with this copy of everyrank."""
    home = os.path.dirname(PACKAGE.rstrip(os.sep))
    # The working directory leaves the path, where a user's `random.py` would shadow the real one.
    code = (
        "import sys; sys.path[:] = [p for p in sys.path if p]; "
        f"sys.path.append({home!r}); from {module} import main; main()"
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", code, *map(str, arguments)]


class ForkServer:
    def __init__(self, control: socket.socket, pid: int, popen: subprocess.Popen[bytes] | None = None):
        self.pid = pid
        """The id of its reaper, if it has one. The reaper ends just after the server."""
        self._control = control
        self._popen = popen
        self._as_child: RankProcess | None = None
        """A layer, as the server below it knows it."""
        self._ready = False
        self._lock = threading.Lock()
        self._spares: deque[RankProcess] = deque()
        self._taken: list[RankProcess] = []

    @classmethod
    def forked(cls, warm_up: WarmUp) -> ForkServer:
        """A copy of this process. The caller has checked that this is safe."""
        ours, theirs = socket.socketpair()
        oscalls.flush_output()
        with warnings.catch_warnings():
            # Python warns of any thread; `hazards` knows which ones matter.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            ours.close()
            loop.serve_copy(theirs, warm_up)
        theirs.close()
        log.debug("started fork server %d as a copy of this process", pid)
        return cls(ours, pid)

    @classmethod
    def fresh(cls, warm_up: WarmUp | None, environment: Mapping[str, str]) -> ForkServer:
        """A new interpreter. Without `warm_up` it imports nothing, and starts its ranks as commands."""
        ours, theirs = socket.socketpair()
        with theirs:
            popen = subprocess.Popen(
                python_command(loop.__name__, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        log.debug("started fork server %d as a new interpreter", popen.pid)
        framing.send(ours, list(sys.path))
        framing.send(ours, warm_up)
        return cls(ours, popen.pid, popen)

    def layer(self, warm_up: WarmUp) -> ForkServer:
        """A copy of this server that has run `warm_up` too. Raises Unforkable if that was unsafe."""
        process = self.start(entry=loop.serve_layer)
        with ExitStack() as undo:
            undo.callback(process.close)
            process.started()
            log.debug("started fork server %d as a layer on %d", process.pid, self.pid)
            layer = ForkServer(process.channel, process.pid)
            framing.send(process.channel, warm_up)
            layer.wait_until_warm()
            layer._as_child = process
            _ = layer.contents
            undo.pop_all()
        return layer

    def ask(self, question: Callable[[], T]) -> T:
        """Has a fork call it."""
        with closing(self.start(entry=partial(loop.answer, question))) as process:
            answer: T = framing.receive(process.channel)
        return answer

    @cached_property
    def contents(self) -> Contents:
        return self.ask(Contents.here)

    def take(self, count: int, entry: loop.Entry | None = None) -> list[RankProcess]:
        """Processes that wait for their work. The next ones are forked while these run."""
        with ExitStack() as undo:
            taken = []
            for _ in range(count):
                taken.append(self._spares.popleft() if self._spares else self.start(entry=entry))
                undo.callback(taken[-1].close)
            for process in taken:
                process.started()
                if not process.waiting():
                    raise StartError("a rank died before it had a job")
            self._spares.extend(
                self.start(entry=entry) for _ in range(len(self._spares), min(count, _MOST_SPARES))
            )
            undo.pop_all()
        self._taken = [*self._running(), *taken]
        return taken

    def _running(self) -> list[RankProcess]:
        return [process for process in self._taken if process.life.fileno() >= 0]

    @property
    def busy(self) -> bool:
        return bool(self._running())

    def serves(self) -> bool:
        if any(psutil.pid_exists(process.pid) for process in self._running()):
            # Between the ranks of one world, an answer would have to wait for the fork of a spare.
            return self.alive
        return self.answers()

    @property
    def alive(self) -> bool:
        with suppress(psutil.Error):
            return self._control.fileno() >= 0 and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return False

    def answers(self) -> bool:
        """Surer than `alive`: a killed server and its spare ranks seem well until its memory is freed."""
        if not self._ready:
            return self.alive
        with self._lock, suppress(OSError):
            self._control.sendall(loop.PING)
            self._control.settimeout(1)
            try:
                for _ in range(_ANSWER_SECONDS):
                    with suppress(TimeoutError):
                        # One whose reaper has died is about to leave.
                        return self._control.recv(1) == loop.PING and self.alive
                    # A process that its imports started may hold the socket open.
                    if not self.alive:
                        break
            finally:
                self._control.settimeout(_WARM_UP_SECONDS)
        return False

    def wait_until_warm(self) -> None:
        with self._lock:
            if self._ready:
                return
            hazards = [Hazard("the process that ranks are forked from died or hung as it started")]
            self._control.settimeout(_WARM_UP_SECONDS)
            clock, poll = Clock(), select.poll()
            poll.register(self._control, select.POLLIN)
            while not (ready := poll.poll(100)) and clock.now() < _WARM_UP_SECONDS:
                pass
            if ready:
                with suppress(EOFError, TimeoutError):
                    hazards = framing.receive(self._control)
            if hazards:
                raise Unforkable(hazards)
            self._ready = True

    def start(
        self,
        command: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        entry: loop.Entry | None = None,
    ) -> RankProcess:
        """Asks for a rank without waiting for it. It may become a `command`, or call an `entry`."""
        self.wait_until_warm()
        sockets = [socket.socketpair() for _ in range(3)]
        pipes = [os.pipe() for _ in range(3)]
        life, channel, calls = (ours for ours, _ in sockets)
        stdout, stderr, stacks = (open(ours, "rb", buffering=0) for ours, _ in pipes)  # noqa: SIM115
        process = RankProcess(life, channel, calls, stdout, stderr, stacks)
        theirs = [end.detach() for _, end in sockets] + [end for _, end in pipes]
        try:
            for ours, _ in pipes:
                os.set_blocking(ours, False)
            with self._lock:
                socket.send_fds(self._control, [b"."], theirs)
                framing.send(self._control, (command, environment, entry))
        except OSError as error:
            process.close()
            raise StartError(f"the fork server is gone ({error})") from error
        finally:
            for end in theirs:
                os.close(end)
        return process

    def close(self) -> None:
        """Returns when the server and all its ranks are gone."""
        if self._control.fileno() < 0:
            return
        for spare in self._spares:
            spare.close()
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self._ready:
                with suppress(psutil.TimeoutExpired):
                    process.wait(5)
            if process.is_running():
                kill_tree(self.pid)
                process.wait(5)
        if self._popen is not None:
            self._popen.wait()
        if self._as_child is not None:
            self._as_child.close()
