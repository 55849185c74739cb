"""Runs each NCCL call, on a thread, once the calls before it have ended, and lets the host wait for them.

A kernel that needs the bytes of a slow call is queued in the same way, so that the host can go on.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch.distributed as dist

from everyrank._virtual_gpu import native
from everyrank._virtual_gpu.nccl.communicator import Communicator

__tracebackhide__ = True

_PATIENCE = 0.5
"""Seconds for which a kernel waits for a call, before it is queued. Queuing it takes more work."""
_POLL = 0.05
_MOST_QUEUED = 1024
"""With about this many launches pending, CUDA makes the host wait too."""

Enqueue = Callable[[int], list[int]]
"""Puts the call with this number on its stream, and returns the numbers of those that come before it."""


class QueueObserver(Protocol):
    """Is told when calls really run and when the host really waits, which torch's interface does not show.

    A call is known by what `claim` returned for each operator in it: one, unless it is a batch. The other
    methods come in the order in which things happened, under a lock, so they must not use the GPU.
    """

    def connecting(self, ranks: Sequence[int], pair: bool) -> None:
        """This thread waits until these ranks of the group make the same communicator: a pair's, or all's."""

    def claim(self, pair: bool) -> Any:
        """The backend has taken the operator that this thread is in. The call starts later."""

    def set_aside(self) -> Any:
        """In place of `claim`, for an operator that a graph captures. It has no place among the calls."""

    def claim_again(self, captured: Any, pair: bool) -> Any:
        """A replay makes the call that was set aside."""

    def started(self, claims: list[Any]) -> None:
        """Peers can now meet it. This comes before the `ended` of the call that it was queued behind."""

    def ended(self, claims: list[Any], failed: bool) -> None:
        """It may fail without having started."""

    def blocked(self, claims: list[Any], seconds: float | None) -> Callable[[], bool] | None:
        """This thread cannot go on until these running calls end. It is told again when they are others.

        It may return a function that is polled, and says when the thread is to give up with a TimeoutError.
        """

    def resumed(self, failed: list[Any]) -> None:
        """This thread goes on, or raises because of these calls."""


@dataclass(eq=False)
class QueuedCall:
    name: str
    communicator: Communicator | None
    """None for a kernel."""
    run: Callable[[], None] | None
    claims: list[Any]
    number: int = field(default_factory=itertools.count(1).__next__)
    earlier: set[QueuedCall] = field(default_factory=set)
    later: list[QueuedCall] = field(default_factory=list)
    running: bool = False
    late: bool = False
    """A kernel has waited for it in vain."""
    ended: bool = False
    error: str = ""


class Queue:
    def __init__(self) -> None:
        self.observer: QueueObserver | None = None
        self._changed = threading.Condition()
        self._calls: dict[int, QueuedCall] = {}
        """Those that have not ended, and those whose failure the host has yet to learn of."""
        self._computing = 0
        self._untold: list[tuple[list[Any], bool]] = []
        """Ends that the observer hears of once no kernel runs, and so after the starts that follow."""
        os.register_at_fork(after_in_child=self._disown)

    def submit(self, call: QueuedCall, enqueue: Enqueue) -> None:
        # Another thread may wait for it as soon as it is on the stream.
        self._calls[call.number] = call
        try:
            earlier = enqueue(call.number)
        except BaseException:
            del self._calls[call.number]
            raise
        with self._changed:
            for other in self._known(earlier):
                call.error = call.error or other.error
                if not other.ended:
                    call.earlier.add(other)
                    other.later.append(call)
            if not call.earlier:
                self._start(call)
                (self._work if call.communicator and call.communicator.never_waits else self._spawn)(call)

    def submit_kernel(self, name: str, run: Callable[[], None], enqueue: Enqueue) -> None:
        self.submit(QueuedCall(name, None, run, []), enqueue)

    def end_soon(self, numbers: Iterable[int]) -> bool:
        """Whether a kernel that needs these calls' bytes is to wait for them, and not to be queued."""
        with self._changed:
            calls = self._known(numbers)
            if len(self._calls) >= _MOST_QUEUED:
                return True
            if any(call.late for call in _running_before([call for call in calls if not call.ended])):
                return False
            if self._changed.wait_for(lambda: all(call.ended for call in calls), _PATIENCE):
                return True
            for call in _running_before([call for call in calls if not call.ended]):
                call.late = call.communicator is not None
            return False

    def wait(self, numbers: Iterable[int], seconds: float = 0) -> None:
        """Blocks until the calls have ended, and raises if one failed."""
        deadline, observer, told = time.monotonic() + seconds, self.observer, None
        failed: list[QueuedCall] = []
        gives_up = None
        with self._changed:
            calls = self._known(numbers)
            try:
                while unfinished := [call for call in calls if not call.ended]:
                    if observer and not self._computing and told != (running := _running_before(unfinished)):
                        told = running
                        claims = [claim for call in running for claim in call.claims]
                        gives_up = observer.blocked(claims, seconds or None)
                    if gives_up:
                        if not self._changed.wait(_POLL) and gives_up():
                            raise TimeoutError("waiting for a collective might have been a deadlock")
                    elif not self._changed.wait(deadline - time.monotonic() if seconds else None):
                        failed = _running_before(unfinished)
                        self.abort(_communicators(unfinished + failed))
                        name = (failed or unfinished)[0].name
                        raise dist.DistBackendError(
                            f"Watchdog caught collective operation timeout: NCCL's {name} "
                            f"timed out in blocking wait, after {seconds:g} s."
                        )
                if errors := [call.error for call in calls if call.error]:
                    failed = self._take_failed()
                    raise dist.DistBackendError(errors[0])
            except BaseException as error:
                # A signal is ending the program, and its clean-up must not wait for them again.
                if not failed and not (gives_up and isinstance(error, TimeoutError)):
                    self.abort()
                raise
            finally:
                if observer and (told is not None or failed):
                    observer.resumed([claim for call in failed for claim in call.claims])

    def drain(self, communicators: Iterable[Communicator] | None = None, seconds: float = 0) -> None:
        chosen = None if communicators is None else set(communicators)
        calls = list(self._calls.values())
        self.wait([call.number for call in calls if chosen is None or call.communicator in chosen], seconds)

    def abort(self, communicators: Iterable[Communicator] | None = None) -> None:
        """Their calls end soon, with no error and no result. By default, these are all that have calls."""
        with self._changed:
            chosen = set(
                _communicators(list(self._calls.values())) if communicators is None else communicators
            )
            for communicator in chosen:
                communicator.aborted = True
                communicator.interrupt()
                communicator.close("it was aborted")
            self._take_failed(chosen)

    def _known(self, numbers: Iterable[int]) -> list[QueuedCall]:
        return [call for number in numbers if (call := self._calls.get(number))]

    def _take_failed(self, communicators: set[Communicator] | None = None) -> list[QueuedCall]:
        failed = [call for call in list(self._calls.values()) if call.ended]
        failed = [
            call for call in failed if communicators is None or call.communicator in (None, *communicators)
        ]
        for call in failed:
            self._finish(call)
        return failed

    def _start(self, call: QueuedCall) -> None:
        call.running = True
        if call.communicator is None:
            self._computing += 1
        elif self.observer and not (call.error or call.communicator.error):
            self.observer.started(call.claims)
        self._changed.notify_all()

    def _spawn(self, call: QueuedCall) -> None:
        # No thread stays while there is nothing to do, so a process between calls can fork, or end, as usual.
        threading.Thread(target=self._work, args=(call,), name="everyrank-nccl", daemon=True).start()

    def _work(self, first: QueuedCall) -> None:
        call: QueuedCall | None = first
        while call:
            error = call.error or _run(call)
            call.run = None
            with self._changed:
                ready = self._end(call, error)
                call = ready.pop() if ready else None
                for other in ready:
                    self._spawn(other)

    def _end(self, call: QueuedCall, error: str) -> list[QueuedCall]:
        call.ended, call.error = True, error
        if call.communicator is None:
            self._computing -= 1
        else:
            self._untold.append((call.claims, bool(error)))
            if error:
                # Its peers would otherwise pair their calls with this rank's later ones.
                call.communicator.close(error)
            if call.communicator.aborted:
                call.error = ""
        ready = []
        for later in call.later:
            later.error = later.error or call.error
            later.earlier.remove(call)
            if not later.earlier:
                ready.append(later)
                self._start(later)
        call.later.clear()
        while self._untold and not self._computing:
            claims, failed = self._untold.pop(0)
            if self.observer:
                self.observer.ended(claims, failed)
        if call.error:
            native.checker().fail_call(call.number)
        else:
            self._finish(call)
        self._changed.notify_all()
        return ready

    def _finish(self, call: QueuedCall) -> None:
        native.checker().finish_call(call.number)
        del self._calls[call.number]

    def _disown(self) -> None:
        """A forked child has none of the threads."""
        self._changed, self._computing, self._untold = threading.Condition(), 0, []
        for call in list(self._calls.values()):
            self._finish(call)


def _run(call: QueuedCall) -> str:
    if call.communicator and call.communicator.error:
        return f"NCCL's {call.name} cannot run, because {call.communicator.error}"
    try:
        assert call.run
        call.run()
    except Exception as error:
        what = f"NCCL's {call.name}" if call.communicator else f"CUDA error: {call.name}, launched earlier,"
        return f"{what} failed: {error}"
    return ""


def _communicators(calls: Iterable[QueuedCall]) -> set[Communicator]:
    return {call.communicator for call in calls if call.communicator}


def _running_before(calls: list[QueuedCall]) -> list[QueuedCall]:
    """The calls that these are, or are queued behind, and that are under way."""
    seen, left = set(calls), list(calls)
    while left:
        new = left.pop().earlier - seen
        seen |= new
        left += new
    return sorted((call for call in seen if call.running), key=lambda call: call.number)


queue = Queue()
