"""The process groups of a run in which large tensors hold nothing, and some ranks do not run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from everyrank._core.compat import torch_groups, torch_memory
from everyrank._core.system import patching
from everyrank._tools.fit.allowance import Allowance
from everyrank._tools.fit.cast import Cast
from everyrank._tools.fit.ledger import Ledger
from everyrank._tools.fit.transfers import HollowCommunicator, Members
from everyrank._virtual_gpu import nccl
from everyrank._virtual_gpu.nccl.communicator import Communicator, Participant
from everyrank._virtual_gpu.nccl.group import NcclGroup
from everyrank._virtual_gpu.nccl.options import Options
from everyrank._virtual_gpu.nccl.plans import Planner, TransferPlan

__tracebackhide__ = True


def install(cast: Cast, ledger: Ledger, allowance: Allowance, need: Callable[[Cast, str], NoReturn]) -> None:
    def admit(members: Members, plan: TransferPlan) -> None:
        if not members.is_whole and (lack := members.lack(plan)):
            need(*lack)
        members.mark_results(plan)

    class HollowGroup(NcclGroup):
        def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
            super().__init__(store, rank, size, options)
            self._members = Members(cast, self._world_ranks, rank)

        def _new_communicator(self, ranks: Sequence[int], device: int, pair: bool) -> Communicator:
            if len(ranks) > 1:
                allowance.add_communicator(pair=pair)
            return HollowCommunicator(self._members, ranks, device, pair=pair)

        def _submit(self, name: str, plan: TransferPlan, *arguments: Any, **keywords: Any) -> Any:
            admit(self._members, plan)
            ledger.communicated(plan.reads + plan.writes)
            return super()._submit(name, plan, *arguments, **keywords)

    def make_group(store: dist.Store, rank: int, size: int, options: Options) -> object:
        if isinstance(options, _GlooOptions):
            return _GlooGroup(store, Members(cast, options.members or range(size), rank), options, admit)
        return HollowGroup(store, rank, size, options)

    patching.replace(nccl, "NcclGroup", make_group)
    if not cast.is_whole:
        patching.replace(distributed_c10d, "ProcessGroupGloo", _gloo_class())


class _GlooOptions(Options):
    members: Sequence[int] = ()


def _gloo_class() -> type:
    """gloo would wait for all ranks to connect. The backend that calls Python takes its place."""
    backend: Any = dist.ProcessGroupNCCL

    class Making(type):
        def __call__(cls, store: dist.Store, rank: int, size: int, timeout: timedelta, **_: Any) -> Any:
            options = _GlooOptions()
            options._timeout = timeout  # noqa: SLF001
            options.members = torch_memory.members_of_new_group(sys._getframe(1))
            return backend(store, rank, size, options)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, backend) and isinstance(instance.options, _GlooOptions)

    return Making("ProcessGroupGloo", (), {})


class _GlooGroup(NcclGroup):
    """A collective is over when it returns."""

    def __init__(
        self,
        store: dist.Store,
        members: Members,
        options: Options,
        admit: Callable[[Members, TransferPlan], None],
    ) -> None:
        size = len(members.ranks)
        super().__init__(store, members.own, size, options)
        self._members, self._admit = members, admit
        self._planner = Planner(members.own, size)
        self._carrier = HollowCommunicator(members, range(size), 0, pair=False)
        own = Participant.here(members.ranks[members.own], 0, f"host of {members.own}", "")
        self._carrier.connect(store, "all", own, self._timeout)

    def collective(self, name: str, options: Any, *arguments: Any) -> Any:
        plan = getattr(self._planner, name)(options, *arguments)
        self._admit(self._members, plan)
        if any(tensor.is_cuda for tensor in plan.reads + plan.writes):
            torch.cuda.synchronize()
        self._carrier.carry(plan.sends, plan.receives, plan.reductions, self._timeout)
        return torch_groups.finished_work(plan.results)

    def barrier(self, options: Any) -> Any:
        return self.collective("all_reduce", dist.AllreduceOptions(), [torch.zeros(1, device="cpu")])

    def message(self, name: str, tensors: list[torch.Tensor], peer: int) -> Any:
        self._admit(self._members, getattr(self._planner, name)(tensors, peer))
        return self._carrier.message(name, tensors, peer)

    def bind(self, device: int) -> None:
        """It needs no device."""
