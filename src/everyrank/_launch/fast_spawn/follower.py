"""Inside a process that another launcher started: reports to the monitor once it makes a default group."""

from __future__ import annotations

import atexit
import builtins
import dis
import faulthandler
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from everyrank._core.model.findings import Finding
from everyrank._core.model.messages import CheckingOff
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.variables import VIRTUAL_GPUS
from everyrank._core.system import framing, oscalls, patching
from everyrank._launch.fast_spawn import proxy
from everyrank._launch.fast_spawn.messages import GroupJoined, ProgramEnded, StacksAvailable
from everyrank._rank import tap

LINGER = 0.5
"""About what an interpreter with torch takes to exit. Peers that are still connecting rely on that time."""
_FOR_MONITOR = 10.0
_START_TIME = 19
"""The place of that field in /proc/self/stat, counted from the one after the name."""


class MonitorLink:
    """A process's end of its connection to the monitor."""

    def __init__(self, channel: socket.socket, calls: socket.socket, spec: WorldSpec) -> None:
        self._channel = channel
        self._calls = calls
        self._spec = spec
        self._pid = os.getpid()
        self._stacks: int | None = None
        self._hears_crashes = False
        self.has_joined = False

    @property
    def is_ours(self) -> bool:
        """False in a child that the program has forked."""
        return os.getpid() == self._pid

    def send(self, message: object) -> None:
        # The program may have closed every descriptor.
        if self.is_ours:
            with suppress(OSError):
                framing.send(self._channel, message)

    def offer_stacks(self, stacks: int) -> None:
        """Writes them to `stacks` when the monitor asks, on a crash, and when the launcher ends this rank."""
        assert oscalls.STACKS_SIGNAL is not None
        self._stacks, self._hears_crashes = stacks, not faulthandler.is_enabled()
        if self._hears_crashes:
            faulthandler.enable(stacks)
        faulthandler.register(oscalls.STACKS_SIGNAL, stacks)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, stacks, chain=True)
        self.send(StacksAvailable())

    def withdraw_stacks(self) -> None:
        """In a fork of a rank, such as a loader's worker, whose stack would be taken for the rank's."""
        assert oscalls.STACKS_SIGNAL is not None
        if self._stacks is not None:
            if self._hears_crashes:
                faulthandler.disable()
            faulthandler.unregister(oscalls.STACKS_SIGNAL)
            # Otherwise this would also undo a handler that the program has set.
            if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                faulthandler.unregister(signal.SIGTERM)

    def joined(self, group: GroupJoined) -> None:
        self.send(group)
        if self._spec.check != "off" and not self.has_joined:
            tap.start(self._calls, group.rank, advise=self._spec.advises)
        self.has_joined = True

    def end(self, code: int, patience: float) -> None:
        """Waits up to `patience` seconds for the monitor's permission to exit."""
        if not self.is_ours:
            return
        if code:
            tap.failed()
        if self.has_joined and VIRTUAL_GPUS in os.environ and not _in_test_process:
            from everyrank._rank.platform import virtual_gpus

            virtual_gpus.end_job(healthy=not code)
        tap.finish()
        self.send(ProgramEnded(code))
        if patience:
            oscalls.flush_output()
            with suppress(OSError):
                self._channel.settimeout(patience)
                self._channel.recv(1)

    def close(self) -> None:
        self._channel.close()
        self._calls.close()


class _AttachedLink(MonitorLink):
    """Of a process that is not our fork. The monitor cannot see its exit code, so it has to be told."""

    def __init__(self, address: str) -> None:
        channel = socket.socket(fileno=proxy.connect(address).detach())
        (calls, their_calls), (self._life, their_life) = socket.socketpair(), socket.socketpair()
        their_stacks, stacks = os.pipe()
        for ours in (channel, calls):
            ours.settimeout(None)
        with their_calls, their_life, open(their_stacks, "rb"), open("/proc/self/stat") as stat:
            started = int(stat.read().rpartition(")")[2].split()[_START_TIME]) / os.sysconf("SC_CLK_TCK")
            details = {
                "started": started,
                "imported_torch": os.getpid() == _installed_in and not _in_test_process,
            }
            descriptors = [their_life.fileno(), their_calls.fileno(), their_stacks]
            proxy.introduce(channel, proxy.RANK, details, descriptors)
        super().__init__(channel, calls, framing.receive(channel))
        self._asked_code = 0
        *_, (self._outermost, _) = traceback.walk_stack(
            sys._current_frames()[threading.main_thread().ident or 0]
        )
        self.offer_stacks(stacks)
        for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
            patching.wrap(owner, name, self._noting_code)
        patching.wrap(os, "_exit", self._ending_first)
        # So that it can still be pickled, as the target of a Process.
        os._exit.__module__ = "os"

    @property
    def exit_code(self) -> int:
        """As far as it can be known from within: the code of a ``raise SystemExit`` cannot."""
        frame = self._outermost
        if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return 0
        # Python keeps an exception that nothing caught here, and pytest one that it has caught.
        if getattr(getattr(sys, "last_traceback", None), "tb_frame", None) is frame:
            return -signal.SIGINT if isinstance(sys.last_value, KeyboardInterrupt) else 1
        return self._asked_code

    def _noting_code(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def leave(code: object = None) -> None:
            __tracebackhide__ = True
            self._asked_code = code if isinstance(code, int) else int(code is not None)
            original(code)

        return leave

    def _ending_first(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def leave(status: int) -> None:
            try:
                self.end(status, _FOR_MONITOR)
            finally:
                original(status)

        return leave

    def end(self, code: int, patience: float) -> None:
        if self.is_ours and self._life.fileno() >= 0:
            super().end(code, 0)
            # Once the monitor has closed this socket, it sends no signal that an ending Python would die of.
            with self._life, suppress(OSError):
                framing.send(self._life, code)
                self._life.settimeout(patience)
                self._life.recv(1)
            self.close()

    def close(self) -> None:
        super().close()
        self._life.close()


link: MonitorLink | None = None
_installed_in = 0
_in_test_process = False


def install(address: str) -> None:
    """Call it right after torch is imported, before a program can take references to torch's functions."""
    global _installed_in
    import torch.distributed as dist

    if _installed_in or not dist.is_available():
        return
    from everyrank._core.compat import torch_groups

    def around(original: Callable[[Any], None]) -> Callable[[Any], None]:
        def default_changed(group: Any) -> None:
            original(group)
            if group is not None and group.size() > 1 and not _has_supervisor():
                _report_group(address)

        return default_changed

    def witness(finding: Finding) -> None:
        proxy.tell(address, proxy.FINDING, astuple(finding))

    tap.install()
    patching.when_imported("everyrank._virtual_gpu.reporting", lambda module: module.set_witness(witness))
    patching.wrap(*torch_groups.group_seams()["default_changed"], around)
    _installed_in = os.getpid()
    os.register_at_fork(after_in_child=_forget_link)
    # Registered early, so that it runs after the program's own handlers, which may still make calls.
    atexit.register(_end_attached)


def follow_test_process(address: str) -> None:
    """For a test process that is about to be a rank itself, unless another monitor follows it."""
    global _in_test_process
    if not _installed_in and "torch" in sys.modules:
        _in_test_process = True
        install(address)


def store_address(store: Any) -> object:
    """What the members of one world have in common. None for a store that does not tell."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return os.path.realpath(store.path) if hasattr(store, "path") else getattr(store, "port", None)


def _has_supervisor() -> bool:
    """Whether this is the rank of a marked test or of `everyrank run`, which is checked already."""
    return getattr(sys.modules.get("everyrank._rank.worker.link"), "current", None) is not None


def _report_group(address: str) -> None:
    import torch.distributed as dist

    from everyrank._core.compat import torch_groups

    if _in_test_process and link is not None:
        # Its new peers are other processes. A failure's code keeps the checker from judging the old world.
        link.end(1, _FOR_MONITOR)
        _forget_link()
    if (problem := tap.install()) is not None:
        if attached := _link_to(address):
            attached.send(CheckingOff(problem))
        return
    from everyrank._rank.tap.recorder import Active

    if (default := Active.defaults.current) is not None and (attached := _link_to(address)):
        store = store_address(torch_groups.default_store())
        fake = dist.get_backend() == "fake"
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        attached.joined(GroupJoined(default.rank, default.size, default.epoch, store, fake, restarted))


def _link_to(address: str) -> MonitorLink | None:
    global link
    if link is None:
        # A process that has outlived its monitor goes on without one.
        with suppress(OSError, EOFError):
            link = _AttachedLink(address)
    return link


def _forget_link() -> None:
    """Also after a fork: the monitor takes a process for alive while any copy of its sockets is open."""
    global link
    if link is not None:
        link.close()
        link.withdraw_stacks()
        link = None


def _end_attached() -> None:
    if isinstance(link, _AttachedLink):
        link.end(link.exit_code, _FOR_MONITOR)
