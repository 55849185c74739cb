"""Tensors, devices and autograd's engine."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from everyrank._core.compat.declarations import uses

_C: Any = torch._C

BACKWARD_FRAME = "_engine_run_backward"
"""The innermost Python function while autograd's engine, and with it DDP's reducer, runs."""

uses("torch.autograd.graph._engine_run_backward")


@uses("torch._C.DisableTorchFunction")
def plain_tensors() -> Any:
    """A context in which reading a tensor's shape is hidden from ``__torch_function__``."""
    return _C.DisableTorchFunction()


@uses("torch.UntypedStorage._cdata")
def storage_key(tensor: torch.Tensor) -> int:
    """What ``wait_tensor`` finds a functional collective's work by."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else 0


@uses("torch.Tensor._use_count", "torch.Tensor._fix_weakref", optional=True)
def claim(tensor: torch.Tensor) -> bool:
    """For one that the collector has found, which older torch frees under us if only C++ refers to it.

    False if that has begun, in a thread of gloo's. No lock keeps it from beginning between our two calls.
    """
    methods: Any = torch.Tensor
    if not hasattr(methods, "_fix_weakref"):
        return True
    with plain_tensors():
        if is_alive := bool(methods._use_count(tensor)):
            methods._fix_weakref(tensor)
    return is_alive


@uses("torch.Tensor._version")
def write_count(tensor: torch.Tensor) -> int:
    """Rises with each in-place operation on the tensor or a view of its base."""
    return 0 if tensor.is_inference() else tensor._version


@uses("torch._C._cuda_synchronize", "torch._C._accelerator_synchronizeDevice", optional=True)
def device_waits() -> list[tuple[Any, str]]:
    """The functions in which the host waits for all streams of a device."""
    return [
        (_C, name) for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice") if hasattr(_C, name)
    ]


@uses("torch._C.ScriptList")
def native_reference(tensor: torch.Tensor) -> object:
    """An object that counts in `reference_count`, where all Python references together count once."""
    return _C.ScriptList([tensor])


@uses("torch.Tensor._use_count")
def reference_count(tensor: torch.Tensor) -> int:
    return int(tensor._use_count())  # type: ignore[attr-defined]


@uses("torch._C._current_graph_task_id")
def backward_pass() -> int | None:
    """A number for the backward pass that this thread works on."""
    number = _C._current_graph_task_id()
    return None if number == -1 else int(number)


@uses("torch._C._are_functorch_transforms_active")
def is_transforming() -> bool:
    """Whether this runs under `torch.func` or the tracer of TorchScript."""
    return bool(_C._are_functorch_transforms_active()) or torch.jit.is_tracing()


@uses("torch._C._DisableFuncTorch")
def no_transforms() -> Any:
    return _C._DisableFuncTorch()


@uses("torch._foreach_mul_", "torch._foreach_div_", "torch._foreach_clamp_min_")
def foreach_rescalings() -> dict[str, str]:
    """torch's functions that rescale a list of tensors, each with the method that does so for one."""
    return {"_foreach_mul_": "mul_", "_foreach_div_": "div_", "_foreach_clamp_min_": "clamp_"}


@uses("torch.autograd.Variable._execution_engine.queue_callback")
def after_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in the order of queueing, and DDP queues its wait after starting the last bucket."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@uses("torch._GLOBAL_DEVICE_CONTEXT")
def default_device() -> torch.device | None:
    """None unless one was set. Unlike `torch.get_default_device`, it touches no device."""
    mode = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if mode is None else torch.device(mode.device)


@uses("torch._C._get_accelerator")
def built_for_an_accelerator() -> bool:
    return bool(_C._get_accelerator().type != "cpu")


@uses("torch.distributed.tensor.DTensor._op_dispatcher")
@uses("torch.distributed.tensor.debug._clear_sharding_prop_cache", since=(2, 13))
def forget_sharding_plans() -> None:
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import DTensor, debug

        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
        getattr(debug, "_clear_sharding_prop_cache", lambda: None)()
