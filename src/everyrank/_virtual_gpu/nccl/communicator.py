"""A set of ranks, each on a device of its own, and the gloo connections that carry their calls."""

from __future__ import annotations

import itertools
import json
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank._virtual_gpu.nccl.plans import Message, Reduction, Region
from everyrank._virtual_gpu.races import FIRST_NCCL_STREAM

__tracebackhide__ = True

_MARK = b"\x0b"
"""`kMark` of the native part, which fills what `empty` makes."""
_UNUSED_TAG = 2
_streams = itertools.count(FIRST_NCCL_STREAM)
gloo_groups: WeakSet[object] = WeakSet()


class Participant(NamedTuple):
    """What a rank tells the others when it joins."""

    rank: int
    """In the world."""
    device: int
    gpu: str
    """Which of the node's it is."""
    choice: str
    """How the rank came to use that device."""
    node: str

    @classmethod
    def here(cls, rank: int, device: int, gpu: object, choice: str) -> Participant:
        # Simulated nodes share a machine.
        return cls(
            rank, device, str(gpu), choice, f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '0')}"
        )


class Communicator:
    def __init__(self, ranks: Sequence[int], rank: int, device: int, *, pair: bool):
        self.ranks = ranks
        """Those of the group that belong to it."""
        self.rank = rank
        self.device = device
        self.pair = pair
        """It is the one that two ranks have for their unbatched sends."""
        self.stream = next(_streams)
        self.error = ""
        """Why it can no longer be used."""
        self.aborted = False
        self.never_waits = False
        """Its calls need no thread of their own."""
        self._gloo: Any = None

    def connect(self, store: dist.Store, name: str, own: Participant, timeout: timedelta) -> None:
        """Blocks the host until all members have come, as ``ncclCommInitRank`` does."""
        if len(self.ranks) == 1:
            return
        # The count keeps apart those of one name: on several devices, or of a group that was made again.
        store = dist.PrefixStore(f"{name}/{store.add(f'{name}/made-by-{self.rank}', 1)}/", store)
        store.set(str(self.rank), json.dumps(own))
        keys, deadline, pause = list(map(str, self.ranks)), time.monotonic() + timeout.total_seconds(), 0.0005
        # A wait inside the store would keep it from other threads, and signals from this one.
        while not store.check(keys):
            if time.monotonic() > deadline:
                absent = ", ".join(key for key in keys if not store.check([key]))
                raise dist.DistBackendError(
                    f"Timed out after {timeout.total_seconds():g} s while setting up an NCCL communicator. "
                    f"These ranks of the group have not made their first call on it: {absent}"
                )
            time.sleep(pause := min(pause * 1.5, 0.02))
        _refuse_duplicates([Participant(*json.loads(store.get(key))) for key in keys])
        self._gloo = dist.ProcessGroupGloo(store, self.ranks.index(self.rank), len(self.ranks), timeout)
        gloo_groups.add(self._gloo)
        # No rank may go on, and close its connections, while a peer is still making them.
        self._gloo.barrier().wait()

    def carry(
        self, sends: list[Message], receives: list[Message], reductions: list[Reduction], timeout: timedelta
    ) -> None:
        """Makes one call, or one batch, and returns when this rank's part of it is over."""
        gloo, works, arrivals = self._gloo, [], []
        # A send ends only once its receive has begun, as NCCL's does when the message is large.
        to_self = [_bytes(message.region) for message in sends if message.peer == self.rank]
        for peer, region, collective in receives:
            target = region.on_host()
            buffer = _bytes(region)
            if peer == self.rank:
                buffer.copy_(to_self.pop(0))
            elif region.numel:
                works.append(gloo.recv([buffer], self.ranks.index(peer), collective))
            if not target.is_contiguous():
                arrivals.append((target, buffer))
        for peer, region, collective in sends:
            if peer != self.rank and region.numel:
                works.append(gloo.send([_bytes(region)], self.ranks.index(peer), collective))
        for reduction in reductions:
            self._reduce(gloo, reduction, timeout)
        for work in works:
            work.wait(timeout)
        for target, buffer in arrivals:
            target.copy_(buffer.view(target.dtype).view(target.shape))

    def _reduce(self, gloo: Any, reduction: Reduction, timeout: timedelta) -> None:
        inputs, output, start, op, factor = reduction
        in_place = (
            len(inputs) == 1 and inputs[0] == output and len(output.shape) == 1 and output.strides == (1,)
        )
        whole = (
            inputs[0].on_host() if in_place else torch.cat([each.on_host().reshape(-1) for each in inputs])
        )
        values = torch.view_as_real(whole) if whole.is_complex() else whole
        if values.dtype in (torch.int32, torch.int64) and values.numel() > 1:
            _clear_marks(values)
        if values.dtype == torch.bool:
            values, op = values.view(torch.uint8), "MAX" if op == "SUM" else op
        # NCCL divides floats before it adds them, so an average of halves does not overflow.
        if op == "AVG" and values.is_floating_point():
            factor = 1 / len(self.ranks)
        if factor is not None:
            values.mul_(factor.on_host() if isinstance(factor, Region) else factor)
        if len(self.ranks) > 1 and values.numel():
            options = dist.AllreduceOptions()
            options.reduceOp = getattr(dist.ReduceOp, "SUM" if op in ("AVG", "PREMUL_SUM") else op)
            options.timeout = timeout
            gloo.allreduce([values], options).wait()
        if op == "AVG" and factor is None:
            values.div_(len(self.ranks), rounding_mode="trunc")
        if output is not None and not in_place:
            output.on_host().copy_(whole[start : start + output.numel].view(output.shape))

    def interrupt(self) -> None:
        """Ends the call that is under way. gloo closes all its connections when one wait times out."""
        if (gloo := self._gloo) is not None:
            peer = (self.ranks.index(self.rank) + 1) % len(self.ranks)
            with suppress(RuntimeError):
                gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self, why: str) -> None:
        self.error = self.error or why
        self._gloo = None


def _bytes(region: Region) -> Tensor:
    """The region itself if it is contiguous, and otherwise a copy."""
    tensor = region.on_host().contiguous()
    return tensor.as_strided((region.numel,), (1,)).view(torch.uint8)


def _refuse_duplicates(members: list[Participant]) -> None:
    first_on: dict[tuple[str, str], Participant] = {}
    for member in members:
        first = first_on.setdefault((member.node, member.gpu), member)
        if first is not member:
            raise dist.DistBackendError(
                "NCCL error: invalid usage. ncclInvalidUsage: "
                f"Duplicate GPU detected : rank {first.rank} and rank {member.rank} "
                f"both on CUDA device {first.gpu}\n"
                + "".join(
                    f"  rank {one.rank} uses cuda:{one.device}, {one.choice}\n" for one in (first, member)
                )
                + "Each rank of a node needs its own GPU. Call torch.cuda.set_device(local_rank) before the "
                "first collective, and put the rank's tensors there."
            )


def _clear_marks(integers: Tensor) -> None:
    """A reduction of unwritten memory is not reported, so it gets the zeros of a card's fresh memory.

    As a float the mark is next to zero already. One alone may be the program's own number.
    """
    marked = integers == int.from_bytes(_MARK * integers.itemsize, "little")
    if marked.any():
        integers.masked_fill_(marked & (marked.roll(1) | marked.roll(-1)), 0)
