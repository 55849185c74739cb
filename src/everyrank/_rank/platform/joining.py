"""What a rank, or a throwaway process, does with its device and backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from everyrank._core.model.spec import WorldSpec
from everyrank._rank.platform.backends import backend_of, members, paired
from everyrank._rank.platform.definitions import Backend, Device
from everyrank._rank.platform.devices import device_of

if TYPE_CHECKING:
    import torch

_loaded: set[Callable[[], object]] = set()


def load(row: Device | Backend) -> None:
    if row.load and row.load not in _loaded:
        row.load()
        _loaded.add(row.load)


def enter(spec: WorldSpec, index: int | None) -> torch.device:
    """Load the world's device and backend, and make device `index` current."""
    import torch

    row = device_of(spec.device)
    for each in (row, *map(device_of, paired(spec.backend))):
        load(each)
    for backend in members(spec.backend):
        load(backend)
    if index is None:
        return torch.device(row.torch_type)
    if row.select:
        row.select(index)
    elif _is_accelerator(row):
        torch.accelerator.set_device_index(index)
    else:
        _module(row).set_device(index)
    return torch.device(row.torch_type, index)


def init_group(spec: WorldSpec, device: torch.device) -> None:
    """Make the default group from the variables that torchrun would have set."""
    import torch.distributed as dist

    backend = backend_of(spec.backend)
    if backend.launcher:
        dist.init_process_group(backend.torch_name)
    else:
        bound = device if backend.binds_device and device.index is not None else None
        dist.init_process_group(backend.torch_name, init_method="env://", device_id=bound)


def synchronize(spec: WorldSpec, device: torch.device) -> None:
    """Wait for the device's queued work, so that its errors belong to the test that queued it."""
    if device.index is None:
        return
    import torch

    row = device_of(spec.device)
    if row.synchronize:
        row.synchronize(device.index)
    elif _is_accelerator(row):
        torch.accelerator.synchronize(device.index)
    else:
        _module(row).synchronize()


def count(row: Device) -> int:
    """How many devices are visible. This may start the device's runtime."""
    import torch

    load(row)
    if row.count:
        return row.count()
    if _is_accelerator(row):
        return torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    return int(_module(row).device_count()) if _module(row).is_available() else 0


def _is_accelerator(row: Device) -> bool:
    """torch.accelerator serves one type of device in a process. Any other goes through its own module."""
    import torch

    try:
        current = torch.accelerator.current_accelerator()
    except RuntimeError:  # How torch 2.6 says that there is none.
        return False
    return current is not None and current.type == row.torch_type


def _module(row: Device) -> Any:
    import torch

    return torch.get_device_module(row.torch_type)
