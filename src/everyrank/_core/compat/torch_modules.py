"""What torch keeps private about modules, their wrappers and their shards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from everyrank._core.compat.declarations import uses
from everyrank._core.compat.torch_training import compile_only_callees

_FLAT = "torch.distributed.fsdp._flat_param.FlatParameter"
_SHARD = "torch.distributed.fsdp._fully_shard"

Index = range | tuple[int, ...]
"""Positions along one dimension."""
DRY_RUNS = ("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")
"""Functions in which a pipeline stage runs on made-up inputs, to learn its shapes."""

uses("torch.distributed.pipelining.PipelineStage._shape_inference", until=(2, 6))
uses("torch.distributed.pipelining.PipelineStage._forward_metadata_inference", since=(2, 13))
uses("torch.distributed.pipelining.PipelineStage._backward_metadata_inference", since=(2, 13))


@dataclass(frozen=True)
class ShardPlacement:
    """Where a DTensor, or FSDP's flat parameter, says that a rank's values belong."""

    whole: tuple[int, ...]
    held: tuple[Index, ...]
    summed_over: tuple[int, ...] = ()
    """The ranks whose values add up to the tensor, once divided by `divisor`."""
    divisor: int = 1

    def index(self) -> tuple[torch.Tensor, ...]:
        """Of the held values in the whole tensor."""
        positions = [torch.tensor(index, dtype=torch.int64, device="cpu") for index in self.held]
        return torch.meshgrid(positions, indexing="ij") if positions else ()


@dataclass(frozen=True)
class FlatPart:
    """A parameter within the first FSDP's flat one."""

    number: int
    where: slice
    """In this rank's shard of the flat one."""
    shape: tuple[int, ...]
    first: int
    """Which of its elements this rank's begin with."""


@uses("torch._C._dynamo.eval_frame.set_eval_frame")
def observed(
    original: Callable[..., Any],
    enter: Callable[[tuple[Any, ...], dict[str, Any]], Any],
    leave: Callable[[Any, Any], None] | None = None,
) -> Callable[..., Any]:
    """`original`, with both around each eager call. If `enter` gives something, `leave` gets that too."""
    evaluation: Any = torch._C._dynamo.eval_frame

    def uncompiled(action: Callable[..., Any], *args: Any) -> Any:
        callback = evaluation.set_eval_frame(None)
        try:
            return action(*args)
        finally:
            evaluation.set_eval_frame(callback)

    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        entered, output = uncompiled(enter, args, kwargs), None
        try:
            output = original(*args, **kwargs)
        finally:
            if entered is not None and leave is not None:
                uncompiled(leave, entered, output)
        return output

    # After a graph break the compiler is to take up a module's `forward`, as it would without us.
    for code in (call.__code__, uncompiled.__code__):
        compile_only_callees(code)
    # A tensor subclass may tell torch's functions by their names.
    call.__name__ = original.__name__
    return call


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


@uses("torch.nn.Module._non_persistent_buffers_set")
def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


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


@uses("torch.distributed.fsdp._common_utils._FSDPState._handle")
def flat_parameter(module: nn.Module) -> Any:
    """The one into which the first FSDP has flattened the parameters that this wrapper manages, or None."""
    return getattr(vars(module).get("_handle"), "flat_param", None)


@uses(
    *(f"{_FLAT}.{name}" for name in ("_param_infos", "_shard_param_infos", "_shared_param_infos", "_shapes"))
)
def flat_parts(flat: Any) -> Iterator[tuple[nn.Module, str, FlatPart]]:
    """The parameters in a flat one, each with its module and its name."""
    for at, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        start, first, count = (
            number or 0
            for number in (shard.offset_in_shard, shard.intra_param_start_idx, shard.numel_in_shard)
        )
        part = FlatPart(at, slice(start, start + count), tuple(flat._shapes[at]), first)
        tied = [
            other
            for other in flat._shared_param_infos
            if other.prim_module is info.module and other.prim_param_name == info.param_name
        ]
        for owner in (info, *tied):
            yield owner.module, owner.param_name, part


@uses(f"{_FLAT}._params")
def flat_view(flat: Any, part: FlatPart) -> Any:
    """What an optimizer holds: with `use_orig_params` a view of the part, and else the flat parameter."""
    return flat._params[part.number] if flat._params else flat


@uses(
    f"{_SHARD}._fsdp_state._get_module_fsdp_state",
    f"{_SHARD}._fsdp_state.FSDPState._fsdp_param_group",
    f"{_SHARD}._fsdp_param.FSDPParam._unsharded_param",
)
@uses(
    f"{_SHARD}._fsdp_state.FSDPState._fsdp_param_groups",
    f"{_SHARD}._fsdp_param.FSDPParam._sharded_post_forward_param",
    optional=True,
)
def sharded_parameters(module: nn.Module) -> dict[int, Any]:
    """What `fully_shard` gives an optimizer, by the id of each stand-in that a module may hold instead."""
    states = sys.modules.get(f"{_SHARD}._fsdp_state")
    if states is None or (state := states._get_module_fsdp_state(module)) is None:
        return {}
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return {
        id(stand_in): own.sharded_param
        for group in filter(None, groups)
        for own in group.fsdp_params
        for name in ("sharded_param", "_unsharded_param", "_sharded_post_forward_param")
        if (stand_in := getattr(own, name, None)) is not None
    }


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
    local, divisor = tensor._local_tensor, 1
    for axis, how in enumerate(tensor.placements):
        if how.is_partial():
            if how.reduce_op not in ("sum", "avg") or hasattr(how, "norm_type"):
                return None
            if (mask := getattr(how, "mask_buffer", None)) is not None and mask.data is not None:
                # An embedding's rows for another rank's words are zeroed only as they are added up.
                mask.apply_mask(local := local.detach().clone())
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
    return local, ShardPlacement(tuple(tensor.shape), tuple(held), ranks, divisor)


def _chunk(index: Index, count: int, at: int) -> Index:
    size = -(-len(index) // count)
    return index[at * size : (at + 1) * size]
