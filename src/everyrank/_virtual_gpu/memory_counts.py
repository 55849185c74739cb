"""Storages on a virtual GPU, and Python's side of the caching allocator (``csrc/caching_allocator.cpp``)."""

from __future__ import annotations

import ctypes
import functools
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from everyrank._core.system.patching import wrap
from everyrank._virtual_gpu import native, runtime

# These are in the order of `Usage` in caching_allocator.cpp.
_FIGURES = (
    *("allocation", "allocated_bytes", "segment", "reserved_bytes", "active", "active_bytes"),
    *("inactive_split", "inactive_split_bytes", "requested_bytes"),
)
_POOLS = ("all", "large_pool", "small_pool")
_FIELDS = ("current", "peak", "allocated", "freed")
_COUNTERS = ("num_ooms", "num_alloc_retries", "num_sync_all_streams", "max_split_size", "limit")
_Usage = ctypes.c_int64 * (len(_FIGURES) * len(_POOLS) * len(_FIELDS) + len(_COUNTERS))


def install() -> None:
    library = native.library()
    vars(torch._C).update(
        _cuda_memoryStats=_statistics,
        _accelerator_getDeviceStats=_statistics,
        _cuda_resetPeakMemoryStats=lambda index: _reset(index, peaks=True),
        _accelerator_resetPeakStats=lambda index: _reset(index, peaks=True),
        _cuda_resetAccumulatedMemoryStats=lambda index: _reset(index, peaks=False),
        _accelerator_resetAccumulatedStats=lambda index: _reset(index, peaks=False),
        _accelerator_isAllocatorInitialized=torch.cuda.is_initialized,
        _accelerator_getMemoryInfo=torch.cuda.mem_get_info,
        _cuda_getAllocatorBackend=lambda: "native",
        _cuda_getMemoryFraction=lambda index: _usage(index)["limit"] / runtime.hardware().capacity,
        _cuda_setMemoryFraction=lambda fraction, index: library.everyrank_limit_memory(
            _existing(index), int(fraction * runtime.hardware().capacity)
        ),
        _cuda_emptyCache=_empty_cache,
        _accelerator_emptyCache=_empty_cache,
        _cuda_clearCublasWorkspaces=_drop_workspaces,
        _cuda_cudaCachingAllocator_set_allocator_settings=_configure,
        _accelerator_setAllocatorSettings=_configure,
    )
    # Pinned memory goes straight back to the system, and the model cannot be switched off.
    for name in ("_host_emptyCache", "_accelerator_emptyHostCache", "_cuda_cudaCachingAllocator_enable"):
        setattr(torch._C, name, lambda *settings: None)
    wrap(torch._C, "_cuda_init", _reading_the_environment)
    _serve_storages()


@contextmanager
def uncounted() -> Iterator[None]:
    """The tensors that this thread makes meanwhile take no room on the card."""
    before = native.library().everyrank_set_counting(False)
    try:
        yield
    finally:
        native.library().everyrank_set_counting(before)


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the function's results take room on the card."""

    @functools.wraps(function)
    def fused(*arguments: Any, **keywords: Any) -> Any:
        with uncounted():
            results = function(*arguments, **keywords)
        return tree_map_only(torch.Tensor, torch.clone, results)

    return fused


def _reading_the_environment(plain: Any) -> Any:
    def initialise() -> None:
        plain()
        _configure(os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", ""))
        native.library().everyrank_set_blas_workspace(ctypes.c_int64(_blas_workspace()))

    return initialise


def _configure(settings: str) -> None:
    chosen = dict(re.findall(r"(\w+):(\w+)", settings.replace(" ", "")))
    largest_split = int(chosen.get("max_split_size_mb", 0)) << 20
    expandable = chosen.get("expandable_segments") == "True"
    native.library().everyrank_configure_cache(expandable, ctypes.c_int64(largest_split))


def _blas_workspace() -> int:
    """The setting is a list of buffers, each as :KiB:count."""
    usual = ":4096:8" if runtime.hardware().card.capability >= (9, 0) else ":4096:2:16:8"
    buffers = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG") or usual)
    return sum(int(size) * int(count) for size, count in buffers) << 10


def _empty_cache() -> None:
    native.library().everyrank_empty_cache()


def _drop_workspaces() -> None:
    native.library().everyrank_drop_workspaces()


def _existing(index: int) -> int:
    if not 0 <= index < torch.cuda.device_count():
        raise RuntimeError(f"Invalid device argument {index}")
    return index


def _usage(index: int) -> dict[str, Any]:
    array = _Usage()
    native.library().everyrank_read_usage(_existing(index), array)
    numbers = iter(array)
    figures = {
        figure: {pool: {field: next(numbers) for field in _FIELDS} for pool in _POOLS} for figure in _FIGURES
    }
    return {**figures, **dict(zip(_COUNTERS, numbers, strict=True))}


class Levels(NamedTuple):
    allocated: int
    reserved: int
    retries: int
    limit: int


def levels(index: int) -> Levels:
    """A few of the statistics, quickly."""
    array, each = _Usage(), len(_POOLS) * len(_FIELDS)
    native.library().everyrank_read_usage(index, array)
    return Levels(array[each], array[3 * each], array[-4], array[-1])


def _reset(index: int, peaks: bool) -> None:
    native.library().everyrank_reset_usage(_existing(index), peaks)


def _statistics(index: int) -> dict[str, Any]:
    usage = _usage(index)
    del usage["limit"]
    return {
        **usage,
        **{f"oversize_{what}": dict.fromkeys(_FIELDS, 0) for what in ("allocations", "segments")},
        "num_device_alloc": usage["segment"]["all"]["allocated"],
        "num_device_free": usage["segment"]["all"]["freed"],
        "num_oom_rejections": 0,
    }


def _serve_storages() -> None:
    """These two methods name CUDA's allocator, where others ask the storage for its own."""
    storage: Any = torch.UntypedStorage
    plain_new, plain_resize = storage.__new__, storage.resize_

    def new(cls: type, *arguments: Any, device: Any = None, **keywords: Any) -> Any:
        if device is None:
            return plain_new(cls, *arguments, **keywords)
        if torch.device(device).type != "cuda":
            return plain_new(cls, *arguments, device=device, **keywords)
        content = arguments[0] if arguments else keywords.get("size", 0)
        make: Any = torch.empty if isinstance(content, int) else torch.tensor
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return make(content, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self: Any, size: int) -> Any:
        if self.device.type != "cuda":
            return plain_resize(self, size)
        native.library().everyrank_resize_storage(self._cdata, size)
        return self

    storage.__new__, storage.resize_ = staticmethod(new), resize_
