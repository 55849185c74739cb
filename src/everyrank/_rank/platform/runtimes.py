"""Whether this process has touched a device runtime, after which its forked children cannot."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress

from everyrank._rank.platform import torch_build, virtual_gpus
from everyrank._rank.platform.devices import private_use_name

_CUDA_DRIVER = "libcuda.so.1"
# These runtimes open a file of their kernel driver when they start, even if only to count devices.
_DRIVER_FILES = {"rocm": ("hip", "/dev/kfd"), "xpu": ("xpu", "/dev/dri/")}


def initialised() -> str | None:
    """The name of such a runtime. Imports nothing and starts nothing."""
    torch = sys.modules.get("torch")
    # A rank gives virtual GPUs the state of a new process, whatever its parent did with them.
    cuda = None if virtual_gpus.installed() else "cuda"
    for name in (cuda, "xpu", "hpu", "mtia", private_use_name()) if torch else ():
        started = getattr(vars(torch).get(name or ""), "is_initialized", None)
        if started and started():
            return name
    if sys.platform != "linux":
        return None
    if cuda and _cuda_driver_started():
        return "cuda"
    for name, (fact, path) in _DRIVER_FILES.items():
        if torch and torch_build.fact(fact) and _has_open(path):
            return name
    return None


def _cuda_driver_started() -> bool:
    """``torch.cuda.is_available()`` calls ``cuInit``, which torch's own flag does not show."""
    try:
        count_devices = ctypes.CDLL(_CUDA_DRIVER, mode=os.RTLD_NOLOAD).cuDeviceGetCount
    except (OSError, AttributeError):  # The virtual GPUs' library has the driver's name, not its functions.
        return False
    # Before cuInit this returns CUDA_ERROR_NOT_INITIALIZED and changes nothing.
    return bool(count_devices(ctypes.byref(ctypes.c_int())) == 0)


def _has_open(prefix: str) -> bool:
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(prefix):
                return True
    return False
