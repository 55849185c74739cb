"""Launches kernels that are not torch's own, so that they are ordered, checked and captured like those."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from everyrank._core.system.patching import wrap
from everyrank._virtual_gpu import hollow, native


def install() -> None:
    library = native.library()
    vars(torch._C).update(
        _cuda_set_sync_debug_mode=lambda mode: library.everyrank_set_sync_debug_mode(mode),
        _cuda_get_sync_debug_mode=lambda: library.everyrank_get_sync_debug_mode(),
    )
    wrap(torch.Tensor, "tolist", _around_tolist)


def launch(name: str, run: Callable[..., object], reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
    """Has `run` compute on CPU views of `reads` and then of `writes`, in the order of the current stream.

    That is now, or later on another thread, or at each replay of a graph. So `run` must keep no CUDA tensor.
    """
    if hollow.skips(reads, writes):
        run = _touch_nothing
    native.checker().launch(name, _device_of([*reads, *writes]), run, reads, writes, False)


def launch_traced(
    name: str, run: Callable[..., tuple[Sequence[Tensor], Sequence[Tensor]]], tensors: Sequence[Tensor]
) -> None:
    """For a kernel that shows what it touches only by running. If it is queued, that is not checked.

    `run` returns the parts of its views that it has read, and those that it has written.
    """
    if hollow.skips(tensors, tensors):
        run = _touch_nothing
    native.checker().launch(name, _device_of(tensors), run, [], tensors, True)


def register_pinned(address: int, size: int) -> bool:
    """Makes the program's own memory pinned. False if some of it already is."""
    return bool(native.library().everyrank_register_pinned(address, size))


def unregister_pinned(address: int) -> bool:
    """False if nothing was registered there."""
    return bool(native.library().everyrank_unregister_pinned(ctypes.c_void_p(address)))


def _touch_nothing(*views: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return [], []


def _device_of(tensors: Sequence[Tensor]) -> int:
    return next((tensor.get_device() for tensor in tensors if tensor.is_cuda), torch.cuda.current_device())


def _around_tolist(plain: Any) -> Any:
    """It reads a tensor's bytes without any operator."""

    def tolist(self: Tensor) -> Any:
        native.checker().host_reads(self)
        return plain(self)

    return tolist
