"""What tells whose memory a new tensor is, and where torch reads and writes the bytes of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from everyrank._core.compat import torch_training
from everyrank._core.compat.declarations import uses

_C: Any = torch._C
_LAYER = re.compile(r"torch[\\/]nn[\\/]modules[\\/]")
_WRAPPER = re.compile(r"torch[\\/](distributed[\\/]fsdp[\\/]|nn[\\/]parallel[\\/]distributed)")
_BUFFER_MAKERS = re.compile(r"gather|reduce|alloc|_ddp_init_helper|_pre_forward|_sync_")

MODULE_CALL = nn.Module._wrapped_call_impl.__code__
uses("torch.nn.Module._wrapped_call_impl", "torch.nn.Module._apply")


def called_module(frame: FrameType) -> nn.Module:
    """Of a frame of `MODULE_CALL`."""
    module: nn.Module = frame.f_locals["self"]
    return module


def makes_weights(file: str, function: str) -> bool:
    return function in ("__init__", "_apply") and bool(_LAYER.search(file))


def makes_buffers(file: str, function: str) -> bool:
    """DDP's buckets, and what FSDP gathers and reduces in."""
    return bool(_WRAPPER.search(file) and _BUFFER_MAKERS.search(function))


@uses("torch._C._current_autograd_node")
def running_node() -> Any:
    return _C._current_autograd_node()


@uses("torch._C._autograd._get_sequence_nr")
def next_node_number() -> int:
    return int(_C._autograd._get_sequence_nr())


@uses("torch.autograd.graph.Node._sequence_nr", optional=True)
def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def parameters_after(node: Any, depth: int = 2) -> Iterator[nn.Parameter]:
    """Those whose gradients it makes. A transpose and a cast may lie between."""
    for following, _ in node.next_functions:
        if isinstance(leaf := torch_training.leaf_of(following), nn.Parameter):
            yield leaf
        elif depth and following is not None and len(following.next_functions) == 1:
            yield from parameters_after(following, depth - 1)


@uses("torch._C._has_storage")
def plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    """The GPU tensors that hold its data: a DTensor's shard, say, or the piece that DeepSpeed keeps."""
    if not isinstance(tensor, torch.Tensor):
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(tensor, name))
    elif "ds_tensor" in vars(tensor):
        yield from plain_parts(vars(tensor)["ds_tensor"])
    elif tensor.is_cuda and _C._has_storage(tensor) and not torch_training.is_fake(tensor):
        yield tensor


@uses("torch.serialization._save", "torch.serialization._load")
def archive_seams() -> tuple[tuple[Any, str], tuple[Any, str]]:
    """``_save(obj, writer, ...)`` and ``_load(reader, ...)``."""
    return (torch.serialization, "_save"), (torch.serialization, "_load")


@uses("torch._C.PyTorchFileWriter", "torch._C.ScriptModule.save", "torch._C.ScriptFunction.save")
def native_writers() -> list[tuple[Any, str]]:
    """Methods that open the file which their first argument names."""
    return [(_C.PyTorchFileWriter, "__init__"), (_C.ScriptModule, "save"), (_C.ScriptFunction, "save")]


@uses("torch._C.PyTorchFileReader")
def native_reader() -> tuple[Any, str]:
    return _C.PyTorchFileReader, "__init__"


def dtype_being_loaded(caller: FrameType) -> torch.dtype:
    """For the caller of a reader's ``get_storage_from_record``."""
    dtype: torch.dtype = caller.f_locals.get("dtype", torch.uint8)
    return dtype


@uses(
    "torch.distributed.checkpoint.state_dict_saver._save_state_dict",
    "torch.distributed.checkpoint.state_dict_loader._load_state_dict",
)
def sharded_checkpoint_seams(package: Any) -> tuple[tuple[Any, str], tuple[Any, str]]:
    """Each function takes the state, and then a `storage_writer` or a `storage_reader`."""
    return (package.state_dict_saver, "_save_state_dict"), (package.state_dict_loader, "_load_state_dict")


def members_of_new_group(caller: FrameType) -> list[int]:
    """For the caller of a backend's constructor. It is empty for the default group."""
    names = caller.f_locals
    # From torch 2.14 the caller is a function that makes only this backend.
    return list(names.get("global_ranks_in_group") or getattr(names.get("opts"), "global_ranks_in_group", ()))
