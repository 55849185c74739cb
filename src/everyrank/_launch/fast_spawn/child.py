"""Inside a fork of a warm server: does what a new interpreter would have done, from its start to its exit."""

from __future__ import annotations

import atexit
import builtins
import io
import multiprocessing.process
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.machinery import FileFinder, SourceFileLoader
from multiprocessing import current_process, resource_tracker, spawn, util
from types import ModuleType
from typing import Any, NoReturn

from everyrank._core.compat import torch_harnesses
from everyrank._core.model.messages import CheckingOff
from everyrank._core.system import hidden_modules, import_log, oscalls, patching, shutdown
from everyrank._core.system.environment_reads import file_of, unwatched_copy
from everyrank._launch.fast_spawn import follower, messages, proxy
from everyrank._launch.fast_spawn.commands import PythonCommand
from everyrank._launch.fast_spawn.messages import TETHER, TRACKER, StartRequest
from everyrank._launch.launchers.forkserver import conditions, preloading
from everyrank._launch.launchers.forkserver.hazards import Hazard
from everyrank._rank.platform import virtual_gpus
from everyrank._rank.worker import process_state

_FOR_QUEUED_WORK = 60.0
# The start-up hook finds everyrank wherever it is, and a new interpreter tells which sitecustomize it has.
_CHECKED_APART = ("everyrank", "sitecustomize", "__main__", "__mp_main__")

_own_modules: hidden_modules.Condition = lambda now: None  # noqa: E731
"""Whether the program's path hides one that the server itself needs, and so cannot put out of sight."""


def warm_up(named: tuple[str, ...]) -> list[Hazard]:
    """In the server."""
    global _own_modules
    # A script that an import runs would ask the monitor for a fork, while the monitor waits for us.
    os.environ.pop(proxy.VARIABLE, None)
    hazards = preloading.warm(preloading.LAZY, (), None, required=("torch", *named))
    files = {name: file_of(module) for name, module in sys.modules.items() if "." not in name}
    found = {name: file for name, file in files.items() if file and name not in _CHECKED_APART}
    _own_modules = partial(conditions.places, found, tuple(sys.path), {})
    return hazards


def main(channel: socket.socket, calls: socket.socket, stacks: int) -> NoReturn:
    try:
        request, descriptors = messages.receive_request(channel)
    except (EOFError, OSError):
        os._exit(0)
    preloaded = sys.modules.keys() - {"__main__", "__mp_main__"}
    link = follower.MonitorLink(channel, calls, request.spec)
    code = 1
    try:
        _inherit(request, descriptors)
        follower.link = link
        patching.when_imported("torch", lambda _: _follow(link))
        # The program goes on, since its peers and its test may wait for it. The test is then run again.
        hidden_modules.on_stale = lambda stale: link.send(import_log.ImportLog(stale=stale))
        imports = import_log.recording(link.send)
        if isinstance(request.target, PythonCommand):
            _tie_to_proxy(descriptors[TETHER], request.target)
            if not request.target.is_launcher:
                link.offer_stacks(stacks)
            with imports:
                code = _run_command(request.target)
        else:
            link.offer_stacks(stacks)
            with imports:
                process = _load_process(request.target, descriptors)
            code = process._bootstrap(descriptors[TETHER]) & 0xFF
    except SystemExit as leave:
        code = shutdown.exit_code(leave) & 0xFF
    except BaseException:
        traceback.print_exc()
    _exit(code, link, preloaded)


def _inherit(request: StartRequest, descriptors: list[int]) -> None:
    for standard in range(3):
        os.dup2(descriptors[standard], standard)
        os.close(descriptors[standard])
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=os.isatty(1))
    process_state.change_environment(unwatched_copy(), request.environment)
    for number, ignore in request.ignores.items():
        default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        # A handler that a preloaded module has set would have been set in a new interpreter too.
        if signal.getsignal(number) in (default, signal.SIG_IGN):
            signal.signal(number, signal.SIG_IGN if ignore else default)

    # From Python 3.12.4 this is what joins a process's own children, and the server has dropped it.
    atexit.register(util._exit_function)  # type: ignore[attr-defined]

    process_state.unseed_generators()

    server, real = os.getppid(), os.getppid
    os.getppid = lambda: request.parent if real() == server else real()


def _follow(link: follower.MonitorLink) -> None:
    virtual_gpus.begin()
    try:
        # The start-up hook has done this in the server, unless the interpreter's flags turn the hook off.
        follower.install(os.environ.get(proxy.VARIABLE, ""))
    except (ImportError, AttributeError) as error:
        link.send(CheckingOff(f"this version of torch does not show when a group is made ({error})"))


def _load_process(pickles: bytes, descriptors: list[int]) -> Any:
    """Does what `multiprocessing.spawn.spawn_main` does before the target runs, and returns the Process."""
    messages.inherited[:] = descriptors
    tracker: Any = resource_tracker._resource_tracker
    tracker._fd = descriptors[TRACKER]
    stream = io.BytesIO(pickles)
    this: Any = current_process()
    this._inheriting = True
    try:
        spawn.prepare(pickle.load(stream))
        _check_path()
        process = pickle.load(stream)
    finally:
        del this._inheriting
    torch_harnesses.hasten()
    return process


def _check_path() -> None:
    if reason := _own_modules(hidden_modules.Situation()):
        hidden_modules.on_stale(hidden_modules.Stale("", reason))


def _tie_to_proxy(tether: int, command: PythonCommand) -> None:
    """Has the kernel kill this process when its proxy dies, which is how SIGKILL is passed on."""
    import fcntl

    os.read(tether, 1)
    fcntl.fcntl(tether, fcntl.F_SETOWN, -os.getpid() if command.leads_group else os.getpid())
    fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(tether)
    if poller.poll(0):
        os._exit(1)


def _run_command(command: PythonCommand) -> int:
    """Returns the exit code, which is negative for a signal."""
    main = _become(command)
    try:
        if command.module:
            runpy._run_module_as_main(command.module)  # type: ignore[attr-defined]
        else:
            loader = SourceFileLoader("__main__", command.script)
            vars(main).update(__file__=command.script, __cached__=None, __loader__=loader)
            exec(
                compile(loader.get_data(command.script), command.script, "exec", dont_inherit=True),
                vars(main),
            )
    except SystemExit as leave:
        return shutdown.exit_code(leave) & 0xFF
    except BaseException as error:
        assert error.__traceback__ is not None
        error.__traceback__ = error.__traceback__.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        if sys.version_info >= (3, 12):
            sys.last_exc = error
        sys.excepthook(type(error), error, error.__traceback__)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    finally:
        # A program lasts as long as its threads that are not daemons.
        threading._shutdown()  # type: ignore[attr-defined]
    return 0


def _become(command: PythonCommand) -> ModuleType:
    """Gives this process the state in which Python starts the command, and returns its empty `__main__`."""
    os.chdir(command.directory)
    multiprocessing.process.ORIGINAL_DIR = command.directory  # type: ignore[attr-defined]
    sys.argv[:], sys.orig_argv[:], sys.executable = command.argv, command.original_argv, command.executable
    sys.path[:] = command.import_path
    # A finder keeps the listing of its folder, which may have changed within the clock's resolution.
    for finder in sys.path_importer_cache.values():
        if isinstance(finder, FileFinder) and finder.path == sys.path[0]:
            finder.invalidate_caches()
    _check_path()
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        _reopen(stream, descriptor, unbuffered=command.unbuffered and descriptor > 0)
    for module in torch_harnesses.SLOW_MODULES:
        patching.when_imported(module, lambda _: torch_harnesses.hasten())
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return main


def _reopen(stream: Any, descriptor: int, *, unbuffered: bool) -> None:
    """In place, since a preloaded logger holds the stream."""
    binary: Any = open(descriptor, "wb" if descriptor else "rb", 0 if unbuffered else -1, closefd=False)  # noqa: SIM115
    getattr(binary, "raw", binary).name = stream.name
    by_line = not unbuffered and (descriptor == 2 or os.isatty(descriptor))
    stream.__init__(binary, stream.encoding, stream.errors, "\n", by_line, write_through=unbuffered)


def _exit(code: int, link: follower.MonitorLink, preloaded: set[str]) -> NoReturn:
    try:
        atexit._run_exitfuncs()
        link.end(code, follower.LINGER if link.has_joined or import_log.in_group() else 0)
        shutdown.finalise(preloaded)
        if link.is_ours and import_log.in_group():
            _leave_group(code)
    finally:
        oscalls.flush_output()
        if code == -signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        os._exit(code & 0xFF)


def _leave_group(code: int) -> None:
    """As the interpreter's end would: it finishes queued work, and removes a FileStore's file."""
    import torch.distributed as dist

    from everyrank._core.compat import torch_groups

    # After a failure the peers may be gone, and NCCL would wait for them.
    if not code or dist.get_backend() == "gloo":
        # Work that a peer will never join must not keep the launcher from this exit code.
        threading.Timer(follower.LINGER if code else _FOR_QUEUED_WORK, os._exit, [code & 0xFF]).start()
        oscalls.flush_output()
        store = torch_groups.default_store()
        dist.destroy_process_group()
        with _in_turn(follower.store_address(store)):
            del store


@contextmanager
def _in_turn(address: object) -> Iterator[None]:
    """A FileStore keeps its file if two ranks let go of it at once, and forks all exit at the same time."""
    with ExitStack() as held:
        if isinstance(address, str):
            with suppress(OSError):
                # The store uses the lock of the file itself.
                held.enter_context(oscalls.locked(os.path.dirname(address)))
        yield
