"""``torch.cuda.cudart()``: the few functions of the CUDA runtime that torch offers to Python."""

from __future__ import annotations

import enum
from typing import Any

import torch

from everyrank._virtual_gpu import kernels, runtime


class Error(enum.IntEnum):
    success = 0
    invalid_value = 1
    already_registered = 712
    not_registered = 713


_WORDS = {
    Error.success: "no error",
    Error.invalid_value: "invalid argument",
    Error.already_registered: "part or all of the requested memory range is already mapped",
    Error.not_registered: "pointer does not correspond to a registered memory region",
}


class _Cudart:
    cudaError = Error

    def cudaGetErrorString(self, error: Error) -> str:
        return _WORDS[error]

    def cudaMemGetInfo(self, index: int) -> tuple[int, int]:
        capacity = runtime.hardware().capacity
        return capacity - torch.cuda.memory_reserved(index), capacity

    def cudaHostRegister(self, address: int, size: int, flags: int) -> Error:
        if not address or not size:
            return Error.invalid_value
        return Error.success if kernels.register_pinned(address, size) else Error.already_registered

    def cudaHostUnregister(self, address: int) -> Error:
        return Error.success if kernels.unregister_pinned(address) else Error.not_registered

    def cudaProfilerStart(self) -> Error:
        return Error.success

    cudaProfilerStop = cudaProfilerStart

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"torch.cuda.cudart().{name} cannot run on a virtual GPU.")


def install() -> None:
    vars(torch.cuda).update(_cudart=_Cudart())
