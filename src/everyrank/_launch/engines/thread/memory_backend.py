"""The in-memory backend, which takes gloo's place in a worker.

Its groups leave every collective to torch's dispatcher, and its kernels are those of the `c10d` operators. So
calls from Python, from DDP's C++ and from functional collectives all arrive here, after tensor subclasses and
dispatch modes have handled them.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from everyrank._core.compat import torch_dispatcher, torch_threads
from everyrank._core.model.errors import UsageError
from everyrank._core.system import patching
from everyrank._launch.engines.thread.exchange import Exchange
from everyrank._launch.engines.thread.memory_operators import READERS, Place, Request
from everyrank._launch.engines.thread.work import MemoryWork
from everyrank._launch.engines.thread.world import current_rank
from everyrank._rank.tap.arguments import OPERATORS, Operator, describe

_libraries: list[object] = []


class MemoryGroup(torch_threads.GlooStandIn):
    exchange: Exchange | None = None
    reduce_op: int
    """Of the call that is being made, where torch's dispatcher does not tell."""

    @functools.cached_property
    def place(self) -> Place:
        return Place(self.rank(), self.size())


def _noting_reduce_op(name: str) -> Callable[..., Any]:
    inherited = getattr(dist.ProcessGroup, name)

    def method(self: MemoryGroup, *arguments: Any, **named: Any) -> Any:
        given = (getattr(each, "reduceOp", each) for each in (*arguments, *named.values()))
        kinds = (getattr(each, "op", each) for each in given)
        self.reduce_op = next((each.value for each in kinds if type(each) is dist.ReduceOp.RedOpType), 0)
        return inherited(self, *arguments, **named)

    # pybind11 knows a call from an override to its base by the name of the calling function.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def install() -> None:
    """For the rest of this process's life."""
    if torch.__version__ < "2.11":
        for name in torch_threads.REDUCING_METHODS:
            setattr(MemoryGroup, name, _noting_reduce_op(name))
    patching.replace(distributed_c10d, "ProcessGroupGloo", MemoryGroup)
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        # torch warns that a kernel is replaced.
        warnings.simplefilter("ignore")
        for name, read in READERS.items():
            if (op := torch_dispatcher.operator("c10d", name)) is None:
                continue
            for key in ("CPU", "SparseCPU") if name == "allreduce_" else ("CPU",):
                library.impl(name, _kernel(op, OPERATORS[name], read), key)


def _kernel(op: Any, operator: Operator, read: Callable[..., Request]) -> Callable[..., object]:
    names = torch_dispatcher.argument_names(op)
    at, reduces = names.index("process_group"), "reduce_op" in names
    results = torch_threads.result_count(op)

    def kernel(*arguments: Any) -> object:
        __tracebackhide__ = True
        group = dist.ProcessGroup.unbox(arguments[at])
        if not isinstance(group, MemoryGroup):
            raise UsageError(
                f"The thread engine has only its own stand-in for gloo, and this group is {group.name()!r}. "
                "Use another engine."
            )
        named = dict(zip(names, arguments, strict=False), reduce_op=None)
        rest = list(arguments[at + 1 :])
        if reduces:
            number = torch_dispatcher.reduce_op_number(rest[0], None)
            named["reduce_op"] = number = group.reduce_op if number is None else number
            rest[0] = torch_dispatcher.reduce_op_name(number)
        started = _start(group, read(*arguments[:at], group.place, *rest), operator, named)
        if not results:
            # Only monitored_barrier, which waits by itself.
            started.wait()
            return None
        work = started.boxed()
        return work if results == 1 else (arguments[0], work)

    return kernel


def _start(group: MemoryGroup, request: Request, operator: Operator, named: dict[str, Any]) -> MemoryWork:
    rank, exchange = current_rank(), group.exchange
    if exchange is None:
        raise UsageError("On the thread engine, make groups with init_process_group() or new_group().")
    site, started = rank.world.sites.here()
    call = describe(operator, named, exchange.group, group.timeout_seconds or math.inf, site, in_memory=True)
    for listener in rank.listeners:
        listener(call)
    return MemoryWork(rank, exchange, group.place.rank, request, call, started)
