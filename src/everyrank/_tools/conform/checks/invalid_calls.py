"""Calls that must raise: those with invalid arguments, and those that nobody answers."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank._tools.conform.checks import collectives, pairs
from everyrank._tools.conform.checks.running_case import RunningCase, WrongResult

_TIMEOUT_SECONDS = 0.25


def _invalid_calls(t: RunningCase) -> dict[str, Callable[[], object]]:
    n = t.size

    def of(length: int) -> Tensor:
        # With room around it, for a backend that accepts the call and writes past the end.
        return t.guarded(torch.arange(length).double(), margin=64 * n)

    def some(count: int) -> list[Tensor]:
        return [of(2) for _ in range(count)]

    return {
        "broadcast-root": lambda: dist.broadcast(of(2), n),
        "reduce-root": lambda: dist.reduce(of(2), n),
        "gather-root": lambda: dist.gather(of(2), None, n),
        "scatter-root": lambda: dist.scatter(of(2), None, n),
        "all_reduce-bitwise-float": lambda: dist.all_reduce(of(2), dist.ReduceOp.BAND),
        "all_gather-list-length": lambda: dist.all_gather(some(n + 1), of(2)),
        "all_gather-dtype": lambda: t.group.allgather([some(n)], [of(2).int()]).wait(),
        "all_gather_into_tensor-size": lambda: dist.all_gather_into_tensor(of(2 * n - 1), of(2)),
        "all_gather_into_tensor-dtype": lambda: dist.all_gather_into_tensor(of(2 * n), of(2).int()),
        "reduce_scatter-list-length": lambda: dist.reduce_scatter(of(2), some(n + 1)),
        "reduce_scatter_tensor-size": lambda: dist.reduce_scatter_tensor(of(2), of(3 * n)),
        "all_to_all-list-length": lambda: dist.all_to_all(some(n + 1), some(n + 1)),
        "all_to_all_single-indivisible": lambda: dist.all_to_all_single(of(2 * n + 1), of(2 * n + 1)),
        "all_to_all_single-split-sum": lambda: dist.all_to_all_single(of(2 * n), of(2 * n), [3] * n, [3] * n),
        "all_to_all_single-split-count": lambda: dist.all_to_all_single(
            of(n + 1), of(n + 1), [1] * (n + 1), [1] * (n + 1)
        ),
    }


def invalid_argument(t: RunningCase) -> None:
    """Every rank makes the same mistake, which each can see for itself."""
    operation, mistake = t.case.variant.split("-", 1)
    # An error proves nothing about an operation that always raises.
    getattr(collectives, operation)(t)
    if mistake == "indivisible" and t.size == 1:
        return
    try:
        _invalid_calls(t)[t.case.variant]()
    except (RuntimeError, ValueError, TypeError, IndexError):
        return
    t.unusable = True
    raise WrongResult(f"{operation} accepted an invalid argument ({mistake})")


def _impatient_group(t: RunningCase) -> tuple[Any, float]:
    """A group that has made a call, and its timeout. That also limits connecting, so it may have to grow."""
    seconds = _TIMEOUT_SECONDS
    while True:
        t.context.side_channel.share(f"{t.topic} {seconds} ready", None)
        began, error = time.monotonic(), None
        try:
            group = dist.new_group(timeout=timedelta(seconds=seconds))
            dist.all_reduce(t.place(torch.ones(1)), group=group)
        except RuntimeError as raised:
            error = raised
        slow = time.monotonic() - began >= seconds
        answers = t.context.side_channel.share(f"{t.topic} {seconds} made", (error is not None, slow))
        if not any(failed for failed, _ in answers):
            return group, seconds
        if not any(slow for _, slow in answers):
            raise error or RuntimeError("another rank could not make a group with a timeout")
        seconds *= 4


def timeout(t: RunningCase) -> None:
    """Rank 0 makes a call that no peer joins. If its timeout never fires, the case hangs."""
    operation, whose = t.case.variant.split("-")
    (pairs.send_recv if operation == "recv" else collectives.all_reduce)(t)
    t.unusable = True
    group, seconds = _impatient_group(t) if whose == "group" else (t.group, _TIMEOUT_SECONDS)
    if t.rank != 0:
        return
    tensor, began = t.change(torch.ones(1), None), time.monotonic()
    try:
        if operation == "recv":
            dist.recv(tensor, 1, group)
        elif whose == "group":
            dist.all_reduce(tensor, group=group)
        elif dist.all_reduce(tensor, group=group, async_op=True).wait(timedelta(seconds=seconds)) is False:
            raise TimeoutError
        # On an accelerator the call only joins a queue, and it is reading the result that waits.
        tensor.cpu()
    except (RuntimeError, TimeoutError) as error:
        if time.monotonic() - began < seconds / 2:
            raise RuntimeError(f"raised before its timeout: {error}") from error
    else:
        raise WrongResult(f"{operation} returned, though no peer had joined it")
