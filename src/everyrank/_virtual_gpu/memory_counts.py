"""Storages on a virtual GPU, and the figures behind ``torch.cuda.memory_stats``."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from everyrank._virtual_gpu import native, runtime

_FIELDS = ("current", "peak", "allocated", "freed")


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
        _cuda_getMemoryFraction=lambda index: _usage(index)[-1] / runtime.hardware().capacity,
        _cuda_setMemoryFraction=lambda fraction, index: library.everyrank_limit_memory(
            _existing(index), int(fraction * runtime.hardware().capacity)
        ),
    )
    # Freed memory goes straight back to the system, so there is no cache to empty or to tune.
    for name in (
        "_cuda_emptyCache",
        "_host_emptyCache",
        "_accelerator_emptyCache",
        "_accelerator_emptyHostCache",
        "_cuda_cudaCachingAllocator_enable",
        "_cuda_cudaCachingAllocator_set_allocator_settings",
    ):
        setattr(torch._C, name, lambda *settings: None)
    _serve_storages()


def _existing(index: int) -> int:
    if not 0 <= index < torch.cuda.device_count():
        raise RuntimeError(f"Invalid device argument {index}")
    return index


def _usage(index: int) -> list[int]:
    """The fields of `Usage` in memory.cpp."""
    numbers = (ctypes.c_int64 * (3 * len(_FIELDS) + 2))()
    native.library().everyrank_read_usage(_existing(index), numbers)
    return list(numbers)


def _reset(index: int, peaks: bool) -> None:
    native.library().everyrank_reset_usage(_existing(index), peaks)


def _statistics(index: int) -> dict[str, Any]:
    numbers = _usage(index)
    blocks, size, requested = (dict(zip(_FIELDS, numbers[at : at + 4], strict=True)) for at in (0, 4, 8))
    none = dict.fromkeys(_FIELDS, 0)
    counts = {
        **dict.fromkeys(("allocation", "segment", "active"), blocks),
        **dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes"), size),
        **dict.fromkeys(("inactive_split", "inactive_split_bytes"), none),
        "requested_bytes": requested,
    }
    return {
        **{name: {"all": each, "large_pool": each, "small_pool": none} for name, each in counts.items()},
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), none),
        **dict.fromkeys(("num_alloc_retries", "num_sync_all_streams", "num_oom_rejections"), 0),
        "num_ooms": numbers[-2],
        "num_device_alloc": blocks["allocated"],
        "num_device_free": blocks["freed"],
        "max_split_size": -1,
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
