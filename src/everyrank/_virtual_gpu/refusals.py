"""What only a real GPU can run fails at once, by its name. kernels.cpp refuses torch's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, NoReturn

import torch

from everyrank._core.model.errors import warn_without_raising
from everyrank._core.system.patching import replace, when_imported, wrap


def install() -> None:
    cuda: Any = torch.cuda
    cuda.MemPool.__new__ = refusing("torch.cuda.MemPool")
    storage: Any = torch.UntypedStorage
    storage._share_cuda_ = refusing("Sharing a CUDA tensor with another process")
    vars(torch._C).update(
        _cuda_getCurrentBlasHandle=refusing("cuBLAS"),
        _cuda_getCurrentSolverHandle=refusing("cuSOLVER"),
        _cuda_hostMemoryStats=refusing("Counting pinned memory"),
        _cuda_tunableop_enable=lambda on: on and refusing("TunableOp")(),
        _cuda_tunableop_is_enabled=lambda: False,
        _cuda_jiterator_compile_and_launch_kernel=refusing("A jiterator kernel"),
        _cuda_memorySnapshot=refusing("A snapshot of the caching allocator"),
        _cuda_record_memory_history=refusing("Recording the caching allocator's history"),
        _cuda_cudaCachingAllocator_raw_alloc=refusing("caching_allocator_alloc"),
        _cuda_customAllocator=refusing("A pluggable allocator"),
    )
    for name in (
        "unique_id",
        "init_rank",
        "all_reduce",
        "reduce",
        "broadcast",
        "all_gather",
        "reduce_scatter",
    ):
        setattr(torch._C, f"_nccl_{name}", refusing(f"torch.cuda.nccl.{name}"))
    # What a CUDA build has left would call the driver. Without it, both builds answer alike.
    for name, member in list(vars(torch._C).items()):
        if name.startswith("_cuda_") and isinstance(member, BuiltinFunctionType):
            delattr(torch._C, name)
    vars(torch._C).update(__getattr__=_missing)
    when_imported(
        "torch.distributed._symmetric_memory",
        lambda module: replace(module, "empty", refusing("Symmetric memory")),
    )
    wrap(torch.autograd.profiler.profile, "__init__", _profile_the_host)
    for method in ("send", "recv", "recv_anysource"):
        wrap(torch.distributed.ProcessGroup, method, functools.partial(_refuse_on_gloo, method))


class _Unserved(AttributeError, NotImplementedError):
    """To ``hasattr`` it is a function that this build of torch lacks."""


def _missing(name: str) -> NoReturn:
    if name.startswith("_cuda_"):
        raise _Unserved(f"torch._C.{name} cannot run on a virtual GPU.")
    raise AttributeError(f"module 'torch._C' has no attribute {name!r}")


def refusing(what: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"{what} cannot run on a virtual GPU.")

    return refuse


def _profile_the_host(plain: Any) -> Any:
    """There are no device times, and torch's attempt to take them logs a C++ stack for each operator."""

    def construct(profiler: Any, *arguments: Any, **keywords: Any) -> None:
        if keywords.pop("use_cuda", False) or keywords.get("use_device") == "cuda":
            warn_without_raising("A virtual GPU has no times, so only the CPU is profiled.", stacklevel=2)
            keywords.update(use_device=None, use_cpu=True)
        plain(profiler, *arguments, **keywords)

    return construct


def _refuse_on_gloo(method: str, plain: Any) -> Any:
    """Gloo gives the tensor's address to the socket. That would work here, and on a GPU it does not."""

    def checked(group: Any, tensors: list[torch.Tensor], *arguments: Any, **keywords: Any) -> Any:
        device = tensors[0].device if tensors else None
        if device and device.type == "cuda" and _is_gloo(group, device):
            raise RuntimeError(
                f"Bad address: gloo cannot {method[:4]} a CUDA tensor. Use nccl, or a tensor on the CPU."
            )
        return plain(group, tensors, *arguments, **keywords)

    return checked


def _is_gloo(group: Any, device: torch.device) -> bool:
    served = any(each.type == device.type for each in group._device_types)
    return served and group._get_backend(device).name() == "gloo"
