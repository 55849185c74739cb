"""The collectives of `torch.distributed`, and the same made directly on a group.

Each function makes its call and returns what there is to wait for.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor

from everyrank._core.compat import torch_groups
from everyrank._tools.conform.checks import reference
from everyrank._tools.conform.checks.reference import join
from everyrank._tools.conform.checks.running_case import RunningCase, WrongResult


def _how(t: RunningCase) -> dict[str, Any]:
    return {"group": t.group, "async_op": t.async_op}


def broadcast(t: RunningCase) -> Any:
    values = t.draw()
    return dist.broadcast(t.change(values[t.rank], values[t.root]), t.world_root, **_how(t))


def _reducible(t: RunningCase, shape: tuple[int, ...] | None = None, checked: bool = True) -> Tensor:
    values = t.draw(shape=shape, terms=t.size)
    return t.change(values[t.rank], reference.all_reduce(values, t.op) if checked else None)


def all_reduce(t: RunningCase) -> Any:
    return dist.all_reduce(_reducible(t), t.reduce_op, **_how(t))


def reduce(t: RunningCase) -> Any:
    # torch promises nothing about the tensors of the other ranks.
    return dist.reduce(_reducible(t, checked=t.rank == t.root), t.world_root, t.reduce_op, **_how(t))


def all_gather(t: RunningCase) -> Any:
    values = t.draw()
    return dist.all_gather(t.take_each(values), t.give(values[t.rank]), **_how(t))


def all_gather_into_tensor(t: RunningCase) -> Any:
    values = t.draw()
    return dist.all_gather_into_tensor(t.take(join(values)), t.give(values[t.rank]), **_how(t))


def gather(t: RunningCase) -> Any:
    values = t.draw()
    outputs = t.take_each(values) if t.rank == t.root else None
    return dist.gather(t.give(values[t.rank]), outputs, t.world_root, **_how(t))


def scatter(t: RunningCase) -> Any:
    values = t.draw()
    inputs = [t.give(value) for value in values] if t.rank == t.root else None
    return dist.scatter(t.take(values[t.rank]), inputs, t.world_root, **_how(t))


def reduce_scatter(t: RunningCase) -> Any:
    values = t.draw_pairs(terms=t.size)
    output = t.take(reference.reduce_scatter(values, t.op, t.rank))
    return dist.reduce_scatter(output, [t.give(part) for part in values[t.rank]], t.reduce_op, **_how(t))


def reduce_scatter_tensor(t: RunningCase) -> Any:
    values = t.draw_pairs(terms=t.size)
    output = t.take(reference.reduce_scatter(values, t.op, t.rank))
    return dist.reduce_scatter_tensor(output, t.give(join(values[t.rank])), t.reduce_op, **_how(t))


def uneven_pairs(t: RunningCase) -> list[list[Tensor]]:
    """Parts of unequal length, some of them empty, and never as long one way as the other."""
    return [
        [
            part[: len(part) * ((2 * source + destination + 1) % 4) // 3]
            for destination, part in enumerate(parts)
        ]
        for source, parts in enumerate(t.draw_pairs())
    ]


def all_to_all(t: RunningCase, values: list[list[Tensor]] | None = None) -> Any:
    values = values or t.draw_pairs()
    outputs = t.take_each(reference.all_to_all(values, t.rank))
    return dist.all_to_all(outputs, [t.give(part) for part in values[t.rank]], **_how(t))


def all_to_all_uneven(t: RunningCase) -> Any:
    return all_to_all(t, uneven_pairs(t))


def all_to_all_single(t: RunningCase) -> Any:
    values = t.draw_pairs()
    output = t.take(join(reference.all_to_all(values, t.rank)))
    return dist.all_to_all_single(output, t.give(join(values[t.rank])), **_how(t))


def all_to_all_single_uneven(t: RunningCase) -> Any:
    values = uneven_pairs(t)
    received, sent = reference.all_to_all(values, t.rank), values[t.rank]
    splits = [len(part) for part in received], [len(part) for part in sent]
    return dist.all_to_all_single(t.take(join(received)), t.give(join(sent)), *splits, **_how(t))


def barrier(t: RunningCase) -> Any:
    """The root comes late, and says so just before it enters."""

    def check() -> None:
        if not t.context.side_channel.sees_flag(t.topic):
            raise WrongResult(f"the barrier let go before rank {t.world_root} had reached it")

    if t.rank == t.root:
        t.be_late()
        t.context.side_channel.raise_flag(t.topic)
    t.later(check)
    return dist.barrier(**_how(t))


def sparse_all_reduce(t: RunningCase) -> Any:
    """Each rank holds other rows, and another number of them. In the empty case rank 0 holds none."""
    values = t.draw(shape=(2 * t.size + 3, 2), terms=t.size)
    for rank, value in enumerate(values):
        value[1 : rank + 2] = 0
    if t.case.layout == "empty":
        values[0].zero_()
    dense = values[t.rank].to(t.dtype)
    tensor = dense.to_sparse(1 if t.case.variant == "rows" else 2).to(t.context.device)
    t.later(lambda: t.compare(tensor, reference.all_reduce(values, "sum"), "the tensor"))
    return dist.all_reduce(tensor, **_how(t))


def all_reduce_coalesced(t: RunningCase) -> Any:
    return dist.all_reduce_coalesced([_reducible(t), _reducible(t, (2, 2))], t.reduce_op, **_how(t))


def all_gather_coalesced(t: RunningCase) -> Any:
    tensors = [t.draw(), t.draw(shape=(2, 2))]
    outputs = [t.take_each(reference.all_to_all(tensors, rank)) for rank in range(t.size)]
    return dist.all_gather_coalesced(outputs, [t.give(values[t.rank]) for values in tensors], **_how(t))


def _coalesced(t: RunningCase, call: Any) -> Any:
    with torch_groups.coalescing(t.group, t.async_op) as calls:
        call(t)
        t.shape, shape = (2, 2), t.shape
        call(t)
        t.shape = shape
    return calls if t.async_op else None


def all_gather_into_tensor_coalesced(t: RunningCase) -> Any:
    return _coalesced(t, all_gather_into_tensor)


def reduce_scatter_tensor_coalesced(t: RunningCase) -> Any:
    return _coalesced(t, reduce_scatter_tensor)


def _lists(t: RunningCase) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors of all ranks in one list, and this rank's. Each takes part as if it were a rank."""
    count = 2 if t.case.variant == "two-tensors" else 1
    values = t.draw(count * t.size, terms=count * t.size)
    return values, values[count * t.rank : count * (t.rank + 1)]


def group_broadcast(t: RunningCase) -> Any:
    values, own = _lists(t)
    options = dist.BroadcastOptions()
    options.rootRank, options.rootTensor = t.root, len(own) - 1
    expected = values[len(own) * t.root + options.rootTensor]
    return t.group.broadcast([t.change(value, expected) for value in own], options)


def group_allreduce(t: RunningCase) -> Any:
    values, own = _lists(t)
    expected = reference.all_reduce(values, "sum")
    options = dist.AllreduceOptions()
    return t.group.allreduce([t.change(value, expected) for value in own], options)


def group_allgather(t: RunningCase) -> Any:
    values, own = _lists(t)
    return t.group.allgather([t.take_each(values) for _ in own], [t.give(value) for value in own])


def in_flight(t: RunningCase) -> None:
    """Starts a mixture of collectives while the last rank holds back, and only then waits."""
    t.async_op = True
    groups = [t.group, dist.new_group()] if t.case.variant == "two-groups" else [t.group]
    if t.rank == t.size - 1:
        t.be_late()
    works = []
    for turn in range(48):
        t.group, t.shape = groups[turn % len(groups)], (1 + turn * 37 % 64, 5)
        t.root = turn // 3 % t.size
        t.world_root = t.members[t.root]
        works.append((all_reduce, broadcast, all_gather)[turn % 3](t))
    finish(works if t.case.variant == "forwards" else works[::-1])


def finish(handles: list[Any], by_future: bool = False) -> None:
    """Waits for all, even after an error, so that none is left running into the next case."""
    errors: list[Exception] = []
    for handle in handles:
        if handle is None:
            errors.append(WrongResult("an asynchronous call returned nothing to wait for"))
            continue
        try:
            waitable = handle.get_future() if by_future else handle
        except Exception as error:
            errors.append(error)
            waitable = handle
        try:
            waitable.wait()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
