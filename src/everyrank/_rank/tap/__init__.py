"""Records a rank's collectives, sends, waits and groups for the checker. It adds no communication.

Importing this package does not import torch.
"""

from __future__ import annotations

import functools
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from everyrank._core.system.stacks import StackFrame
from everyrank._rules.advice.observations import NoGroup
from everyrank._rules.checker import idle_threads
from everyrank._rules.checker.calls import GATE, Call, Group

if TYPE_CHECKING:
    from everyrank._rank.tap.recorder import Recorder

_recorder: Recorder | None = None
"""The current test's, and after `finish` the last one's."""


@functools.cache
def install() -> str | None:
    """Hook into torch, inertly until `start`. Returns why that is impossible, if it is."""
    try:
        from everyrank._core.compat import torch_dispatcher, torch_groups, torch_tensors
        from everyrank._rank.tap import (
            arguments,
            call_sites,
            group_hooks,
            keep_alive,
            kernels,
            membership,
            nccl_order,
            recorder,
            waits,
            wrappers,
        )
        from everyrank._rank.tap.training import hooks

        for module in (
            torch_dispatcher,
            torch_groups,
            torch_tensors,
            membership,
            nccl_order,
            keep_alive,
            kernels,
            group_hooks,
            arguments,
            recorder,
            call_sites,
            waits,
        ):
            wrappers.hide_from_compiler(module)
        kernels.install()
        waits.install()
        group_hooks.install()
        hooks.install()
    except Exception as error:
        version = getattr(sys.modules.get("torch"), "__version__", "")
        return f"the tap does not fit torch {version} ({type(error).__name__}: {error})"
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget)
    return None


def start(stream: socket.socket | None, rank: int, *, advise: bool = True, supervised: bool = False) -> None:
    """Record until `finish`. Without a stream, only `clean` and listeners learn anything.

    To `advise`, optimizers, loaders and files are observed too. A `supervised` rank is stopped for an error
    that its virtual GPUs find. Any other raises it, as it would without the tap.
    """
    global _recorder
    if install() is None:
        from everyrank._rank.tap import group_hooks
        from everyrank._rank.tap.recorder import Active, Recorder
        from everyrank._rank.tap.training import hooks

        _recorder = Active.recorder = Recorder(stream, rank, Active.defaults)
        if advise and stream is not None:
            hooks.start(_recorder)
        group_hooks.announce(_recorder)
        if _recorder.virtual_gpus:
            from everyrank._rank.tap import gpu_events

            gpu_events.attach(supervised)


def failed() -> None:
    """The test has raised or skipped on this rank, so its further calls are no longer the program's."""
    if recorder := _active():
        from everyrank._rank.tap.training import observer

        # A look at the weights could wait for a collective that will now never end.
        observer.stop()
        recorder.send(("failed",))


def script_ended() -> None:
    if (recorder := _active()) and recorder.calls and not recorder.calls.has_joined:
        recorder.queue.append(("observed", NoGroup()))


def finish() -> None:
    if recorder := _active():
        from everyrank._rank.tap import keep_alive
        from everyrank._rank.tap.training import observer

        observer.finish()
        _deactivate()
        recorder.close(("closed", _has_busy_threads()))
        keep_alive.release_unused()


def clean() -> bool:
    """Whether the last test left its groups fit for another: every call was seen to end, and none raised."""
    return _recorder is not None and not _recorder.dirty and not _recorder.open


@contextmanager
def gate() -> Iterator[None]:
    """Goes around a wait, outside torch, for all ranks to reach the same point."""
    recorder = _active()
    if recorder is None:
        yield
        return
    from everyrank._rank.tap.call_sites import origin

    defined = recorder.define(Call("gate", Group(GATE, "gate", (), "")), origin([], "", ""))
    pending, thread = recorder.issue(defined, accepted=True), threading.get_ident()
    recorder.waits(thread, (pending,), "")
    try:
        yield
    finally:
        pending.end()
        recorder.send(("resumed", thread))


@contextmanager
def listen(
    listener: Callable[[Call], None], *, after: Callable[[Call], None] | None = None
) -> Iterator[bool]:
    """Have `listener` told of this process's collectives, sends and receives. Yields whether it will be.

    It runs on the calling thread, before the call is made. `Call.nbytes` is this rank's own piece.
    `after` runs on the waiting thread when a wait in Python or in ``wait_tensor`` has ended well.
    """
    recorder = _active()
    if recorder is None:
        yield False
        return
    recorder.listeners = [*recorder.listeners, listener]
    if after is not None:
        recorder.afterwards = [*recorder.afterwards, after]
    try:
        yield True
    finally:
        recorder.listeners = [other for other in recorder.listeners if other is not listener]
        recorder.afterwards = [other for other in recorder.afterwards if other is not after]


def _active() -> Recorder | None:
    if _recorder is None:
        return None
    from everyrank._rank.tap.recorder import Active

    return Active.recorder


def _deactivate() -> None:
    from everyrank._rank.tap.recorder import Active
    from everyrank._rank.tap.training import observer

    observer.stop()
    Active.recorder = None


def _forget() -> None:
    if _recorder is not None:
        _deactivate()
        _recorder.disconnect()


def _has_busy_threads() -> bool:
    for thread, innermost in sys._current_frames().items():
        codes = (frame.f_code for frame, _ in traceback.walk_stack(innermost))
        stack = [StackFrame(code.co_filename, 0, code.co_name) for code in codes]
        if thread != threading.get_ident() and not idle_threads.is_idle(stack):
            return True
    return False
