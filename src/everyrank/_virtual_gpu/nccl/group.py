"""One rank's part of an NCCL process group. ``csrc/nccl.cpp`` passes each call of torch's on to it."""

from __future__ import annotations

import copy
import functools
import itertools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank._virtual_gpu import graphs, native, placement, reporting, runtime
from everyrank._virtual_gpu.nccl import flight_recorder
from everyrank._virtual_gpu.nccl.communicator import Communicator, Participant
from everyrank._virtual_gpu.nccl.options import Options
from everyrank._virtual_gpu.nccl.plans import MULTIPLE_DEVICES, Planner, Region, TransferPlan
from everyrank._virtual_gpu.nccl.queue import Enqueue, QueuedCall, queue

__tracebackhide__ = True

# Three rules changed in this version: synchronous calls run on the caller's stream, others keep their tensors
# until the wait, and a group that is bound to a device makes no communicator for each pair.
_SINCE_2_8 = torch.__version__ >= "2.8"
_uids = itertools.count()


@dataclass
class _Batch:
    plan: TransferPlan = field(default_factory=TransferPlan)
    claims: list[Any] = field(default_factory=list)
    communicator: Communicator | None = None
    synchronous: bool = False


class NcclGroup:
    def __init__(self, store: dist.Store, rank: int, size: int, options: Options):
        self.options = options
        self.uid = next(_uids)
        self.splits = 0
        self.communicators: dict[int | frozenset[int], Communicator] = {}
        """By device, or by the pair of ranks that send to each other."""
        self._store = store
        self._rank = rank
        self._size = size
        # torch writes these into the options again for each further group that is given them.
        self._timeout: timedelta = options._timeout
        self._name = options.group_name
        self._world_ranks = [*map(int, options.global_ranks_in_group or range(size))]
        self._planner = Planner(rank, size)
        self._bound: int | None = None
        self._batch: _Batch | None = None
        self._closed = ""
        self._count = 0
        self._extension = timedelta()
        self._blocking = _is_on("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
        self._checks_for_nan = _is_on("TORCH_NCCL_NAN_CHECK")

    def collective(self, name: str, options: Any, *arguments: Any) -> Any:
        plan = getattr(self._planner, name)(options, *arguments)
        communicator = self._communicator(plan.device())
        self._count += 1
        return self._issue(name.replace("_single", ""), plan, communicator, _is_synchronous(options))

    def barrier(self, options: Any) -> Any:
        used = [communicator.device for communicator in self.communicators.values()]
        if options.device_ids:
            device, choice = options.device_ids[0], "which barrier was given in device_ids"
        elif used:
            device, choice = min(used), "which barrier took from the group's earlier calls"
        else:
            device = self._world_rank() % torch.cuda.device_count()
            choice = "which barrier guessed from the rank, for want of device_id or device_ids"
        communicator = self._communicator(device, choice=choice)
        self._count += 1
        with torch.cuda.device(device):
            plan = self._planner.all_reduce(dist.AllreduceOptions(), [torch.zeros(1, device="cuda")])
        return self._issue(
            "all_reduce_barrier", plan, communicator, _is_synchronous(options), blocks_host=True
        )

    def message(self, name: str, tensors: list[Tensor], peer: int) -> Any:
        plan = getattr(self._planner, name)(tensors, peer)
        shares = self._batch is not None or (self._bound is not None and _SINCE_2_8)
        communicator = self._communicator(plan.device(), None if shares else peer)
        work = self._issue(name, plan, communicator, synchronous=False)
        return None if self._batch else work

    def start_batch(self) -> None:
        self._batch = _Batch()

    def end_batch(self) -> Any:
        batch, self._batch = self._batch, None
        if batch is None or batch.communicator is None:
            return None
        batch.plan.results.clear()
        return self._submit("coalesced", batch.plan, batch.communicator, batch.claims, batch.synchronous)

    def bind(self, device: int) -> None:
        self._communicator(device, choice="its device_id")
        self._bound = device
        if parent := self.options.split_from:
            parent._group.splits += 1

    def split(self, store: dist.Store, ranks: list[int], given: Any) -> Any:
        if self._rank not in ranks:
            self.splits += 1
            return None
        # torch may hand back only the fields that all backends have.
        options = copy.copy(given if isinstance(given, Options) else self.options)
        options._timeout, options.group_name = given._timeout, given.group_name
        options.global_ranks_in_group = [self._world_ranks[rank] for rank in ranks]
        options.split_from = None
        child = native.checker().ProcessGroupNCCL(store, ranks.index(self._rank), len(ranks), options)
        used = (communicator.device for communicator in self.communicators.values())
        child._group.bind(min(used, default=self._world_rank() % torch.cuda.device_count()))
        self.splits += 1
        return child

    def sequence_number(self) -> int:
        return self._count

    def get_options(self) -> Options:
        return self.options

    def set_timeout(self, seconds: float) -> None:
        self._timeout = self.options._timeout = timedelta(seconds=seconds)

    def extend_timeout(self, extension: timedelta) -> None:
        """For the next call alone."""
        self._extension += extension

    def error(self) -> Any:
        kinds = torch._C._distributed_c10d.ErrorType
        errors = [each.error for each in self.communicators.values() if each.error and not self._closed]
        if not errors:
            return kinds.SUCCESS
        return kinds.TIMEOUT if "timed out" in errors[0].lower() else kinds.COMM_ERROR

    def drain(self) -> None:
        queue.drain(self.communicators.values())

    def shutdown(self) -> None:
        self._closed = self._closed or "its group was destroyed"
        self.drain()
        for communicator in self.communicators.values():
            communicator.close(self._closed)

    def abort(self) -> None:
        self._closed = "it was aborted"
        queue.abort(self.communicators.values())

    def _world_rank(self) -> int:
        return self._world_ranks[self._rank]

    def _communicator(self, device: int, peer: int | None = None, choice: str = "") -> Communicator:
        key = device if peer is None else frozenset((self._rank, peer))
        communicator = self.communicators.get(key)
        expected = communicator.device if communicator else self._bound
        if expected not in (None, device):
            raise dist.DistBackendError(
                f"Tensor found on device cuda:{device} but backend constrained to cuda:{expected}"
            )
        if why := self._closed or (communicator and communicator.error):
            raise dist.DistBackendError(
                f"NCCL communicator was aborted on rank {self._rank}. Original reason: {why}"
            )
        if communicator is None:
            gpu = runtime.physical_index(device)
            ranks = range(self._size) if isinstance(key, int) else sorted(key)
            communicator = self._new_communicator(ranks, device, peer is not None)
            choice = f"{choice or _choice_of(device)} (first used at {reporting.user_line()})"
            name = "all" if isinstance(key, int) else "-".join(map(str, ranks))
            if queue.observer:
                queue.observer.connecting(ranks, communicator.pair)
            communicator.connect(
                self._store, name, Participant.here(self._world_rank(), device, gpu, choice), self._timeout
            )
            self.communicators[key] = communicator
        return communicator

    def _new_communicator(self, ranks: Sequence[int], device: int, pair: bool) -> Communicator:
        return Communicator(ranks, self._rank, device, pair=pair)

    def _issue(
        self,
        name: str,
        plan: TransferPlan,
        communicator: Communicator,
        synchronous: bool,
        blocks_host: bool = False,
    ) -> Any:
        batch = self._batch
        if batch is None:
            _check_own_messages(plan, self._rank)
        elif batch.communicator not in (None, communicator):
            raise RuntimeError(MULTIPLE_DEVICES)
        claims = []
        if observer := queue.observer:
            claims.append(
                observer.set_aside() if graphs.is_capturing() else observer.claim(communicator.pair)
            )
        if batch is None:
            return self._submit(name, plan, communicator, claims, synchronous, blocks_host)
        batch.communicator, batch.synchronous = communicator, synchronous
        batch.plan.extend(plan)
        batch.claims += claims
        return None if synchronous else native.checker().batched_work()

    def _submit(
        self,
        name: str,
        plan: TransferPlan,
        communicator: Communicator,
        claims: list[Any],
        synchronous: bool,
        blocks_host: bool = False,
    ) -> Any:
        if name == "coalesced":
            _check_own_messages(plan, self._rank)
        timeout, self._extension = self._timeout + self._extension, timedelta()
        carry = functools.partial(communicator.carry, plan.sends, plan.receives, plan.reductions, timeout)
        checked = _inputs(plan) if self._checks_for_nan else []
        entry = flight_recorder.record(name, self._name, self._count, plan)

        def run() -> None:
            entry["state"] = "started"
            if any(region.dtype.is_floating_point and region.on_host().isnan().any() for region in checked):
                raise RuntimeError(
                    "CUDA error: device-side assert triggered. TORCH_NCCL_NAN_CHECK found a NaN."
                )
            carry()
            entry["state"] = "completed"

        captured = graphs.is_capturing()

        def submit(enqueue: Enqueue) -> None:
            own = claims
            if captured and queue.observer:
                own = [queue.observer.claim_again(claim, communicator.pair) for claim in claims]
            queue.submit(QueuedCall(name, communicator, run, own), enqueue)

        # For sends and receives, torch records the stream as it did for all calls before.
        keeps = _SINCE_2_8 and all(message.collective for message in plan.sends + plan.receives)
        work = native.checker().issue(
            submit,
            f"nccl:{name}",
            communicator.device,
            communicator.stream,
            synchronous,
            blocks_host or self._blocking,
            keeps,
            plan.reads,
            plan.writes,
            plan.results,
        )
        if synchronous and (blocks_host or self._blocking):
            work.wait()
        return None if synchronous else work


def _is_on(*variables: str) -> bool:
    value = next((os.environ[name] for name in variables if name in os.environ), "")
    return value.lower() in ("1", "y", "yes", "t", "true")


def _is_synchronous(options: Any) -> bool:
    return _SINCE_2_8 and not options.asyncOp


def _inputs(plan: TransferPlan) -> list[Region]:
    reduced = [region for reduction in plan.reductions for region in reduction.inputs]
    return [*reduced, *(message.region for message in plan.sends)]


def _check_own_messages(plan: TransferPlan, rank: int) -> None:
    sent, received = (
        Counter(
            message.region.numel * message.region.dtype.itemsize for message in side if message.peer == rank
        )
        for side in (plan.sends, plan.receives)
    )
    if sent != received:
        raise dist.DistBackendError(
            "NCCL error: invalid usage. What a rank sends to itself needs a receive of that size in the "
            "same call or batch."
        )


def _choice_of(device: int) -> str:
    current, selected_at = torch.cuda.current_device(), placement.selected_at(device)
    if device != current:
        return f"where its tensor is, though its current device is cuda:{current}"
    if selected_at:
        return f"which it selected at {selected_at}"
    return "the current device, since it never called torch.cuda.set_device"
