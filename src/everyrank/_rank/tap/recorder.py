"""One test's record: the stream to the supervisor, and the calls that are still in flight."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from everyrank._core.compat import torch_groups, torch_tensors
from everyrank._core.model.variables import VIRTUAL_GPUS
from everyrank._rank.tap.call_log import CallLog
from everyrank._rank.tap.call_sites import Origin, raised_at
from everyrank._rank.tap.membership import DefaultGroups
from everyrank._rank.tap.nccl_order import NcclOrder, communicator_of
from everyrank._rules.checker import event_stream
from everyrank._rules.checker.calls import Call

_BUFFER = 4 << 20
_MOST_UNWAITED = 4096


class DefinedCall(NamedTuple):
    """A call that has been described to the supervisor."""

    key: int
    call: Call
    origin: Origin
    guarded: bool = False
    communicator: Hashable = None


class PendingCall:
    """A call that was made and has not been seen to end. It lives as long as some handle for it does."""

    __slots__ = ("__weakref__", "awaited", "defined", "number", "over", "recorder", "tensors", "writes")

    def __init__(self, recorder: Recorder, number: int, defined: DefinedCall):
        self.recorder = recorder
        self.number = number
        self.defined = defined
        self.over = False
        self.awaited = False
        """Somebody waits for it, or has taken its future."""
        self.tensors: Sequence[torch.Tensor] = ()
        self.writes: Sequence[int] = ()

    def end(self, sender: int | None = None) -> None:
        if not self.over:
            self.over = True
            self.recorder.open.discard(self.number)
            self.recorder.queue.append(("completed", self.number, sender, time.time()))

    def abandon(self) -> None:
        # This runs as a finalizer too, at any point of any thread, so it only queues.
        if not self.over:
            self.over = True
            call, recorder = self.defined.call, self.recorder
            # A backend that coalesces a batch returns one handle in place of all of its own.
            batched = call.site.api == "batch_isend_irecv" and call.group.backend != "gloo"
            # Virtual GPUs find it if a result is used too early.
            checked = call.group.backend == "nccl" and self.recorder.virtual_gpus
            harmless = self.awaited or batched or checked or not self.defined.origin.direct
            if harmless or not recorder.nccl.may_yet_cover(self.number):
                recorder.release(self.number, harmless)
            recorder.open.discard(self.number)
            recorder.dirty = True

    __del__ = abandon

    def covered(self) -> None:
        """The rank waits for it, so from now on its tensors may be written."""
        self.awaited = True
        if self.writes:
            with torch_tensors.plain_tensors():
                if self._was_written():
                    self.recorder.queue.append(("flagged", self.number, "written-in-flight"))
            self.tensors = self.writes = ()

    def _was_written(self) -> bool:
        for at, (tensor, writes) in enumerate(zip(self.tensors, self.writes, strict=False)):
            if torch_tensors.write_count(tensor) == writes or tensor.layout is not torch.strided:
                continue
            # Views share one count, so it tells nothing about part of a buffer or a buffer that is an output.
            whole = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
            others = (other for place, other in enumerate(self.tensors) if place != at)
            if whole and torch_tensors.storage_key(tensor) not in map(torch_tensors.storage_key, others):
                return True
        return False


class Recorder:
    def __init__(self, stream: socket.socket | None, rank: int, defaults: DefaultGroups):
        self.rank = rank
        self.defaults = defaults
        self.root = os.path.join(os.getcwd(), "")
        self.virtual_gpus = VIRTUAL_GPUS in os.environ
        self.main_thread = threading.main_thread().ident or 0
        self.outer_error = sys.exc_info()[1]
        self.dirty = False
        """Some call raised, or was left to itself."""
        self.open: set[int] = set()
        self.queue: list[event_stream.Event] = []
        """Events that go out with the next one that cannot wait."""
        self.listeners: list[Callable[[Call], None]] = []
        self.afterwards: list[Callable[[Call], None]] = []
        self.calls: CallLog | None = None
        """Only while training is observed."""
        self.defined: dict[Hashable, DefinedCall] = {}
        self.group_tokens: WeakKeyDictionary[Any, object] = WeakKeyDictionary()
        """Stands for a group in `defined` without keeping it, and so its connections, alive."""
        self.handles: WeakKeyDictionary[Any, PendingCall] = WeakKeyDictionary()
        """By work or future."""
        self.by_storage: dict[int, PendingCall] = {}
        self.backwards: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.reducing: dict[int, tuple[Callable[[], object], int, list[PendingCall]]] = {}
        """DDP's waits, each with a weak reference that dies if the wait raises."""
        self.nccl = NcclOrder(self.release)
        self.thread = _PerThread()
        self.numbers = count(1)
        self._keys = count()
        self._stream = stream
        self._lock = threading.RLock()
        if stream is not None:
            with suppress(OSError):
                stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)

    @property
    def connected(self) -> bool:
        return self._stream is not None

    def send(self, *events: event_stream.Event) -> None:
        with self._lock:
            if self.reducing:
                self._notice_broken_reducers()
            queue = self.queue
            queue += events
            batch = queue[:]
            del queue[: len(batch)]
            if self._stream is not None and batch:
                try:
                    self._stream.sendall(event_stream.encode(batch))
                except ConnectionError:  # The supervisor has gone, and the rank is about to be ended.
                    self._stream = None

    def _notice_broken_reducers(self) -> None:
        for number, (alive, thread, calls) in list(self.reducing.items()):
            if alive() is None and self.reducing.pop(number, None) is not None:
                self.broke(thread, calls)

    def define(self, call: Call, origin: Origin, *, guarded: bool = False) -> DefinedCall:
        key = next(self._keys)
        if key % event_stream.MOST_KEYS == 0:
            self.defined.clear()
        self.queue.append(("define", key, call))
        return DefinedCall(key, call, origin, guarded, communicator_of(call))

    def issue(self, defined: DefinedCall, *, accepted: bool = False) -> PendingCall:
        """Tell of a call before it is made, since the backend may abort the process."""
        number = next(self.numbers)
        self.open.add(number)
        if self.calls is not None:
            self.calls.issued(defined.key, defined.call)
        issued = ("issued", number, defined.key, time.time())
        if accepted:
            self.send(issued, ("accepted", number))
        else:
            self.send(issued)
        return PendingCall(self, number, defined)

    def release(self, number: int, awaited: bool) -> None:
        if not awaited:
            self.queue.append(("flagged", number, "never-awaited"))
        self.queue.append(("released", number))

    def refused(self, pending: PendingCall, error: BaseException) -> None:
        pending.over = self.dirty = True
        self.open.discard(pending.number)
        cut_off = any(words in str(error) for words in ("closed by peer", "reset by peer", "Broken pipe"))
        self.send(("refused", pending.number, cut_off, time.time()))

    def waits(
        self, thread: int, calls: Iterable[PendingCall], frame: str, timeout: float | None = None
    ) -> None:
        numbers = [] if torch_groups.serves_rpc() else [pending.number for pending in calls]
        self.send(("waits", thread, numbers, timeout, frame))

    def broke(self, thread: int, calls: Sequence[PendingCall]) -> None:
        """A wait raised. The caller sends this on."""
        self.dirty = True
        for pending in calls:
            pending.over = True
            self.open.discard(pending.number)
        self.queue += [("resumed", thread), ("broke", [pending.number for pending in calls], time.time())]

    def expect_wait_on(self, tensors: Iterable[torch.Tensor], pending: PendingCall) -> None:
        for tensor in tensors:
            self.by_storage[torch_tensors.storage_key(tensor)] = pending
        while len(self.by_storage) > _MOST_UNWAITED:
            self.by_storage.pop(next(iter(self.by_storage)), None)

    def handling(self) -> str:
        error = sys.exc_info()[1]
        if error is None or error is self.outer_error:
            return ""
        text = ""
        with suppress(Exception):
            text = f": {str(error).strip().splitlines()[0][:100]}"
        # If this call hangs, the exception never comes out, and this is all that the user learns of it.
        places = [f", raised at {raised_at(error, self.root)}"] if error.__traceback__ else []
        return "".join((type(error).__name__, text, *places))

    def close(self, *events: event_stream.Event) -> None:
        self.thread.newest = None
        for pending in [*self.handles.values(), *self.by_storage.values()]:
            pending.abandon()
        self.nccl.close()
        self.dirty = self.dirty or bool(self.open)
        self.send(*events)
        self.disconnect()
        self.handles.clear()
        self.by_storage.clear()

    def disconnect(self) -> None:
        self._stream = None
        self._lock = threading.RLock()  # In a forked child, a thread that is gone may hold the old one.


class _PerThread(threading.local):
    newest: tuple[Any, PendingCall] | None = None
    """The latest work and its call. Holding it until torch returns makes the caller get this very object.
    Holding it for longer would change the program: gloo cancels a send whose work is dropped."""
    issuing: tuple[int, DefinedCall] | None = None
    """The latest call that the thread has handed to a backend, and its number."""
    helper: list[PendingCall] | None = None
    """The calls so far of the blocking helper that the thread is in."""
    messages: list[PendingCall] | None = None
    """The calls so far of the functional send, or batch of sends and receives, that the thread is in."""


class Active:
    """What the hooks consult. They do nothing while there is no recorder."""

    recorder: Recorder | None = None
    defaults = DefaultGroups()
