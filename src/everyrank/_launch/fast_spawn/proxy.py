"""Runs as a descendant interpreter starts, and asks the monitor for a warm fork that will do its work.

This process then stays as the fork's proxy, because its parent holds its id: it passes signals on, and
exits as the fork does. The start-up hook loads this file by its path in every interpreter, so it imports
only what costs nothing.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    Send = Callable[[int, int], None]
    Undo = Callable[[], None]

VARIABLE = "EVERYRANK_MONITOR"
"""Holds the name of the monitor's socket."""

COMMAND, RANK, UNFOLLOWED, SIGNAL, FINDING = b"C", b"R", b"U", b"S", b"F"
"""The first byte of a connection says what it brings."""

NUMBER_BYTES = 4


def connect(address: str) -> _socket.socket:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.settimeout(None)
    try:
        connection.connect(f"\0{address}")
        peer_of(connection)
    except OSError:
        connection.close()
        raise
    return connection


def peer_of(connection: _socket.socket) -> int:
    """The id of the process at the other end. Raises if it is another user's, since the name is public."""
    pid, user, _ = memoryview(connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")
    if user != os.geteuid():
        raise PermissionError("the other end of the socket belongs to another user")
    return pid


def introduce(connection: _socket.socket, kind: bytes, details: object, descriptors: list[int]) -> None:
    body = marshal.dumps(details)  # type: ignore[arg-type]
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, b"".join(map(encode, descriptors)))
    connection.sendmsg([kind + encode(len(body))], [rights] if descriptors else [])
    connection.sendall(body)


def encode(number: int) -> bytes:
    return number.to_bytes(NUMBER_BYTES, sys.byteorder, signed=True)


def decode(data: bytes) -> int:
    return int.from_bytes(data, sys.byteorder, signed=True)


def interpreter() -> dict[str, object]:
    """What must be the same here and in a fork server, each with its name for a message."""
    customised = getattr(sys.modules.get("sitecustomize"), "__file__", None) or ""
    return {
        "interpreter": (os.path.realpath(sys.executable), os.path.realpath(sys.prefix)),
        "interpreter's flags": repr((sys.flags, sys.warnoptions, sys._xoptions)),
        "sitecustomize module": "" if f"{os.sep}_front{os.sep}startup{os.sep}" in customised else customised,
    }


def tell(address: str, kind: bytes, details: object) -> None:
    """It waits for no answer, and a monitor that has gone is no error."""
    try:
        connection = connect(address)
        try:
            introduce(connection, kind, details, [])
        finally:
            connection.close()
    except OSError:
        pass


def watch_signals(
    wrap: "Callable[..., Undo]", hear: "Callable[[int, int, int, float], None]"
) -> "list[Undo]":
    """`hear` gets the sender, target, number and time of each signal that this process sends.

    `wrap` is `patching.wrap`. The kernel tells nobody who has killed a process.
    """

    def around(original: "Send") -> "Send":
        def send(pid: int, number: int, /) -> None:
            __tracebackhide__ = True
            if number:
                hear(os.getpid(), abs(pid), int(number), time.monotonic())
            original(pid, number)

        return send

    undo = [wrap(os, name, around) for name in ("kill", "killpg")]
    # So that they can still be pickled, as the target of a Process.
    os.kill.__module__ = os.killpg.__module__ = "os"
    return undo


def hand_over(address: str) -> None:
    """Returns only if this interpreter has to run its command itself."""
    if sys.argv[0] in ("", "-", "-c") or not hasattr(sys, "orig_argv"):
        return
    try:
        command = {
            "argv": sys.argv,
            "original_argv": sys.orig_argv,
            "executable": sys.executable,
            "path": sys.path,
            "directory": os.getcwd(),
            "environment": dict(os.environ),
            "unbuffered": getattr(sys.stdout, "write_through", False),
            "interpreter": interpreter(),
            "parent": os.getppid(),
            "leads_group": os.getpgrp() == os.getpid(),
            # The listing has a descriptor of its own.
            "inherits_files": len(os.listdir("/proc/self/fd")) != 4,
        }
        connection = connect(address)
    except OSError:
        return
    theirs, tether = os.pipe()
    try:
        introduce(connection, COMMAND, command, [0, 1, 2, theirs])
        fork = decode(connection.recv(NUMBER_BYTES, _socket.MSG_WAITALL))
    except OSError:
        fork = 0
    os.close(theirs)
    if fork:
        _stand_for(-fork if command["leads_group"] else fork, connection, tether)
    os.close(tether)
    connection.close()


def _stand_for(target: int, connection: _socket.socket, tether: int) -> None:
    """`target` is as for `os.kill`. A signal to the leader of a group is taken to be for the whole group."""

    def forward(number: int, frame: object) -> None:
        try:  # noqa: SIM105
            os.kill(target, number)
        except ProcessLookupError:
            pass

    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGCHLD}:
        _signal.signal(number, forward)
    code = -_signal.SIGKILL
    try:
        # The fork waits for this, so that no signal can come before the handlers.
        os.write(tether, b".")
        if answer := connection.recv(NUMBER_BYTES, _socket.MSG_WAITALL):
            code = decode(answer)
    finally:
        if code < 0:
            import resource

            # The fork has dumped the core that matters.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if -code != _signal.SIGKILL:
                _signal.signal(-code, _signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code & 0xFF)
