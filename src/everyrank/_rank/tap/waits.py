"""Sees where threads wait for calls: on works, on futures, in ``wait_tensor`` and inside DDP."""

from __future__ import annotations

import functools
import sys
import threading
import time
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from everyrank._core.compat import torch_dispatcher, torch_groups, torch_tensors
from everyrank._rank.tap import arguments, keep_alive
from everyrank._rank.tap.recorder import Active, PendingCall, Recorder
from everyrank._rank.tap.wrappers import Function, wrap

HELPER_FRAME = "blocking_helper"
_BRIEF = 0.02
"""The end of a wait that took less goes out with the next event, which saves a write on each call."""

__tracebackhide__ = True


def install() -> None:
    wrap(dist.Work, "wait", _around_wait)
    wrap(dist.Work, "is_completed", _around_poll)
    wrap(dist.Work, "get_future", _around_get_future)
    for name in ("block_current_stream", "synchronize", "get_future_result", "boxed"):
        if hasattr(dist.Work, name):
            wrap(dist.Work, name, _around_other_use)
    future = torch_groups.future_class()
    wrap(future, "wait", _around_wait)
    wrap(future, "done", _around_poll)
    wrap(future, "then", _around_then)
    wrap(future, "add_done_callback", _around_then)
    for owner, name in torch_groups.blocking_helpers():
        wrap(owner, name, _around_helper)
    if (op := torch_dispatcher.operator(torch_dispatcher.FUNCTIONAL, "wait_tensor")) is None:
        raise LookupError("there is no operator _c10d_functional::wait_tensor")
    torch_dispatcher.intercept(torch_dispatcher.FUNCTIONAL, "wait_tensor", _wait_tensor_kernel(op))
    for name in ("isend", "batch_p2p_ops"):  # Older torch has no functional sends.
        if (op := torch_dispatcher.operator(torch_dispatcher.FUNCTIONAL, name)) is not None:
            torch_dispatcher.intercept(torch_dispatcher.FUNCTIONAL, name, _send_kernel(op))


def is_foreign(handle: Any) -> bool:
    """Whether it is of a subclass in Python, whose methods we have not replaced."""
    return type(handle).__module__.partition(".")[0] != "torch"


def _pending_of(handle: Any) -> PendingCall | None:
    recorder = Active.recorder
    if recorder is None:
        return None
    thread = recorder.thread
    newest, thread.newest = thread.newest, None
    if newest is not None and newest[0] is handle:
        return newest[1]
    try:
        pending = recorder.handles.get(handle)
    except TypeError:  # A subclass may be unhashable, and is then none of ours.
        return None
    return None if pending is None or pending.over else pending


def _blocked(function: Function, *args: Any, **kwargs: Any) -> Any:
    """A stack that ends in this frame shows that the thread really is in the wait that it reported."""
    return function(*args, **kwargs)


def cover(pending: PendingCall) -> None:
    pending.covered()
    if (communicator := pending.defined.communicator) is not None:
        pending.recorder.nccl.cover(communicator, pending.number)


@functools.cache
def see_device_waits() -> None:
    """Only a rank that uses NCCL pays for these."""

    def around(original: Function) -> Function:
        def synchronize(*args: Any) -> Any:
            if Active.recorder is not None:
                Active.recorder.nccl.cover_all()
            return original(*args)

        return synchronize

    for owner, name in torch_tensors.device_waits():
        wrap(owner, name, around)


def wait_for(
    pending: PendingCall, timeout: float | None, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    recorder, thread, call = pending.recorder, threading.get_ident(), pending.defined.call
    cover(pending)
    recorder.waits(thread, (pending,), "_blocked", timeout)
    began = time.monotonic()
    try:
        result = _blocked(function, *args, **kwargs)
    except BaseException:
        recorder.broke(thread, (pending,))
        recorder.send()
        raise
    recorder.queue.append(("resumed", thread))
    pending.end(_sender(pending, args[0]) if call.op == "recv" and call.peer is None else None)
    if time.monotonic() - began > _BRIEF or call.group.backend != "gloo" or thread != recorder.main_thread:
        recorder.send()
    for listener in recorder.afterwards:
        recorder.send()
        listener(call)
    return result


def _sender(pending: PendingCall, work: Any) -> int | None:
    try:
        return pending.defined.call.group.members[torch_groups.sender_of(work)]
    except (AttributeError, IndexError, RuntimeError):
        return None


# pybind11 tells a Python subclass's override from a call of the base by the name of the calling function and
# its first argument. So these wrappers are named as what they replace, and take `self`.


def _around_wait(original: Function) -> Function:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        pending = _pending_of(self)
        if pending is None or (type(self) is not dist.Work and is_foreign(self)):
            if pending is not None:
                cover(pending)
            return original(self, *args, **kwargs)
        limit = args[0] if args else kwargs.get("timeout")
        seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
        return wait_for(
            pending,
            seconds if isinstance(seconds, float) and seconds else None,
            original,
            self,
            *args,
            **kwargs,
        )

    return wait


def _around_poll(original: Function) -> Function:
    def is_completed(self: Any) -> Any:
        completed = original(self)
        if (pending := _pending_of(self)) is not None:
            pending.awaited = True
            if completed:
                # It may have completed with an error, so the call stays open for a wait to tell.
                pending.tensors = pending.writes = ()
                cover(pending)
        return completed

    return is_completed


def _around_get_future(original: Function) -> Function:
    def get_future(self: Any) -> Any:
        future = original(self)
        if (pending := _pending_of(self)) is not None:
            pending.awaited = True
            pending.tensors = pending.writes = ()
            pending.recorder.handles[future] = pending
            until_backward_ends(pending, own=False)
        return future

    return get_future


def _around_other_use(original: Function) -> Function:
    def use(self: Any) -> Any:
        if (pending := _pending_of(self)) is not None:
            cover(pending)
        return original(self)

    return use


def _around_then(original: Function) -> Function:
    def then(self: Any, callback: Function) -> Any:
        pending = _pending_of(self)
        if pending is None:
            return original(self, callback)
        # The callback may make calls, from a thread that no stack shows until it runs.
        recorder = pending.recorder
        callback_id = -next(recorder.numbers)
        recorder.waits(callback_id, (pending,), "")

        def run(future: Any) -> Any:
            try:
                future.value()
            except Exception:
                if not pending.over:
                    recorder.broke(callback_id, (pending,))
            pending.end()
            try:
                return callback(future)
            finally:
                recorder.send(("resumed", callback_id))

        following = original(self, run)
        if following is not None:
            recorder.handles[following] = pending
        return following

    return then


def _around_helper(original: Function) -> Function:
    def blocking_helper(*args: Any, **kwargs: Any) -> Any:
        recorder = Active.recorder
        if recorder is None:
            return original(*args, **kwargs)
        calls: list[PendingCall] = []
        outer, recorder.thread.helper = recorder.thread.helper, calls
        try:
            result = original(*args, **kwargs)
        except BaseException:
            if calls:
                recorder.broke(threading.get_ident(), calls)
                recorder.send()
            raise
        finally:
            recorder.thread.helper = outer
        if calls:
            for pending in calls:
                pending.end()
            recorder.send(("resumed", threading.get_ident()))
            keep_alive.release_unused()
        return result

    return blocking_helper


def _wait_tensor_kernel(op: Any) -> Function:
    onward = torch_dispatcher.onward(op)

    def wait_tensor(keyset: Any, tensor: Any) -> Any:
        recorder, keyset = Active.recorder, torch_dispatcher.past_tap(keyset)
        if recorder is not None and recorder.by_storage:
            with torch_tensors.plain_tensors():
                pending = recorder.by_storage.pop(torch_tensors.storage_key(tensor), None)
            if pending is not None and not pending.over:
                return wait_for(pending, None, onward, keyset, tensor)
        return onward(keyset, tensor)

    return wait_tensor


def _send_kernel(op: Any) -> Function:
    onward = torch_dispatcher.onward(op)

    def functional_send(keyset: Any, *args: Any) -> Any:
        """A send gives an empty tensor to wait on, which the operator below never sees."""
        recorder, keyset = Active.recorder, torch_dispatcher.past_tap(keyset)
        if recorder is None:
            return onward(keyset, *args)
        calls = recorder.thread.messages = []
        try:
            result = onward(keyset, *args)
        finally:
            recorder.thread.messages = None
        with torch_tensors.plain_tensors():
            for tensor, pending in zip(arguments.flatten(result), calls, strict=False):
                recorder.expect_wait_on([tensor], pending)
        return result

    return functional_send


def until_backward_ends(pending: PendingCall, *, own: bool) -> None:
    """Expect DDP's reducer to wait for a call: its `own`, or one whose future a hook may return to it."""
    number = torch_tensors.backward_pass()
    if number is None:
        return
    recorder = pending.recorder
    backward = recorder.backwards.get(number)
    if backward is None:
        backward = recorder.backwards[number] = _Backward(recorder, number)
        torch_tensors.after_backward(backward.before_reducer)
    (backward.own if own else backward.hooked).append(pending)


class _Backward:
    """Brackets the reducer's wait with two callbacks of autograd's, which alone keep this object alive."""

    def __init__(self, recorder: Recorder, number: int):
        self.recorder = recorder
        self.number = number
        self.own: list[PendingCall] = []
        self.hooked: list[PendingCall] = []

    def before_reducer(self) -> None:
        recorder, calls = self.recorder, self.own + self.hooked
        recorder.backwards.pop(self.number, None)
        # A thread of autograd's own has no Python caller, and the one that is seen to wait is the main one.
        thread = threading.get_ident() if sys._getframe().f_back else recorder.main_thread
        recorder.waits(thread, calls, torch_tensors.BACKWARD_FRAME)
        recorder.reducing[self.number] = (weakref.ref(self), thread, calls)
        torch_tensors.after_backward(self.after_reducer)

    def after_reducer(self) -> None:
        recorder = self.recorder
        _, thread, _ = recorder.reducing.pop(self.number, (None, recorder.main_thread, None))
        for pending in self.own:
            pending.end()
        recorder.queue.append(("resumed", thread))
        if thread != recorder.main_thread or any(f.defined.call.group.backend != "gloo" for f in self.own):
            recorder.send()
