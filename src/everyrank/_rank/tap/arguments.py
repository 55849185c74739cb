"""Reads the arguments of the `c10d` operators, through which every collective and every send passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from everyrank._core.compat import torch_dispatcher
from everyrank._rules.checker.calls import Call, Group, Site


class Operator(NamedTuple):
    op: str
    pieces: str = ""
    """The argument whose tensors have the same sizes on every rank."""
    others: str = ""
    """The other argument that holds tensors."""
    reads: str = ""
    """The argument whose tensors the backend only reads."""
    raw: bool = False
    """gloo works on the pieces' memory as it lies, without regard to strides."""


OPERATORS = {
    "allreduce_": Operator("all_reduce", "tensors", raw=True),
    "allreduce_coalesced_": Operator("all_reduce", "tensors"),
    "broadcast_": Operator("broadcast", "tensors", raw=True),
    "reduce_": Operator("reduce", "tensors", raw=True),
    "allgather_": Operator("all_gather", "input_tensors", "output_tensors", "input_tensors"),
    "_allgather_base_": Operator("all_gather", "input_tensor", "output_tensor", "input_tensor"),
    "allgather_coalesced_": Operator("all_gather", "input_list", "output_lists", "input_list"),
    "allgather_into_tensor_coalesced_": Operator("all_gather", "inputs", "outputs", "inputs"),
    "reduce_scatter_": Operator("reduce_scatter", "output_tensors", "input_tensors", raw=True),
    "_reduce_scatter_base_": Operator("reduce_scatter", "output_tensor", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter", "outputs", "inputs"),
    "gather_": Operator("gather", "input_tensors", "output_tensors", "input_tensors"),
    "scatter_": Operator("scatter", "output_tensors", "input_tensors", raw=True),
    "alltoall_": Operator("all_to_all", "input_tensors", "output_tensors", "input_tensors"),
    "alltoall_base_": Operator("all_to_all", "input", "output", "input"),
    "barrier": Operator("barrier", others="tensor"),
    "monitored_barrier_": Operator("monitored_barrier", others="tensor"),
    "send": Operator("send", "tensors", reads="tensors"),
    "recv_": Operator("recv", "tensors"),
    "recv_any_source_": Operator("recv", "tensors"),
}
if torch_dispatcher.operator("c10d", "gather_into_tensor_") is not None:  # From torch 2.14.
    OPERATORS["gather_into_tensor_"] = Operator("gather", "input_tensor", "output_tensor", "input_tensor")

SCALARS = ("root_rank", "src", "dst", "tag", "timeout", "async_op")
SPLITS = ("input_split_sizes", "output_split_sizes")


def flatten(value: Any) -> list[torch.Tensor]:
    if not isinstance(value, list):
        return [value]
    return [tensor for inner in value for tensor in inner] if value and isinstance(value[0], list) else value


def describe(
    operator: Operator,
    arguments: dict[str, Any],
    group: Group,
    timeout: float,
    site: Site,
    *,
    in_memory: bool = False,
) -> Call:
    """`in_memory` is for the thread engine's stand-in for gloo, which gets every layout right."""
    pieces = flatten(arguments.get(operator.pieces, []))
    others = flatten(arguments.get(operator.others, []))
    place = next((arguments[name] for name in ("root_rank", "src", "dst") if name in arguments), None)
    if operator.op == "monitored_barrier":
        place = 0
    call = Call(
        operator.op,
        group,
        site,
        dtype="+".join(dict.fromkeys(map(_dtype, pieces))),
        shapes=tuple(tuple(tensor.shape) for tensor in pieces),
        counts=tuple(tensor.numel() for tensor in pieces),
        peer=group.members[place] if place is not None and 0 <= place < len(group.members) else place,
        tag=arguments.get("tag", 0),
        nbytes=sum(tensor.numel() * tensor.element_size() for tensor in pieces),
        timeout=timeout if arguments.get("timeout", -1) <= 0 else arguments["timeout"] / 1000,
    )
    if arguments["reduce_op"] is not None:
        call = call._replace(reduce=torch_dispatcher.reduce_op_name(arguments["reduce_op"]))
    if operator.op == "all_to_all":
        call = _with_splits(call, arguments, pieces, others)
    elif operator.op in ("all_gather", "reduce_scatter") and len(pieces) == 1:
        counts = tuple(tensor.numel() for tensor in others)
        if len(set(counts)) > 1:  # NCCL takes a list of unequal tensors, one for each rank.
            call = call._replace(counts=counts)
    on_gloo = group.backend == "gloo" and not in_memory
    if on_gloo and len(group.members) > 1 and pieces and pieces[0].device.type == "cpu":
        call = _with_layout(call, operator, pieces, others)
    return call


def guarded(operator: Operator, call: Call, pieces: Sequence[torch.Tensor]) -> bool:
    """Whether a write to the pieces while the call is in flight must be the user's and not the backend's."""
    if operator.reads:
        return True
    in_place = call.op == "recv" or (operator.raw and not operator.others and call.reduce != "AVG")
    on_gloo = call.group.backend == "gloo"
    return in_place and on_gloo and all(t.device.type == "cpu" and t.layout is torch.strided for t in pieces)


def _dtype(tensor: torch.Tensor) -> str:
    return ("" if tensor.layout is torch.strided else "sparse ") + str(tensor.dtype).removeprefix("torch.")


def _with_splits(
    call: Call, arguments: dict[str, Any], inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> Call:
    size = len(call.group.members)
    if SPLITS[0] in arguments:
        sends = _shares(inputs[0], arguments[SPLITS[0]], size)
        receives = _shares(outputs[0], arguments[SPLITS[1]], size)
    else:
        sends, receives = call.counts, tuple(tensor.numel() for tensor in outputs)
    if len(sends) != size or len(receives) != size:  # The backend will raise an error of its own.
        return call._replace(counts=())
    if len({*sends, *receives}) == 1:
        sends = receives = sends[:1]
    return call._replace(counts=(), sends=sends, receives=receives)


def _shares(tensor: torch.Tensor, splits: list[int], size: int) -> tuple[int, ...]:
    rows = tensor.shape[0] if tensor.dim() else -1
    splits = splits or [rows // size] * size
    return tuple(split * math.prod(tensor.shape[1:]) for split in splits) if sum(splits) == rows else ()


def _with_layout(
    call: Call, operator: Operator, pieces: list[torch.Tensor], others: list[torch.Tensor]
) -> Call:
    if operator.others == "output":
        wrong = others[0].layout is torch.strided and not others[0].is_contiguous()
        return call._replace(strides=others[0].stride(), misfilled=True) if wrong else call
    if not operator.raw or pieces[0].layout is not torch.strided:
        return call
    piece = pieces[0]
    if not _is_dense(piece):
        return call._replace(strides=piece.stride(), misfilled=True)
    # reduce_scatter works on clones of its inputs, which have no gaps, and scatter on the inputs themselves.
    for other in others:
        if _order(other) != _order(piece) if _is_dense(other) else call.op == "scatter":
            return call._replace(strides=(piece if other.is_contiguous() else other).stride(), misfilled=True)
    return call._replace(strides=_order(piece))


def _order(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return ()
    return tuple(stride for stride, length in zip(tensor.stride(), tensor.shape, strict=True) if length > 1)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill a stretch of memory, in whatever order, as ``channels_last`` does."""
    expected = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride != expected:
            return tensor.numel() == 0
        expected *= length
    return True
