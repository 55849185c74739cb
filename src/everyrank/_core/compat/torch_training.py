"""What the observation of training uses of torch's private parts."""

from __future__ import annotations

import dis
import functools
import itertools
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.data import dataloader

from everyrank._core.compat.declarations import uses
from everyrank._core.system import patching

_C: Any = torch._C

FUSED_DROPOUTS = (
    "native_dropout",
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("efficient", "flash", "cudnn")),
)
"""The operators that draw a mask on a GPU, and call no other for it."""
uses(*(f"torch.ops.aten.{name}" for name in FUSED_DROPOUTS), optional=True)
_PLAIN = torch.Tensor, torch.nn.Parameter
_SAVER = "torch.distributed.checkpoint.state_dict_saver"
_FSDP_RUNTIME = "torch.distributed.fsdp._runtime_utils"
_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)")
_UNUSED_BY_NAME = re.compile(r"Parameters which did not receive grad for rank \d+: (.*)")


@uses("torch.nn.parallel.DistributedDataParallel._pre_forward")
def ddp_forward() -> tuple[Any, str]:
    """It does not enclose the user's module, so a wrapper around it cannot keep that from being compiled."""
    return DistributedDataParallel, "_pre_forward"


@uses(
    "torch.nn.parallel.distributed._sync_module_states",
    "torch.nn.parallel.DistributedDataParallel._ddp_init_helper",
)
def ddp_seams() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """Where it first broadcasts its `module`, and where it is given the parameters that it will reduce.

    A wrapper around `__init__` would take the place of the user's line in torch's warnings.
    """
    return (torch.nn.parallel.distributed, "_sync_module_states"), (
        DistributedDataParallel,
        "_ddp_init_helper",
    )


def free_group_last(ddp: DistributedDataParallel) -> None:
    """Attributes go in their order, so the reducer would be the last owner of a destroyed group.

    It joins gloo's threads with the GIL held, which one of them may need to drop a backward pass's work.
    Python's own reference lets go of the GIL first.
    """
    attributes = vars(ddp)
    attributes["process_group"] = attributes.pop("process_group")


@uses("torch.optim.lr_scheduler._enable_get_lr_call")
def scheduler_seam() -> tuple[Any, str]:
    """A scheduler's `step` makes one, with itself as the argument."""
    return torch.optim.lr_scheduler._enable_get_lr_call, "__init__"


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
    if type(tensor) not in _PLAIN:
        tensor = tensor._local_tensor if _is_dtensor(tensor) else tensor
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        return None
    if _C._functorch.is_functorch_wrapped_tensor(tensor) or not _C._has_storage(tensor):
        return None
    # FSDP frees a parameter's storage and keeps its shape. A copy to the host would break a CUDA graph.
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    needed = tensor.nbytes + tensor.storage_offset() * tensor.itemsize if tensor.is_contiguous() else 1
    return tensor if tensor.untyped_storage().nbytes() >= needed and not capturing else None


def is_opaque(tensor: Any) -> bool:
    """Whether it is of a subclass that keeps its data in a form of its own, as a quantized weight does."""
    inner = tensor._local_tensor if _is_dtensor(tensor) else tensor
    return type(inner).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_fake(inner)


@uses("torch._C._DisableTorchDispatch")
def no_modes() -> AbstractContextManager[None]:
    context: AbstractContextManager[None] = _C._DisableTorchDispatch()
    return context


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


@uses(f"{_FSDP_RUNTIME}._share_state_and_init_handle_attrs")
def first_fsdp_seam() -> tuple[str, list[str]]:
    """It gets the root's state, before the first forward."""
    return _FSDP_RUNTIME, ["_share_state_and_init_handle_attrs"]


@uses(
    *(f"torch.distributed.fsdp._common_utils._FSDPState.{name}" for name in ("_all_fsdp_states", "_handle")),
    "torch.distributed.fsdp._flat_param.FlatParameter._params",
)
@uses("torch.distributed.fsdp._common_utils._FSDPState._inter_node_pg", optional=True)
def first_fsdp_replicas(root: Any) -> Iterator[tuple[torch.Tensor, tuple[int, ...]]]:
    """Each tensor that an optimizer may hold and that is replicated, with the ranks that have the same."""
    for state in root._all_fsdp_states:
        whole = state.sharding_strategy.name == "NO_SHARD"
        group = state.process_group if whole else vars(state).get("_inter_node_pg")
        if state._handle is not None and group is not None:
            flat, ranks = state._handle.flat_param, tuple(dist.get_process_group_ranks(group))
            yield from ((tensor, ranks) for tensor in flat._params or [flat] if tensor.requires_grad)


def inside_another_step(frame: FrameType | None) -> bool:
    """Whether the step whose hook is running was called by another, of a subclass or a container."""
    steps = 0
    for _ in range(16):
        if frame is None:
            break
        steps += frame.f_code.co_name == "wrapper" and "profile_name" in frame.f_code.co_varnames
        frame = frame.f_back
    return steps > 1


@uses(
    "torch.distributed.fsdp._runtime_utils._reduce_grad",
    "torch.distributed.fsdp._runtime_utils._reduce_grad_no_shard",
    "torch.distributed.fsdp._fully_shard._fsdp_collectives.foreach_reduce",
    "torch.nn.Module._call_impl",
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
    reduced: dict[int, str] = {}
    for name, tensor in _own(ddp.module, "_parameters"):
        if tensor.requires_grad and name not in ddp.parameters_to_ignore:
            reduced.setdefault(id(tensor), name)
    names = list(reduced.values())
    return [names[index] for index in sorted(map(int, found[1].split()))]


@uses("torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model")
def ignored_by(ddp: Any) -> set[int]:
    """The ids of the parameters that DDP leaves alone."""
    ignored = ddp.parameters_to_ignore
    return {id(one) for name, one in _own(ddp.module, "_parameters") if name in ignored} if ignored else set()


def parameters_in(ddp: Any) -> Iterator[torch.Tensor]:
    return (tensor for _, tensor in _own(ddp.module, "_parameters"))


@uses("torch.nn.Module._ddp_params_and_buffers_to_ignore", optional=True)
def broadcast_buffers(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    ignored = vars(module).get("_ddp_params_and_buffers_to_ignore", ())
    return ((name, one) for name, one in _own(module, "_buffers") if name not in ignored and not is_lazy(one))


@uses("torch.nn.Module._modules", "torch.nn.Module._parameters", "torch.nn.Module._buffers")
def _own(module: torch.nn.Module, table: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Under DDP's names, which keep those of wrappers."""
    waiting = [("", module)]
    while waiting:
        prefix, module = waiting.pop()
        for name, one in getattr(module, table).items():
            if one is not None:
                yield prefix + name, one
        for name, child in reversed(list(module._modules.items())):
            if child is not None:
                waiting.append((f"{prefix}{name}.", child))


@uses("torch.autograd._engine_run_backward")
def backward_seam() -> tuple[Any, str]:
    """Both `backward` and `autograd.grad` pass through it."""
    return torch.autograd, "_engine_run_backward"


def backward_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, bool]:
    """The outputs, the inputs whose gradients are wanted, and whether those go into ``.grad``."""
    return args[0], args[4] if args[4:] else (), kwargs.get("accumulate_grad", False)


def node_of(output: Any) -> Any:
    """Where the graph begins, for a tensor or a `GradientEdge`."""
    return output.grad_fn if isinstance(output, torch.Tensor) else output.node


@uses("torch._C._functions.AccumulateGrad")
def leaf_of(node: Any) -> torch.Tensor | None:
    return node.variable if type(node) is _C._functions.AccumulateGrad else None


def is_transformed(value: object) -> bool:
    return isinstance(value, torch.Tensor) and _C._functorch.is_functorch_wrapped_tensor(value)


@uses("torch._subclasses.fake_tensor.is_fake")
def is_fake(value: object) -> bool:
    """Whether it is a tensor that has a shape and no values."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_meta or (type(value) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(value))


@uses("torch.random._seed_custom_device")
def seeding() -> tuple[Any, str]:
    """`torch.manual_seed` calls it, under whatever name that was imported."""
    return torch.random, "_seed_custom_device"


@uses("torch.amp.GradScaler._lazy_init_scale_growth_tracker", "torch.amp.GradScaler._maybe_opt_step")
def scaler_seams() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """Where an enabled scaler first scales, and where it steps or skips."""
    return (torch.amp.GradScaler, "_lazy_init_scale_growth_tracker"), (
        torch.amp.GradScaler,
        "_maybe_opt_step",
    )


@uses("torch.nn.Module._apply")
def conversion_seam() -> tuple[Any, str]:
    """Where a module's weights are moved or cast."""
    return torch.nn.Module, "_apply"


@uses("torch._dynamo.callback.CompilationCallbackHandler.run_start_callbacks")
def before_each_compilation(action: Callable[[], None]) -> None:
    """A registered callback would be lost in `torch.compiler.reset()`."""

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        def run_start_callbacks(*args: Any) -> Any:
            action()
            return original(*args)

        return run_start_callbacks

    patching.when_imported(
        "torch._dynamo.callback",
        lambda module: patching.wrap(module.CompilationCallbackHandler, "run_start_callbacks", around),
    )


@uses(*(f"torch.distributed.tensor.parallel.{kind}wiseParallel._prepare_input_fn" for kind in ("Col", "Row")))
def tensor_parallel_seams() -> tuple[str, list[str]]:
    """Each gets the input's layouts, those that it wants, the module, its inputs and the mesh."""
    paths = [f"{kind}wiseParallel._prepare_input_fn" for kind in ("Col", "Row")]
    return "torch.distributed.tensor.parallel.style", paths


@uses(*(f"{_SAVER}.{name}" for name in ("_stateful_to_state_dict", "_save_state_dict")))
def checkpoint_seams() -> tuple[str, str, str]:
    """A module, its function that an asynchronous save calls at once, and the one that every save ends in."""
    return _SAVER, "_stateful_to_state_dict", "_save_state_dict"


def shared_checkpoint(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """The state and the group of a save in which torch's own planner keeps each key once."""
    saver: Any = sys.modules[_SAVER]
    names = ("state_dict", "storage_writer", "process_group", "coordinator_rank", "no_dist", "planner")
    given = dict(zip(names, args, strict=False)) | kwargs
    together = dist.is_initialized() and not given.get("no_dist") and given.get("use_collectives", True)
    if not together or type(given.get("planner")) not in (type(None), saver.DefaultSavePlanner):
        return None
    return given["state_dict"], given.get("process_group") or dist.group.WORLD


def saves_own_shards(tensor: torch.Tensor) -> bool:
    return hasattr(type(tensor), "__create_write_items__") and not _is_dtensor(tensor)


@uses("torch.utils.data.RandomSampler._num_samples")
def draws_by_chance(attributes: dict[str, Any]) -> bool:
    """Whether a `RandomSampler` with these attributes gives anything but a permutation of all rows."""
    return bool(attributes.get("replacement")) or attributes.get("_num_samples") is not None


@uses("torch.utils.data.dataloader._BaseDataLoaderIter._dataset")
def dataset_of(batches: object) -> object:
    return vars(batches).get("_dataset")


@uses("torch._C._cuda_get_sync_debug_mode", optional=True)
@contextmanager
def syncs_allowed() -> Iterator[None]:
    """A program may have asked torch to object when the host waits for a GPU."""
    if mode := _C._cuda_get_sync_debug_mode():
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@functools.lru_cache(256)
def _asks_for_locals(code: CodeType) -> bool:
    """By `locals()` or `vars()`. Neither `vars(args)` nor a method of such a name does."""
    if {"locals", "vars"}.isdisjoint(code.co_names):
        return False
    return any(
        one.opname == "LOAD_GLOBAL" and one.argval in ("locals", "vars") and "CALL" in after.opname
        for one, after in itertools.pairwise(dis.get_instructions(code))
    )


def locals_of(frame: FrameType) -> dict[str, object]:
    """A copy. Before Python 3.13 the frame keeps what it hands out, which keeps a deleted tensor alive."""
    code = frame.f_code
    # That is also the dictionary that `locals()` has returned, and asking for it again would change it.
    if sys.version_info < (3, 13) and _asks_for_locals(code):
        return {}
    variables = frame.f_locals
    copy = dict(variables)
    if type(variables) is dict and variables is not frame.f_globals and not frame.f_trace:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return copy
