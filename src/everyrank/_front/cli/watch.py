"""`everyrank watch`."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
from collections.abc import Sequence

from everyrank._core.model.errors import UsageError
from everyrank._core.system import framing, oscalls
from everyrank._launch.launchers.forkserver.client import python_command
from everyrank._tools.watch.protocol import RunResult
from everyrank._tools.watch.saves import Saves

_HELP = """\
usage: everyrank watch [PYTEST ARGS]

Runs pytest, and runs it again when a file is saved or Enter is pressed. Installed libraries stay imported
between runs, and your own modules never do. Ctrl-C ends a run, or between runs this command."""


def main(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    if not oscalls.LINUX:
        raise UsageError("it forks each run from a warm process, which is safe only on Linux. Use pytest.")
    saves = Saves()
    ours, theirs = socket.socketpair()
    with theirs:
        command = python_command("everyrank._tools.watch.pytest_server", theirs.fileno(), "", *argv)
        server = subprocess.Popen(command, pass_fds=[theirs.fileno()])
    with server, ours:
        while True:
            result = _run(ours)
            if result.status < 0:
                print(f"everyrank watch: pytest {oscalls.describe_exit(result.status)}.")
            for reason in dict.fromkeys(result.excluded.values()):
                print(
                    _not_preloaded([name for name, why in result.excluded.items() if why == reason], reason)
                )
            saves.watch(result.folders)
            print("everyrank watch: waiting for a save. Enter runs again, and Ctrl-C quits.", flush=True)
            if saved := saves.wait():
                more = f" and {len(saved) - 1} more" if len(saved) > 1 else ""
                name = os.fsencode(os.path.relpath(saved[0])).decode(errors="replace")
                print(f"\neveryrank watch: {name}{more} changed.", flush=True)


def _run(server: socket.socket) -> RunResult:
    # The terminal sends Ctrl-C to pytest too, which ends its run.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        framing.send(server, True)
        result: RunResult = framing.receive(server)
    except (EOFError, ConnectionError):
        raise UsageError("the process that holds the libraries has died. Start again.") from None
    finally:
        signal.signal(signal.SIGINT, before)
    return result


def _not_preloaded(packages: list[str], reason: str) -> str:
    which = packages[0] if len(packages) == 1 else "libraries"
    return f"everyrank watch: each run imports {which} afresh, because {reason}."
