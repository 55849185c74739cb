"""Takes the place of NVML's C library under ``pynvml``, whose Python stays NVIDIA's own."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._core.system.patching import when_imported
from everyrank._virtual_gpu.management import CUDA_VERSION, DRIVER_VERSION, bus_id, identity

_SUCCESS, _INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND = 0, 2, 3, 6


def install() -> None:
    def serve(pynvml: Any) -> None:
        pynvml.nvmlLib = _Library()
        pynvml._nvmlGetFunctionPointer_cache.clear()

    when_imported("pynvml", serve)


class _Library:
    """A method gets the objects that the pointers lead to. It returns NVML's code, or None for success."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        method = vars(_Library).get(re.sub(r"^nvml|_v\d$", "", name), lambda *arguments: _NOT_SUPPORTED)
        return lambda *arguments: (
            method(self, *(getattr(each, "_obj", each) for each in arguments)) or _SUCCESS
        )

    @property
    def _hardware(self) -> VirtualHardware:
        runtime = sys.modules.get("everyrank._virtual_gpu.runtime")
        return runtime.hardware() if runtime else VirtualHardware.inherited(os.environ) or VirtualHardware(0)

    def InitWithFlags(self, *flags: Any) -> None:
        pass

    Shutdown = InitWithFlags

    def SystemGetDriverVersion(self, text: Any, size: Any) -> None:
        text.value = DRIVER_VERSION.encode()

    def SystemGetCudaDriverVersion(self, version: Any) -> None:
        version.value = 1000 * CUDA_VERSION[0] + 10 * CUDA_VERSION[1]

    def DeviceGetCount(self, count: Any) -> None:
        count.value = self._hardware.gpus

    def DeviceGetHandleByIndex(self, index: Any, handle: Any) -> int | None:
        return self._find(lambda each: each == index.value, handle, _INVALID_ARGUMENT)

    def DeviceGetHandleByUUID(self, text: Any, handle: Any) -> int | None:
        return self._find(lambda each: text.value.decode() == f"GPU-{identity(each)}", handle, _NOT_FOUND)

    def DeviceGetHandleByPciBusId(self, text: Any, handle: Any) -> int | None:
        return self._find(lambda each: bus_id(each).endswith(text.value.decode().upper()), handle, _NOT_FOUND)

    def _find(self, matches: Callable[[int], bool], handle: Any, failure: int) -> int | None:
        for index in filter(matches, range(self._hardware.gpus)):
            _address(handle).value = index + 1
            return None
        return failure

    def DeviceGetIndex(self, handle: Any, index: Any) -> None:
        index.value = _index(handle)

    DeviceGetMinorNumber = DeviceGetIndex

    def DeviceGetName(self, handle: Any, text: Any, size: Any) -> None:
        text.value = self._hardware.card.name.encode()

    def DeviceGetUUID(self, handle: Any, text: Any, size: Any) -> None:
        text.value = f"GPU-{identity(_index(handle))}".encode()

    def DeviceGetPciInfo(self, handle: Any, place: Any) -> None:
        place.bus, place.busId = _index(handle), bus_id(_index(handle)).encode()

    def DeviceGetCudaComputeCapability(self, handle: Any, major: Any, minor: Any) -> None:
        major.value, minor.value = self._hardware.card.capability

    def DeviceGetMemoryInfo(self, handle: Any, memory: Any) -> None:
        runtime = sys.modules.get("everyrank._virtual_gpu.runtime")
        memory.total, memory.used = (
            self._hardware.capacity,
            runtime.reserved(_index(handle)) if runtime else 0,
        )
        memory.free = memory.total - memory.used

    def DeviceGetUtilizationRates(self, handle: Any, rates: Any) -> None:
        rates.gpu = rates.memory = 0

    def DeviceGetPowerUsage(self, handle: Any, *arguments: Any) -> None:
        """Nothing is measured, and a logger should go on all the same."""
        arguments[-1].value = 0

    DeviceGetTemperature = DeviceGetTotalEnergyConsumption = DeviceGetClockInfo = DeviceGetPowerUsage

    def DeviceGetTemperatureV(self, handle: Any, reading: Any) -> None:
        reading.temperature = 0

    def DeviceGetComputeRunningProcesses(self, handle: Any, count: Any, processes: Any) -> None:
        count.value = 0

    def DeviceGetCpuAffinity(self, handle: Any, words: Any, mask: Any) -> None:
        for core in os.sched_getaffinity(0):
            if core // 64 < len(mask):
                mask[core // 64] |= 1 << core % 64


def _address(handle: Any) -> ctypes.c_void_p:
    """A handle is a pointer that nobody follows, so it holds the index, counted from 1."""
    return ctypes.c_void_p.from_buffer(handle)


def _index(handle: Any) -> int:
    return (_address(handle).value or 0) - 1
