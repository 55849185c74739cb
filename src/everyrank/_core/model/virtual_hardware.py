"""The virtual GPUs of a node, as users ask for them and as the environment passes them on."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from everyrank._core.model.errors import UsageError
from everyrank._core.model.variables import VIRTUAL_GPU_MEMORY, VIRTUAL_GPUS

MOST_GPUS = 64
DEFAULT_MEMORY = 80 << 30

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{unit}": base**power
    for unit, base in (("b", 1000), ("ib", 1024))
    for power, prefix in enumerate("kmgt", 1)
}


class VirtualHardware(NamedTuple):
    gpus: int
    memory: int = DEFAULT_MEMORY
    """The bytes of each."""

    @classmethod
    def checked(cls, gpus: object, memory: object = None) -> VirtualHardware:
        size = DEFAULT_MEMORY if memory is None else memory_size("A virtual GPU's memory", memory)
        return cls(gpu_count("The number of virtual GPUs", gpus), size)

    @classmethod
    def inherited(cls, environ: Mapping[str, str]) -> VirtualHardware | None:
        if not (gpus := environ.get(VIRTUAL_GPUS)):
            return None
        memory = memory_size(VIRTUAL_GPU_MEMORY, environ.get(VIRTUAL_GPU_MEMORY) or DEFAULT_MEMORY)
        return cls(gpu_count(VIRTUAL_GPUS, int(gpus) if gpus.isdecimal() else gpus), memory)

    def __str__(self) -> str:
        unit = next(unit for unit in ("GiB", "MiB", "KiB", "B") if self.memory % _UNITS[unit.lower()] == 0)
        return (
            f"{self.gpus} virtual GPU{'s' * (self.gpus > 1)} of {self.memory // _UNITS[unit.lower()]} {unit}"
        )


def gpu_count(name: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= MOST_GPUS:
        raise UsageError(f"{name} must be a whole number from 1 to {MOST_GPUS}, not {value!r}.")
    return value


def memory_size(name: str, value: object) -> int:
    size = value
    if isinstance(value, str):
        found = re.fullmatch(r"(\d{1,19}(?:\.\d{1,9})?) ?([a-z]*)", value.strip().lower())
        size = int(float(found[1]) * _UNITS.get(found[2], 0)) if found else 0
    if type(size) is not int or not 0 < size < 1 << 62:
        raise UsageError(
            f'{name} must be a number of bytes, or a size such as "2GiB" or "500MB", not {value!r}.'
        )
    return size
