"""bfloat16 and float8, which numpy lacks. The interpreter would compute with their bits, as integers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_TYPES = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def is_narrow(dtype: Any) -> bool:
    return dtype.scalar.name in _TYPES


def widened(handle: Any) -> Any:
    if not is_narrow(handle.dtype):
        return handle
    real, _ = _TYPES[handle.dtype.scalar.name]
    return TensorHandle(torch.from_numpy(np.array(handle.data)).view(real).float().numpy(), tl.float32)


def narrowed(handle: Any, dtype: Any) -> Any:
    """Rounds to the nearest, and ties to even. Triton's float8 saturates."""
    real, bits = _TYPES[dtype.scalar.name]
    values = torch.from_numpy(np.array(handle.data, np.float32))
    if bits is torch.uint8:
        values.clamp_(torch.finfo(real).min, torch.finfo(real).max)
    return TensorHandle(values.to(real).view(bits).numpy(), dtype.scalar)
