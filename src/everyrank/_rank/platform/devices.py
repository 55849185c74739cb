"""The device table."""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._rank.platform import torch_build, vendors
from everyrank._rank.platform.definitions import Device

CPU = Device("cpu", backend="gloo")


def _describe_gpu() -> str:
    import torch

    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name(0)}, {runtime}"


def _describe_xpu() -> str:
    import torch

    return str(torch.xpu.get_device_name(0))


def _count_hpu() -> int:
    import torch

    # Habana's own count may include cards that the variable hides.
    count = int(torch.get_device_module("hpu").device_count())
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    return min(count, len(listed.split(","))) if listed else count


@cache
def _built_in() -> dict[str, Device]:
    hip = torch_build.fact("hip")
    visible = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") if hip else ("CUDA_VISIBLE_DEVICES",)
    rows = (
        CPU,
        # As in torch, "cuda" is either maker's GPU, so that one test serves both. "rocm" is AMD's alone.
        Device(
            "cuda",
            backend="nccl",
            absent=lambda: (
                None if hip or torch_build.fact("cuda") else torch_build.built_without("CUDA or ROCm")
            ),
            describe=_describe_gpu,
            visible=visible,
        ),
        Device(
            "rocm",
            backend="nccl",
            torch_type="cuda",
            absent=lambda: None if hip else torch_build.built_without("ROCm"),
            describe=_describe_gpu,
            visible=visible,
            automatic=False,
        ),
        Device(
            "xpu",
            backend="xccl",
            absent=lambda: None if torch_build.fact("xpu") else torch_build.built_without("XPU"),
            describe=_describe_xpu,
            visible=("ZE_AFFINITY_MASK",),
        ),
        Device(
            "hpu",
            backend="hccl",
            absent=lambda: None if find_spec("habana_frameworks") else "habana_frameworks is not installed",
            load=lambda: import_module("habana_frameworks.torch"),
            count=_count_hpu,
            visible=("HABANA_VISIBLE_MODULES",),
        ),
        Device(
            "mps",
            backend="gloo",
            absent=lambda: None if sys.platform == "darwin" else "this is not macOS",
            select=lambda index: None,  # There is only ever one.
        ),
    )
    return {row.name: row for row in rows}


def private_use_name() -> str | None:
    """The PrivateUse1 device that this process has registered with torch. Does not import torch."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "device"):
        return None
    name: str = torch.device("privateuseone").type
    return name if name in vars(torch) else None


def listed_device(name: str) -> Device | None:
    """The row of a vendor, which may replace one of ours, or else ours."""
    if name == CPU.name:
        return CPU
    return vendors.row(Device, name) or _built_in().get(name)


def device_names() -> list[str]:
    registered = private_use_name()
    return list(dict.fromkeys([*_built_in(), *vendors.names(Device), *([registered] if registered else [])]))


def device_of(name: str) -> Device:
    if found := listed_device(name):
        return found
    # Importing torch also loads the extensions that register a device by themselves.
    import torch.distributed as dist

    if name == private_use_name():
        return Device(name, backend=dist.Backend.default_device_backend_map.get(name, "gloo"))
    kind, colon, _ = name.partition(":")
    if colon and kind in device_names():
        raise UsageError(f"Each rank is given its own device, so write {kind!r} in place of {name!r}.")
    raise UsageError(
        unknown("device", name, ["auto", *device_names()])
        + " For a vendor's device, install its package, or import it in conftest.py."
    )


def aliases(name: str) -> set[str]:
    """Every name that is true of a world on this device."""
    kind = device_of(name).torch_type
    return {name, kind, "rocm"} if kind == "cuda" and torch_build.fact("hip") else {name, kind}
