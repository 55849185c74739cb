"""A call in flight on the in-memory backend."""

from __future__ import annotations

import math
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank._core.compat import torch_tensors, torch_threads
from everyrank._launch.engines.thread.exchange import CallPart, Exchange, MatchedCalls
from everyrank._launch.engines.thread.memory_operators import Request
from everyrank._launch.engines.thread.world import POLL_SECONDS, RankThread, current_rank
from everyrank._rules.checker.calls import PATIENCE, POINT_TO_POINT, Call


class MemoryWork(dist.Work):
    """In the plain order, the data moves as soon as all have called. Under a seed it moves when it must."""

    def __init__(
        self, rank: RankThread, exchange: Exchange, place: int, request: Request, call: Call, started: bool
    ):
        """`started` says that the user holds this work, and so is the one to wait for it."""
        super().__init__()
        rank.raise_if_due()
        self.call, self.started = call, started
        self.rank_thread, self.exchange = rank, exchange
        self.part: CallPart | None = CallPart(self, place, request, call)
        self._error: Exception | None = None
        self._sender: int | None = None
        self._future: Any = None
        self._outputs = [tensor for share in request.shares for tensor in share.outputs]
        self._inputs = (
            [_InputCopy(tensor) for share in request.shares for tensor in share.inputs] if started else []
        )
        self.number = rank.issue(call)
        rank.unfinished[self] = None
        rank.alive.append(self)
        scheduler = rank.world.scheduler
        if match := exchange.post(self.part, scheduler.rng):
            for part in match.parts:
                if part.owner.rank_thread.waiting:
                    scheduler.wake(part.owner.rank_thread)
            for part in () if scheduler.rng else match.parts:
                _fill(match, part)
        rank.raise_if_due()

    @property
    def ready(self) -> bool:
        return self.part is None or self.part.match is not None

    def finish(self) -> None:
        """Call it in the rank's own thread, once it is ready."""
        rank, part = self.rank_thread, self.part
        if part is None:
            return
        assert part.match is not None
        if self.call.op not in POINT_TO_POINT:
            # A program may rely on a group's collectives ending in order, as they do on a CUDA stream.
            for work in list(rank.unfinished):
                if work is self:
                    break
                if work.exchange is self.exchange and work.call.op not in POINT_TO_POINT and work.part.match:
                    _fill(work.part.match, work.part)
        _fill(part.match, part)
        self._sender = part.match.parts[0].place
        sender = part.match.parts[0].owner.rank_thread.rank if self.call.op == "recv" else None
        if rank.world.scheduler.rng and sender is not None and self.call.peer is None:
            rank.trace.choices.append((self.call, f"got the message of rank {sender}"))
        elif rank.world.scheduler.rng and self.started:
            rank.trace.choices.append((self.call, "did nothing until it was waited for"))
        problem = part.match.problem
        if problem is None:
            rank.world.matcher.completed(rank.rank, self.number, sender)
        self._end(problem[0](problem[1]) if problem else None)

    def _end(self, error: Exception | None) -> None:
        rank = self.rank_thread
        self.part, self._error, self._inputs = None, error, []
        del rank.unfinished[self]
        rank.with_future.pop(self, None)
        if error is not None:
            rank.world.matcher.broke(rank.rank, [self.number])
        self._resolve()
        if not self.started:
            self._outputs = []

    def _resolve(self) -> None:
        future, self._future = self._future, None
        if future is not None and self._error is not None:
            future.set_exception(self._error)
        elif future is not None:
            future.set_result(self._outputs)

    def wait(self, timeout: timedelta | None = None) -> bool:
        rank = current_rank()
        seconds = timeout.total_seconds() if timeout else self.call.timeout
        if self.part is not None and self.ready:
            # Otherwise the last to call would always be the first to go on.
            rank.world.scheduler.give_way(rank)
        if rank.wait_until(lambda: self.ready, [self.number], seconds if seconds < PATIENCE else math.inf):
            self.finish()
        elif self.part is not None:
            self.exchange.withdraw(self.part)
            self._end(
                RuntimeError(f"Timed out after {seconds:g} s, waiting for the peers in {self.call.op}.")
            )
        rank.raise_if_due()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self.ready:
            current_rank().sleep(POLL_SECONDS)
        if self.ready:
            self.finish()
        return self.part is None

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Any:
        return self._error

    def result(self) -> list[Tensor]:
        return self._outputs

    def _source_rank(self) -> int:
        return -1 if self._sender is None else self._sender

    source_rank = _source_rank

    def get_future(self) -> Any:
        future: Any = self._future
        if future is None:
            future = self._future = torch.futures.Future()
            if self.part is None:
                self._resolve()
                return future
            self.rank_thread.with_future[self] = None
        # DDP waits for its futures in C++, where a rank cannot give up its turn.
        if torch_tensors.backward_pass() is not None:
            self.wait()
        return future

    def check_inputs(self) -> None:
        given, self._inputs = self._inputs, []
        if any(each.changed() for each in given):
            self.rank_thread.world.matcher.flagged(self.rank_thread.rank, self.number, "written-in-flight")


def _fill(match: MatchedCalls, part: CallPart) -> None:
    if not match.read:
        match.read = True
        for each in match.parts:
            each.owner.check_inputs()
    match.fill(part)


class _InputCopy:
    """An input as it was when the call was made."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._writes = None if tensor.is_sparse else torch_tensors.write_count(tensor)
        with torch_threads.unobserved():
            self._copy = tensor.clone()

    def changed(self) -> bool:
        # Views share a version, so another part of the same buffer may be all that was written.
        with torch_threads.unobserved():
            written = self._writes not in (None, torch_tensors.write_count(self._tensor))
            return written and not bool(((self._tensor == self._copy) | self._copy.isnan()).all())
