"""The in-memory backend, which takes gloo's place in a carrier.

Its groups leave every collective to torch's dispatcher, and its kernels are those of the `c10d` operators. So
calls from Python, from DDP's C++ and from functional collectives all arrive here, after tensor subclasses and
dispatch modes have had their say.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from everyrank._checker.calls import PATIENCE, UNCHECKED, Call, Group
from everyrank._model.errors import UsageError
from everyrank._rank import torch_private
from everyrank._rank.threads.ensemble import Rank, current_rank, here
from everyrank._rank.threads.exchange import Channel, Part
from everyrank._rank.threads.operators import READERS, Place, Request
from everyrank._rank.threads.work import MemoryWork

_REDUCING_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)
_libraries: list[object] = []


class MemoryGroup(dist.ProcessGroup):
    """Has as much of `ProcessGroupGloo`'s face as torch uses when it makes and describes a group."""

    channel: Channel | None = None
    reduce_op: int
    """Of the call that is being made, where torch's dispatcher does not tell."""
    _device_types = (torch.device("cpu"),)  # type: ignore[assignment]

    def __init__(self, store: Any, rank: int, size: int, timeout: timedelta = timedelta(minutes=30)) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.place = Place(rank, size)
        self.options: Any = SimpleNamespace(_timeout=timeout)
        self._name = self._description = ""

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name: Any = property(getGroupName)
    group_desc: Any = property(getGroupDesc)

    def getBackendName(self) -> str:
        # For C++, where DDP would look for a real gloo behind that name.
        return "in-memory"

    def name(self) -> str:
        return "gloo"

    def _get_backend(self, device: object) -> Any:
        return self

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout

    def _set_sequence_number_for_group(self) -> None:
        pass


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
        for name in _REDUCING_METHODS:
            setattr(MemoryGroup, name, _noting_reduce_op(name))
    c10d: Any = distributed_c10d
    c10d.ProcessGroupGloo = MemoryGroup
    c10d._new_process_group_helper = partial(_make_group, c10d._new_process_group_helper)
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        # torch warns that a kernel is replaced.
        warnings.simplefilter("ignore")
        for name, read in READERS.items():
            for key in ("CPU", "SparseCPU") if name == "allreduce_" else ("CPU",):
                library.impl(name, _kernel(name, read), key)


def _kernel(name: str, read: Callable[..., Request]) -> Callable[..., object]:
    schema = getattr(torch.ops.c10d, name).default._schema
    names = [argument.name for argument in schema.arguments]
    at, reduces = names.index("process_group"), "reduce_op" in names
    results = len(schema.returns)

    def kernel(*arguments: Any) -> object:
        __tracebackhide__ = True
        group = dist.ProcessGroup.unbox(arguments[at])
        if not isinstance(group, MemoryGroup):
            raise UsageError(
                f"The thread engine has only its own stand-in for gloo, and this group is {group.name()!r}. "
                "Use another engine."
            )
        rest = list(arguments[at + 1 :])
        if reduces:
            number = torch_private.reduce_op_number(rest[0], None)
            rest[0] = torch_private.reduce_op_name(group.reduce_op if number is None else number)
        request = read(*arguments[:at], group.place, *rest)
        if not results:
            # Only monitored_barrier, which waits by itself.
            _start(group, request, arguments[at + 2] / 1000).wait()
            return None
        work = _start(group, request, group.options._timeout.total_seconds()).boxed()
        return work if results == 1 else (arguments[0], work)

    return kernel


def _start(group: MemoryGroup, request: Request, timeout: float) -> MemoryWork:
    rank, channel = current_rank(), group.channel
    if channel is None:
        raise UsageError("On the thread engine, make groups with init_process_group() or new_group().")
    site, started = rank.ensemble.sites.here()
    shown = request.shown
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()
    counts = tuple([tensor.numel() for tensor in shown])
    if request.op == "all_to_all":
        sends, receives = (tuple([tensor.numel() for tensor in side]) for side in request.shares[0])
        counts = ()
        if len({*sends, *receives}) == 1:
            sends = receives = sends[:1]
    call = Call(
        request.op,
        channel.group,
        site,
        dtype="+".join(dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in shown)),
        shapes=tuple([tuple(tensor.shape) for tensor in shown]),
        counts=counts,
        reduce=request.reduce,
        peer=None if request.peer is None else channel.group.members[request.peer],
        tag=request.tag,
        sends=sends,
        receives=receives,
        nbytes=sum([tensor.numel() * tensor.element_size() for tensor in shown]),
        timeout=timeout if timeout > 0 else math.inf,
    )
    for listener in rank.listeners:
        listener(call)
    return MemoryWork(rank, channel, group.place.rank, request, call, started)


def _make_group(
    make: Callable[..., Any],
    size: int,
    place: int | None,
    members: list[int],
    backend: str,
    store: Any,
    name: str,
    *more: Any,
    **named: Any,
) -> Any:
    made = group, _ = make(size, place, members, backend, store, name, *more, **named)
    rank, ours = here.rank, isinstance(group, MemoryGroup)
    if rank is None or (ours and group.channel is not None):
        return made
    ensemble = rank.ensemble
    if not members:
        rank.realm = _realm(rank, store, size) if ours else None
        if ours and size == len(ensemble.ranks):
            epoch = ensemble.epochs.setdefault(rank.realm, len(ensemble.epochs))
            ensemble.matcher.joined(rank.rank, epoch, group.place.rank, size)
    key = rank.realm, name, tuple(members)
    if key not in ensemble.channels:
        epoch = ensemble.epochs.get(rank.realm, UNCHECKED)
        ensemble.channels[key] = Channel(
            Group(epoch, name, key[2] or tuple(range(size)), "gloo", not members)
        )
    channel = ensemble.channels[key]
    if ours:
        group.channel = channel
        rank.alive.append(group)
    if members:
        _meet(rank, channel, place if ours else None, named.get("timeout"))
    elif ours and store is not ensemble.stores.get("own"):
        _meet(rank, channel, place, named.get("timeout"))
    return made


def _realm(rank: Rank, store: Any, size: int) -> Hashable:
    """Ranks belong to one default group if they meet in one store, and each time that they do so."""
    if store is rank.ensemble.stores.get("own"):
        return "own"
    founder = store.compare_set("everyrank/founder", "", f"{rank.rank}/{len(rank.alive)}")
    return bytes(founder), (store.add("everyrank/joined", 1) - 1) // size


def _meet(rank: Rank, channel: Channel, place: int | None, timeout: timedelta | None) -> None:
    """The members wait for each other, as they do while gloo connects them."""
    ensemble = rank.ensemble
    rank.heed()
    seconds = timeout.total_seconds() if timeout and timeout.total_seconds() < PATIENCE else math.inf
    site, call = ensemble.sites.of_group(), channel.birth
    if call is None or call.site is not site or call.timeout != seconds:
        # Shared where it can be: the checker keeps each rank's until all have made it.
        call = channel.birth = Call("new_group", channel.group, site, timeout=seconds)
    number = -1 if channel.group.default else rank.issue(call)
    if place is not None:
        part = Part(rank, place, Request("new_group"), call)
        if meeting := channel.post(part, None):
            for each in meeting.parts:
                if each.owner.waiting:
                    ensemble.scheduler.wake(each.owner)
            ensemble.scheduler.give_way(rank)
        if not rank.wait_until(lambda: part.meeting is not None, [number], seconds):
            ensemble.matcher.broke(rank.rank, [number])
            raise dist.DistStoreError(
                f"Timed out after {seconds:g} s, waiting for the group's other members."
            )
    ensemble.matcher.completed(rank.rank, number)
    rank.heed()
