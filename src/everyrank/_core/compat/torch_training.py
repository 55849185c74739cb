"""What the observation of training uses of torch's private parts."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from everyrank._core.compat.declarations import uses

_C: Any = torch._C

TRACED_FUNCTIONS = ("_call_impl", "_prepare_input_fn")
_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)")
_UNUSED_BY_NAME = re.compile(r"Parameters which did not receive grad for rank \d+: (.*)")


@uses("torch.nn.parallel.DistributedDataParallel._pre_forward")
def ddp_forward() -> tuple[Any, str]:
    """It does not enclose the user's module, so a wrapper around it cannot keep that from being compiled."""
    return DistributedDataParallel, "_pre_forward"


@uses(*(f"torch.utils.data.dataloader._BaseDataLoaderIter.{name}" for name in ("_reset", "_next_index")))
def loader_seams() -> dict[str, tuple[Any, str]]:
    """An iterator with persistent workers serves every epoch, so it may begin `again`."""
    names = {"first": "__init__", "again": "_reset", "indices": "_next_index", "batch": "__next__"}
    return {seam: (dataloader._BaseDataLoaderIter, name) for seam, name in names.items()}


@uses("torch.serialization._open_zipfile_writer_file")
def save_to_path() -> tuple[Any, str]:
    """`torch.save` opens its file in C++."""
    return torch.serialization._open_zipfile_writer_file, "__init__"


@uses(
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._dynamo.eval_frame._FrameAction",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    since=(2, 7),
)
def compile_only_callees(code: CodeType) -> None:
    """Has ``torch.compile`` pass over frames of this code, and treat what they call as it otherwise would."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.DEFAULT))
    else:
        frames.skip_code(code)


@uses("torch._dynamo.assume_constant_result._dynamo_marked_constant", optional=True)
def run_while_compiling(function: Callable[[], None]) -> Callable[[], None]:
    """As ``torch.compiler.assume_constant_result``, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@uses(
    "torch._C._has_storage",
    "torch._C._functorch.is_functorch_wrapped_tensor",
    "torch.distributed.tensor.DTensor._local_tensor",
)
def local_tensor(tensor: Any) -> torch.Tensor | None:
    """The plain data that this rank holds of a tensor. None for one that has none, or is sparse or fake."""
    tensor = tensor._local_tensor if _is_dtensor(tensor) else tensor
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not plain or tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    if _C._functorch.is_functorch_wrapped_tensor(tensor) or not _C._has_storage(tensor):
        return None
    # FSDP frees a parameter's storage and keeps its shape. A copy to the host would break a CUDA graph.
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    needed = tensor.nbytes + tensor.storage_offset() * tensor.itemsize if tensor.is_contiguous() else 1
    return tensor if tensor.untyped_storage().nbytes() >= needed and not capturing else None


@uses("torch._C._DisableTorchDispatch")
def no_modes() -> Any:
    return _C._DisableTorchDispatch()


def _is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


@uses("torch.nn.Parameter._is_flat_param", "torch.nn.Parameter._fsdp_flattened", optional=True)
def layout_of(tensor: Any, rank: int) -> tuple[Hashable, tuple[int, ...] | None]:
    """Which shard this rank holds, and the ranks that hold the same. None and None for a plain tensor."""
    if hasattr(tensor, "_is_flat_param") or hasattr(tensor, "_fsdp_flattened"):
        return ("flat", rank), (rank,)
    if not _is_dtensor(tensor):
        return None, None
    mesh = tensor.device_mesh
    if (coordinates := mesh.get_coordinate()) is None:
        return ("absent", rank), (rank,)
    own = tuple(
        slice(None) if placement.is_replicate() else at
        for at, placement in zip(coordinates, tensor.placements, strict=True)
    )
    with no_modes():
        replicas = tuple(mesh.mesh[own].flatten().tolist())
    return replicas, replicas


def in_step_of(optimizer: object, frame: FrameType | None) -> bool:
    """Whether the step whose hook is running was called by another step of the same optimizer."""
    steps = 0
    for _ in range(16):
        if frame is None:
            break
        if frame.f_code.co_name == "wrapper" and "profile_name" in frame.f_code.co_varnames:
            steps += 1 if not steps else frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return steps > 1


@uses(
    "torch.distributed.fsdp._runtime_utils._reduce_grad",
    "torch.distributed.fsdp._runtime_utils._reduce_grad_no_shard",
    "torch.distributed.fsdp._fully_shard._fsdp_collectives.foreach_reduce",
)
def inside_fsdp(frame: FrameType | None) -> bool:
    """Whether FSDP itself is making the call, and not code of a module that it has wrapped."""
    for _ in range(12):
        if frame is None or frame.f_code.co_name == "_call_impl":
            break
        if frame.f_code.co_name in ("foreach_reduce", "_reduce_grad", "_reduce_grad_no_shard"):
            return True
        frame = frame.f_back
    return False


@uses("torch._C._current_graph_task_id", "torch._C._distributed_c10d.Reducer._check_reducer_finalized")
def unused_now(ddp: Any) -> list[str]:
    """The parameters whose gradients DDP is still waiting for, once the backward pass is over."""
    if _C._current_graph_task_id() == -1:
        try:
            ddp.reducer._check_reducer_finalized()
        except RuntimeError as error:
            return unused_in(ddp, error)
    return []


def unused_in(ddp: Any, error: RuntimeError) -> list[str]:
    """The parameters that an error of DDP's says have received no gradient."""
    if by_name := _UNUSED_BY_NAME.search(str(error)):
        return by_name[1].split(", ")
    if not (found := _UNUSED.search(str(error))):
        return []
    named = ddp.module.named_parameters()
    names = [name for name, tensor in named if tensor.requires_grad and name not in ddp.parameters_to_ignore]
    return [names[index] for index in sorted(map(int, found[1].split()))]


@uses("torch.nn.Module._call_impl")
def module_call(frame: FrameType) -> tuple[torch.nn.Module, object] | None:
    """The module and its inputs, if this frame begins the call of one."""
    if frame.f_code is not torch.nn.Module._call_impl.__code__:
        return None
    given = frame.f_locals
    return given["self"], (given["args"], given["kwargs"])


@uses("torch.distributed.tensor.parallel.ColwiseParallel._prepare_input_fn")
def replicated_input(frame: FrameType) -> tuple[torch.nn.Module, torch.Tensor, tuple[int, ...]] | None:
    """A module, its input and its ranks, if this frame takes a plain tensor to be equal on all of them."""
    given = frame.f_locals if frame.f_code.co_name == TRACED_FUNCTIONS[1] else {}
    if not set(given) >= {"input_layouts", "mod", "inputs", "device_mesh"} or not given["inputs"]:
        return None
    tensor, layouts = given["inputs"][0], given["input_layouts"]
    if type(tensor) is not torch.Tensor or not all(layout.is_replicate() for layout in layouts):
        return None
    with no_modes():
        return given["mod"], tensor, tuple(given["device_mesh"].mesh.flatten().tolist())


def locals_of(frame: FrameType) -> dict[str, object]:
    """A copy. Before Python 3.13 the frame keeps what it hands out, which keeps a deleted tensor alive."""
    variables = frame.f_locals
    copy = dict(variables)
    if type(variables) is dict and variables is not frame.f_globals and not frame.f_trace:
        for name in frame.f_code.co_varnames:
            variables.pop(name, None)
    return copy
