"""Ranks under `mpirun`, for a backend that learns who they are from it.

mpirun mixes its children's output, hides how they ended, and kills all when one dies. So its children only
reserve the slots. Open MPI knows a rank by its variables alone, so any launcher can start the rank that fills
a slot, and forking saves an import of torch. Where a slot comes with a descriptor, its child starts the rank.
"""

from __future__ import annotations

import io
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, NoReturn

from everyrank._core.model.spec import WorldSpec
from everyrank._core.system import framing, oscalls
from everyrank._core.system.process_trees import kill_tree
from everyrank._launch.launchers.forkserver import loop
from everyrank._launch.launchers.forkserver.client import ForkServer, python_command
from everyrank._launch.launchers.worker_group import Launcher
from everyrank._launch.supervisor.clock import Clock
from everyrank._launch.supervisor.rank_process import RankProcess, StartError

_CONNECT_SECONDS = 120.0
_EXIT_SECONDS = 5.0
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")

# Variables and not flags, so that the user's own values win, and an MPI that is not Open MPI ignores them.
_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # There may be more ranks than cores, and other tests beside them.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # One machine: shared memory, and no ssh, which mpirun would insist on finding.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,ofi,openib,uct,usnic",
    "PMIX_MCA_ptl_base_if_include": "lo" if oscalls.LINUX else "lo0",
    "PRTE_MCA_plm_ssh_agent": "false",
    # Open MPI loads UCX, which would take crashes away from the handler that knows Python's stack.
    "UCX_ERROR_SIGNALS": "",
}


@dataclass(frozen=True)
class _Slot:
    """What a child of mpirun says of itself."""

    rank: int
    pid: int
    environment: dict[str, str]


@dataclass(eq=False)
class _MpiRank(RankProcess):
    launch: _Mpirun | None = None

    def close(self) -> None:
        super().close()
        if self.launch is not None:
            self.launch.release(self)


class _Mpirun:
    """One mpirun, which ends when the last of its ranks is closed."""

    def __init__(self) -> None:
        self.ranks: list[RankProcess] = []
        self.cleanup = ExitStack()

    def release(self, rank: RankProcess) -> None:
        self.ranks = [other for other in self.ranks if other is not rank]
        if not self.ranks:
            self.cleanup.close()


class _ErrorOutput(io.RawIOBase):
    """A rank's stderr, and at its end all that mpirun has said: the reason for an abort goes there."""

    def __init__(self, pipe: io.RawIOBase, mpirun_output: IO[bytes]) -> None:
        self._pipe = pipe
        self._mpirun_output = mpirun_output
        self._position = 0

    def fileno(self) -> int:
        return self._pipe.fileno()

    def read(self, size: int = 1 << 16, /) -> bytes | None:
        data = self._pipe.read(size)
        if data == b"":
            data = os.pread(self._mpirun_output.fileno(), size, self._position).replace(b"\0", b" ")
            self._position += len(data)
        return data

    def close(self) -> None:
        self._pipe.close()
        super().close()


@dataclass(frozen=True)
class MpiLauncher:
    launcher: Launcher | None = None
    """Starts the ranks, where their slots allow it."""

    def start(self, spec: WorldSpec, environments: Sequence[Mapping[str, str]]) -> list[RankProcess]:
        shared = {name: value for name, value in _DEFAULTS.items() if name not in environments[0]}
        inherited = {**environments[0], **shared}
        launch = _Mpirun()
        with ExitStack() as undo:
            output = undo.enter_context(tempfile.TemporaryFile())
            servers = _start_servers(len(environments), inherited, output, undo)
            variables = [shared | dict(slot.environment.items() - inherited.items()) for _, slot in servers]
            environments_with_slots = [
                {**asked, **given} for asked, given in zip(environments, variables, strict=True)
            ]
            if self.launcher is not None and "PMI_FD" not in variables[0]:
                processes = self.launcher.start(spec, environments_with_slots)
            else:
                command = python_command("everyrank._rank.worker.entry")
                processes = [
                    server.start(command, own)
                    for (server, _), own in zip(servers, environments_with_slots, strict=True)
                ]
            for process in processes:
                undo.callback(process.close)
            for process, given in zip(processes, variables, strict=True):
                process.started()
                process.variables, process.stderr = given, _ErrorOutput(process.stderr, output)
                launch.ranks.append(_MpiRank(**vars(process), launch=launch))
            launch.cleanup = undo.pop_all()
        return list(launch.ranks)


def _start_servers(
    size: int, environment: Mapping[str, str], output: IO[bytes], undo: ExitStack
) -> list[tuple[ForkServer, _Slot]]:
    """In the order of their MPI ranks."""
    # Only this user can enter the folder, so whoever connects is ours.
    with (
        tempfile.TemporaryDirectory(prefix="everyrank-") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        address = os.path.join(folder, "mpi")
        listener.bind(address)
        listener.listen(size)
        mpirun = subprocess.Popen(
            ["mpirun", "-n", str(size), "-host", f"localhost:{size}", *python_command(__name__, address)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        undo.callback(_end, mpirun)
        servers = []
        for _ in range(size):
            control = undo.enter_context(_accept(listener, mpirun, output))
            slot: _Slot = framing.receive(control)
            servers.append((ForkServer(control, slot.pid), slot))
            framing.send(control, list(sys.path))
            framing.send(control, None)
    servers.sort(key=lambda pair: pair[1].rank)
    if [slot.rank for _, slot in servers] != list(range(size)):
        raise StartError(f"mpirun did not number its processes in any of {', '.join(_RANK_VARIABLES)}")
    return servers


def _accept(listener: socket.socket, mpirun: subprocess.Popen[bytes], output: IO[bytes]) -> socket.socket:
    clock = Clock()
    listener.settimeout(0.05)
    while mpirun.poll() is None and clock.now() < _CONNECT_SECONDS:
        with suppress(TimeoutError):
            return listener.accept()[0]
    output.seek(0)
    how = "hung" if mpirun.poll() is None else f"exited with code {mpirun.returncode}"
    said = output.read().decode(errors="replace").strip()
    raise StartError(f"mpirun {how} before it had started every rank\n{said}".strip())


def _end(mpirun: subprocess.Popen[bytes]) -> None:
    """Its servers leave as their sockets close. Given the time, it then removes its shared memory."""
    try:
        mpirun.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        kill_tree(mpirun.pid)
        mpirun.wait()


def main() -> NoReturn:
    """Where a child of mpirun begins."""
    # When one rank aborts, mpirun kills its children's process groups, and a server ends with its parent.
    # So the fork server is started one process further down, and survives to report which rank aborted.
    for _ in range(2):
        if child := os.fork():
            os._exit(os.waitpid(child, 0)[1] != 0)
        os.setsid()
    control = socket.socket(socket.AF_UNIX)
    control.connect(sys.argv[1])
    rank = next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), -1)
    framing.send(control, _Slot(rank, os.getpid(), dict(os.environ)))
    sys.argv[1] = str(control.detach())
    loop.main()
