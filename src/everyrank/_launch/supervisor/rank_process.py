"""A rank as the supervisor holds it, whichever launcher started it."""

from __future__ import annotations

import io
import os
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from everyrank._core.system import framing, oscalls

_DEATH_SECONDS = 10.0


@dataclass(eq=False)
class RankProcess:
    life: socket.socket
    """Brings the process's id, and later its exit code. Closing it kills the rank and all that it started."""
    channel: socket.socket
    calls: socket.socket
    stdout: io.RawIOBase
    stderr: io.RawIOBase
    stacks: io.RawIOBase | None
    """faulthandler's output; None where that goes to `stderr`."""
    pid: int = 0
    variables: Mapping[str, str] = field(default_factory=dict)
    """What its launcher told it, on top of the environment that we asked for."""
    lost_with: str = "its fork server"
    """What has died if `life` closes without an exit code."""

    def started(self) -> None:
        """Waits until the process exists. Raises EOFError if whoever should have started it is gone."""
        if not self.pid:
            self.pid = framing.receive(self.life)

    def waiting(self) -> bool:
        """Whether a process that had nothing to do is still there."""
        # Its channel closes as it dies, a little before its server can say so.
        return _peek(self.life) is None and _peek(self.channel) != b""

    def frozen(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def signal(self, number: int | None) -> None:
        if number is not None:
            with suppress(ProcessLookupError):
                oscalls.signal_main_thread(self.pid, number)

    def kill(self) -> None:
        with suppress(OSError):
            self.life.shutdown(socket.SHUT_WR)

    def kill_group(self) -> None:
        """Kills it from here, because the fork server that would have done so has died."""
        with suppress(OSError, AttributeError):
            os.killpg(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        """Returns when the rank and its descendants are gone."""
        with suppress(OSError):
            self.life.settimeout(_DEATH_SECONDS)
            while self.life.recv(4096):
                pass

    def close(self) -> None:
        # A child that the user forked from this process has a copy of the socket, so closing is not enough.
        self.kill()
        for stream in (self.life, self.channel, self.calls, self.stdout, self.stderr, self.stacks):
            if stream is not None:
                stream.close()


def _peek(stream: socket.socket) -> bytes | None:
    """The next byte; none at the end; None if nothing has come."""
    timeout = stream.gettimeout()
    stream.setblocking(False)
    try:
        return stream.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return None
    except OSError:
        return b""
    finally:
        stream.settimeout(timeout)


class StartError(Exception):
    """A launcher could not start ranks."""
