"""Values that differ by rank and position, and that a dtype holds exactly however they are combined."""

from __future__ import annotations

import torch
from torch import Tensor

# A dtype holds every whole number up to this. The values use all of it, so a detour through a narrower
# dtype shows.
_LARGEST = {
    torch.float64: 2**53,
    torch.float32: 2**24,
    torch.complex64: 2**24,
    torch.float16: 2**11,
    torch.bfloat16: 2**8,
    torch.float8_e4m3fn: 2**4,
    torch.int64: 2**62,
    torch.int32: 2**31 - 1,
    torch.int16: 2**15 - 1,
    torch.int8: 2**7 - 1,
    torch.uint8: 2**8 - 1,
}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the reference computes."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else torch.int64


def draw(shape: tuple[int, ...], dtype: torch.dtype, op: str, terms: int, source: torch.Generator) -> Tensor:
    """Wide values, any `terms` of which `op` can combine in `dtype`, in any order, without rounding."""

    def between(low: int, high: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=source, device="cpu")

    if dtype.is_complex:
        return torch.complex(*(draw(shape, torch.float32, op, terms, source) for _ in range(2)))
    if dtype == torch.bool:
        # Evenly random bits would make nearly every AND false, and every OR true.
        rare = between(0, terms) == 0
        return (~rare if op in ("product", "min", "band") else rare).long()
    largest = _LARGEST[dtype]
    if op == "product":
        factors = between(1, max(1, int((largest / 2) ** (1 / terms))))
        return (factors * (between(0, 1) * 2 - 1) if dtype.is_signed else factors).to(wide(dtype))
    bound = max(1, largest // terms) if op in ("sum", "avg") else largest
    # Where nothing cancels, the rounding of an average's division stays small beside its result.
    values = between(-bound if dtype.is_signed and op != "avg" else 0, bound)
    return values.double() / 8 if dtype.is_floating_point else values


def slack(dtype: torch.dtype, terms: int) -> float:
    """The relative error allowed in an average of positive values.

    Only a power of two divides exactly, and a backend may multiply each value by 1/terms before it adds.
    """
    return 0.0 if terms & (terms - 1) == 0 else (terms + 1) * torch.finfo(dtype).eps / 2
