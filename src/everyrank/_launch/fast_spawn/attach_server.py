"""The socket at which descendants reach the monitor: ranks to attach, and new interpreters to get a fork."""

from __future__ import annotations

import marshal
import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

from everyrank._core.model.findings import Finding
from everyrank._core.system import framing, start_hook
from everyrank._core.system.debug_log import log
from everyrank._launch.fast_spawn import proxy
from everyrank._launch.fast_spawn.attached import AttachedProcess
from everyrank._launch.fast_spawn.commands import PythonCommand
from everyrank._launch.fast_spawn.monitor import Monitor
from everyrank._launch.fast_spawn.monitored import MonitoredProcess
from everyrank._launch.fast_spawn.unlisted_thread import UnlistedThread

_PATIENCE = 30.0
_MOST_DESCRIPTORS = 4

ForkCommand = Callable[[PythonCommand, int, socket.socket, list[int]], None]
"""Gets a command, its interpreter's id, the connection and the descriptors. It copies what it keeps."""


class AttachServer:
    def __init__(self, monitor: Monitor, fork_command: ForkCommand | None = None) -> None:
        """Without `fork_command`, every interpreter runs its own command."""
        self.address = f"everyrank-{secrets.token_hex(12)}"
        self._monitor = monitor
        self._fork_command = fork_command
        # The name is in Linux's abstract namespace, so it leaves no file behind.
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._socket.bind(f"\0{self.address}")
        self._socket.listen(socket.SOMAXCONN)
        self._thread = UnlistedThread(self._serve)
        monitor.await_arrivals = self._await_arrivals

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What to add to `environ`, so that each Python that is started with it comes here."""
        return {proxy.VARIABLE: self.address, **start_hook.variables(environ)}

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()

    def _await_arrivals(self) -> None:
        """Connections are served in order, so ours is closed once all before it have been."""
        with suppress(OSError), closing(proxy.connect(self.address)) as connection:
            proxy.introduce(connection, b" ", None, [])
            connection.recv(1)

    def _serve(self) -> None:
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                return
            # A peer that dies or gets no answer goes on as it would have without us.
            with connection, self._monitor.catching_own_faults(), suppress(OSError, EOFError):
                self._admit(connection)

    def _admit(self, connection: socket.socket) -> None:
        connection.settimeout(_PATIENCE)
        pid = proxy.peer_of(connection)
        header, descriptors, _, _ = socket.recv_fds(connection, 1 + proxy.NUMBER_BYTES, _MOST_DESCRIPTORS)
        with ExitStack() as received:
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                received.callback(os.close, descriptor)
            with connection.makefile("rb") as stream:
                details = marshal.loads(stream.read(proxy.decode(header[1:])))
            match header[:1]:
                case proxy.RANK:
                    self._attach(pid, details, connection, descriptors)
                case proxy.UNFOLLOWED:
                    self._monitor.note_unfollowed(details)
                case proxy.SIGNAL:
                    self._monitor.note_signal(*details)
                case proxy.FINDING:
                    self._monitor.note_finding(Finding(*details))
                case proxy.COMMAND if self._fork_command is not None:
                    self._fork_command(PythonCommand(**details), pid, connection, descriptors)

    def _attach(
        self, pid: int, details: dict[str, Any], channel: socket.socket, descriptors: list[int]
    ) -> None:
        log.debug("process %d has made a group, and attaches", pid)
        life, calls, stacks = map(os.dup, descriptors)
        os.set_blocking(stacks, False)
        # Its output is its launcher's business.
        out, err, dumps = (open(file, "rb", buffering=0) for file in (os.devnull, os.devnull, stacks))  # noqa: SIM115
        sockets = socket.socket(fileno=life), channel.dup(), socket.socket(fileno=calls)
        process = AttachedProcess(*sockets, out, err, dumps, pid)
        rank = MonitoredProcess(process, str(pid), details["started"])
        self._monitor.add(rank, started_cold=details["imported_torch"])
        # Only now, so that it is still there while the monitor looks at it.
        framing.send(channel, self._monitor.spec)
