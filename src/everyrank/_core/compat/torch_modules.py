"""What torch keeps private about modules, their wrappers and their shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from everyrank._core.compat.declarations import uses
from everyrank._core.system import patching

_FLAT = "torch.distributed.fsdp._flat_param.FlatParameter"

Index = range | tuple[int, ...]
"""Positions along one dimension."""
DRY_RUNS = ("_shape_inference", "_forward_metadata_inference")
"""Functions in which a pipeline stage runs on made-up inputs, to learn its shapes."""

uses("torch.distributed.pipelining.PipelineStage._shape_inference", until=(2, 6))
uses("torch.distributed.pipelining.PipelineStage._forward_metadata_inference", since=(2, 13))


@dataclass(frozen=True)
class ShardPlacement:
    """Where a DTensor, or FSDP's flat parameter, says that a rank's values belong."""

    whole: tuple[int, ...]
    held: tuple[Index, ...]
    summed_over: tuple[int, ...] = ()
    """The ranks whose values add up to the tensor, once divided by `divisor`."""
    divisor: int = 1


@uses(
    "torch._C._dynamo.eval_frame._FrameAction",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    since=(2, 13),
)
def around_calls(
    enter: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], bool], leave: Callable[[Any], None]
) -> Callable[[], None]:
    """Calls both around each module that runs eagerly, `leave` only if `enter` asks. Returns an undo."""
    original = nn.Module.__call__
    evaluation: Any = torch._C._dynamo.eval_frame

    def uncompiled(action: Callable[..., Any], *args: Any) -> Any:
        callback = evaluation.set_eval_frame(None)
        try:
            return action(*args)
        finally:
            evaluation.set_eval_frame(callback)

    # Not a forward hook, which runs before the module's own hooks, and tensor parallelism uses those.
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling():
            return original(module, *args, **kwargs)
        entered, output = uncompiled(enter, module, args, kwargs), None
        try:
            output = original(module, *args, **kwargs)
        finally:
            if entered:
                uncompiled(leave, output)
        return output

    # After a graph break the compiler is to take up the module's `forward`, as it would without us.
    for code in (call.__code__, uncompiled.__code__):
        if hasattr(evaluation, "skip_code"):
            evaluation.skip_code(code)
        else:
            action = evaluation._FrameAction
            evaluation.set_code_exec_strategy(
                code, evaluation._FrameExecStrategy(action.SKIP, action.DEFAULT)
            )
    return patching.replace(nn.Module, "__call__", call)


def is_built(module: nn.Module) -> bool:
    return "_modules" in object.__getattribute__(module, "__dict__")


@uses("torch.nn.Module._modules")
def children(module: nn.Module) -> dict[str, nn.Module]:
    """`named_children()` leaves out a second name for the same module."""
    return {name: child for name, child in module._modules.items() if child is not None}


@uses("torch.nn.Module._parameters")
def parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Its own, without a call of `named_parameters()`, which a subclass may override."""
    return {name: tensor for name, tensor in module._parameters.items() if tensor is not None}


@uses("torch.nn.Module._buffers")
def buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in module._buffers.items() if tensor is not None}


@uses(
    "torch._dynamo.eval_frame.OptimizedModule._orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.CheckpointWrapper._checkpoint_wrapped_module",
    "torch.distributed.fsdp.FullyShardedDataParallel._fsdp_wrapped_module",
)
def wrapped_child(module: nn.Module) -> str | None:
    """What a wrapper calls the module that it wraps. Other libraries' wrappers copy DDP's word."""
    held = children(module)
    if "module" in held and (len(held) == 1 or isinstance(module, nn.parallel.DistributedDataParallel)):
        return "module"
    names = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    return next((name for name in names if name in held), None)


def is_first_fsdp(module: nn.Module) -> bool:
    return wrapped_child(module) == "_fsdp_wrapped_module"


def is_flat(parameter: object) -> bool:
    return hasattr(parameter, "_shard_param_infos")


@uses(
    "torch.distributed.fsdp._common_utils._FSDPState._handle",
    *(
        f"{_FLAT}.{name}"
        for name in ("_param_infos", "_shard_param_infos", "_shared_param_infos", "_shapes", "_params")
    ),
)
def flat_shards(module: nn.Module) -> Iterator[tuple[nn.Module, str, Any, Any, slice, ShardPlacement]]:
    """The parameters that the first FSDP has flattened into one.

    For each: its module, its name, the flat parameter, the view of it that an optimizer may hold, and
    where this rank's part is in the flat one and in the whole.
    """
    flat = getattr(vars(module).get("_handle"), "flat_param", None)
    if flat is None:
        return
    for at, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        start, first, count = (
            number or 0
            for number in (shard.offset_in_shard, shard.intra_param_start_idx, shard.numel_in_shard)
        )
        placement = ShardPlacement((math.prod(flat._shapes[at]),), (range(first, first + count),))
        tied = [
            other
            for other in flat._shared_param_infos
            if other.prim_module is info.module and other.prim_param_name == info.param_name
        ]
        view = flat._params[at] if flat._params else flat
        for owner in (info, *tied):
            yield owner.module, owner.param_name, flat, view, slice(start, start + count), placement


@uses(f"{_FLAT}._local_shard")
def flat_shard(flat: Any) -> torch.Tensor:
    shard: torch.Tensor = flat._local_shard if hasattr(flat, "_local_shard") else flat
    return shard


@uses("torch.distributed.tensor.DTensor._local_tensor")
def local_part(tensor: Any) -> tuple[torch.Tensor, ShardPlacement] | None:
    """A DTensor's values on this rank, with no collective. None if they are no shard or part of a sum."""
    mesh, place = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if place is None:
        return None
    held: list[Index] = [range(size) for size in tensor.shape]
    peers: list[Any] = list(place)
    divisor = 1
    for axis, how in enumerate(tensor.placements):
        if how.is_partial():
            if how.reduce_op not in ("sum", "avg") or hasattr(how, "norm_type"):
                return None
            peers[axis] = slice(None)
            divisor *= mesh.size(axis) if how.reduce_op == "avg" else 1
        elif not how.is_replicate():
            sections = getattr(how, "split_factor", 1)
            runs = [
                _chunk(_chunk(held[how.dim], sections, section), mesh.size(axis), place[axis])
                for section in range(sections)
            ]
            held[how.dim] = runs[0] if sections == 1 else tuple(at for run in runs for at in run)
    ranks = tuple(mesh.mesh[tuple(peers)].flatten().tolist()) if peers != list(place) else ()
    return tensor._local_tensor, ShardPlacement(tuple(tensor.shape), tuple(held), ranks, divisor)


def _chunk(index: Index, count: int, at: int) -> Index:
    size = -(-len(index) // count)
    return index[at * size : (at + 1) * size]
