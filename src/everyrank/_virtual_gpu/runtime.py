"""The functions of ``torch._C`` that a CPU build lacks, and that in a CUDA build would call the driver.

The Python of ``torch.cuda`` stays torch's own, so that each version keeps its arguments and its errors.
"""

from __future__ import annotations

import ctypes
import logging
import sys
import types
import zlib
from dataclasses import dataclass
from typing import Any

import torch

from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._virtual_gpu import data_parallel, native, placement, streams
from everyrank._virtual_gpu.management import identity
from everyrank._virtual_gpu.properties import DeviceProperties

# A CPU build has None, which libraries that find a GPU do not expect.
_CUDA_VERSION = "12.8"


@dataclass
class _Node:
    hardware: VirtualHardware
    visible: list[int] | None = None
    """Fixed when the driver starts, as CUDA fixes it."""


_node = _Node(VirtualHardware(0))
_cuda: Any = torch.cuda


def physical_index(index: int) -> int:
    """Which of the node's GPUs is this process's ``cuda:index``.

    It leaves ``torch.cuda`` uninitialised, as NCCL's set-up does. Only then does DeviceMesh select a device.
    """
    if not 0 <= index < _start_driver():
        _exchange_device(index)  # This raises CUDA's error.
    return _visible()[index]


def hardware() -> VirtualHardware:
    return _node.hardware


def reserved(physical: int) -> int:
    """The bytes that this process holds on one of the node's GPUs."""
    in_use = _cuda.is_initialized() and physical in _visible()
    return int(_cuda.memory_reserved(_visible().index(physical))) if in_use else 0


def reset(wanted: VirtualHardware) -> None:
    _node.hardware, _node.visible = wanted, None
    native.library().everyrank_reset(len(_visible()), wanted.capacity)
    native.library().everyrank_set_multiprocessors(wanted.card.multiprocessors)
    if _cuda._initialized:
        # These have run, and torch would run them again.
        _cuda._queued_calls.clear()
        _cuda._lazy_seed_tracker.__init__()
    _cuda._initialized, _cuda._cached_device_count = False, None


def install() -> None:
    library = native.library()
    library.everyrank_install(_on_first_use, _on_first_memory)
    vars(torch._C).update(
        _has_cuda=True,
        _has_cudnn=False,
        _cuda_init=_initialise,
        _cuda_isInBadFork=_is_bad_fork,
        _cuda_getDeviceCount=_start_driver,
        _cuda_getDevice=_get_device,
        _cuda_setDevice=_set_device,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=_maybe_exchange_device,
        _cuda_synchronize=_synchronize,
        _cuda_getArchFlags=lambda: "sm_80 sm_90",
        _cuda_getCompiledVersion=_compiled_version,
        _cuda_canDeviceAccessPeer=lambda one, other: one != other,
        _cuda_hasPrimaryContext=lambda index: _cuda.is_initialized(),
        _cuda_cudaCachingAllocator_is_enabled=lambda: True,
        # There is no memory shared between processes.
        _cuda_ipc_collect=lambda: None,
        _accelerator_deviceCount=lambda: len(_visible()),
        _broadcast=data_parallel.broadcast,
        _broadcast_out=data_parallel.broadcast_out,
        _broadcast_coalesced=data_parallel.broadcast_coalesced,
        _scatter=data_parallel.scatter,
        _scatter_out=data_parallel.scatter_out,
        _gather=data_parallel.gather,
        _gather_out=data_parallel.gather_out,
    )
    vars(_cuda).update(
        _is_in_bad_fork=_is_bad_fork,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_maybe_exchange_device,
        _device_count_nvml=lambda: len(_visible()),
        _get_device_properties=_properties,
        _CudaDeviceProperties=DeviceProperties,
        _raw_device_uuid_nvml=lambda: [f"GPU-{identity(index)}" for index in range(_node.hardware.gpus)],
    )
    # There is no cuFFT, and so no plan to cache.
    plans: Any = torch.backends.cuda.cuFFTPlanCache
    plans.size, plans.max_size, plans.clear = 0, 4096, lambda cache: None
    vars(torch._C._distributed_c10d).update(_hash_tensors=_hash_tensors)
    # DataParallel then adds gradients by copying them.
    _cuda.nccl.is_available = lambda tensors: False
    if not hasattr(_cuda.nvtx._nvtx, "rangeStartA"):
        names = ("rangePushA", "rangePop", "markA", "rangeStartA", "rangeEnd")
        _cuda.nvtx._nvtx = types.SimpleNamespace(**dict.fromkeys(names, lambda *message: 0))
    if not torch.version.cuda:
        torch.version.cuda = _CUDA_VERSION
        logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton not" not in record.msg)
        _make_tensor_types()
    vars(torch.backends.cudnn.m).update(is_acceptable=lambda tensor: False)  # type: ignore[attr-defined]
    # The fast path of TransformerEncoder makes nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)
    getattr(torch.get_device_module, "cache_clear", lambda: None)()
    streams.install()
    if torch.__version__ < "2.7":
        _make_generators()
    if interfaces := sys.modules.get("torch._dynamo.device_interface"):
        interface = interfaces.CudaInterface
        interface.Stream, interface.Event = _cuda.Stream, _cuda.Event
        interface.exchange_device = staticmethod(_exchange_device)
        interface.maybe_exchange_device = staticmethod(_maybe_exchange_device)


def _visible() -> list[int]:
    if _node.visible is not None:
        return _node.visible
    # CUDA stops at the first entry that names no GPU.
    visible, count = [], _node.hardware.gpus
    for entry in _cuda._parse_visible_devices():
        if isinstance(entry, str):
            entry = next((i for i in range(count) if f"GPU-{identity(i)}".startswith(entry)), count)
        if entry >= count:
            break
        visible.append(entry)
    return visible


def _start_driver() -> int:
    _node.visible = _visible()
    native.library().everyrank_start_driver(len(_node.visible))
    return len(_node.visible)


def _initialise() -> None:
    count = _start_driver()
    if not count:
        raise RuntimeError("No CUDA GPUs are available")
    native.library().everyrank_begin_use()
    _cuda.default_generators = tuple(native.library().everyrank_generator(i, True) for i in range(count))


@ctypes.CFUNCTYPE(None)  # type: ignore[untyped-decorator]
def _on_first_use() -> None:
    # torch calls _lazy_init only once in a process and all its forks. With no device, our caller raises.
    if _start_driver():
        _cuda._lazy_init()


@ctypes.CFUNCTYPE(None, ctypes.c_int)  # type: ignore[untyped-decorator]
def _on_first_memory(index: int) -> None:
    placement.note_memory(index, len(_visible()))


def _is_bad_fork() -> bool:
    return bool(native.library().everyrank_is_bad_fork())


def _get_device() -> int:
    return int(native.library().everyrank_get_device())


def _set_device(index: int) -> None:
    native.library().everyrank_set_device(index)
    placement.note_selection(index, len(_visible()))


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    before = _get_device()
    native.library().everyrank_set_device(index)
    return before


def _maybe_exchange_device(index: int) -> int:
    """Dynamo needs this to be another object."""
    return _exchange_device(index)


def _synchronize() -> None:
    native.library().everyrank_synchronize()


def _compiled_version() -> int:
    major, minor = map(int, str(torch.version.cuda).split(".")[:2])
    return 1000 * major + 10 * minor


def _hash_tensors(tensors: list[torch.Tensor]) -> int:
    """TORCH_DISTRIBUTED_DEBUG=DETAIL logs this for each object that goes through NCCL."""
    return zlib.crc32(b"".join(bytes(each.flatten().view(torch.uint8).tolist()) for each in tensors))


def _properties(index: int) -> DeviceProperties:
    return DeviceProperties(_node.hardware, physical_index(index), identity(physical_index(index)))


def _make_tensor_types() -> None:
    """A CPU build has ``torch.cuda.FloatTensor`` and its like, but refuses to call them."""

    class Likeness(type):
        dtype: torch.dtype

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, torch.Tensor) and instance.type() == cls.__name__

        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return torch.empty(0, dtype=cls.dtype, device="cuda").new(*arguments, **keywords)

    for name, plain in list(vars(_cuda).items()):
        if isinstance(plain, type(torch.FloatTensor)):
            fields = {field: getattr(plain, field) for field in ("dtype", "layout", "is_cuda", "is_sparse")}
            # Tensor.type() goes by a class's whole name.
            setattr(_cuda, name, Likeness(f"torch.cuda.{name}", (), fields))


def _make_generators() -> None:
    """Before 2.7, ``torch.Generator("cuda")`` does not ask the device for its generator."""
    plain: Any = torch.Generator

    class Likeness(type(plain)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, plain) if cls is Generator else super().__instancecheck__(instance)

    class Generator(plain, metaclass=Likeness):  # type: ignore[misc]
        def __new__(cls, device: Any = "cpu") -> Any:
            device = torch.device(device)
            if device.type == "cuda":
                return native.library().everyrank_generator(
                    -1 if device.index is None else device.index, False
                )
            return plain.__new__(plain if cls is Generator else cls, device)

    vars(torch).update(Generator=Generator)
