"""The functions of NVIDIA's libdevice, by their symbols. Each is computed in float64, and rounded once."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

_AS_IN_TORCH = """
    abs acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp exp2 expm1 floor
    fmod hypot isfinite isinf isnan ldexp lgamma log log10 log1p log2 pow rsqrt signbit sin sinh sqrt
    tan tanh trunc
"""
_ROUNDINGS = {"rn": torch.round, "rz": torch.trunc, "rd": torch.floor, "ru": torch.ceil}
_special = torch.special

_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    **{
        f"{kind}{name}_rn": getattr(torch, name)
        for kind in "fd"
        for name in ("add", "sub", "mul", "div", "sqrt")
    },
    **dict.fromkeys(("rint", "llrint", "nearbyint"), torch.round),
    **dict.fromkeys(("round", "llround"), lambda x: x.trunc() + (2 * x.frac()).trunc()),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), lambda x, y, z: x * y + z),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), torch.reciprocal),
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "cospi": lambda x: torch.cos(math.pi * x),
    "cyl_bessel_i0": _special.i0,
    "cyl_bessel_i1": _special.i1,
    "erfcinv": lambda x: -_special.ndtri(x / 2) / math.sqrt(2),
    "erfcx": _special.erfcx,
    "exp10": lambda x: 10**x,
    "fabs": torch.abs,
    "fdim": lambda x, y: (x - y).clamp(min=0),
    "fdivide": torch.div,
    "finite": torch.isfinite,
    "frsqrt_rn": torch.rsqrt,
    "j0": _special.bessel_j0,
    "j1": _special.bessel_j1,
    "normcdf": _special.ndtr,
    "normcdfinv": _special.ndtri,
    "powi": torch.pow,
    "remainder": lambda x, y: x - y * (x / y).round(),
    "saturate": lambda x: x.nan_to_num().clamp(0, 1),
    "scalbn": torch.ldexp,
    "sinpi": lambda x: torch.sin(math.pi * x),
    "y0": _special.bessel_y0,
    "y1": _special.bessel_y1,
}

_ON_BITS: dict[str, Callable[[int, int], int]] = {
    "clz": lambda bits, width: width - bits.bit_length(),
    "ffs": lambda bits, width: (bits & -bits).bit_length(),
    "popc": lambda bits, width: bits.bit_count(),
}


def call(symbol: str, operands: list[Any], dtype: Any) -> Any:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    first = operands[0]
    if "_as_" in name:
        return first.view(dtype)
    if name in ("abs", "llabs"):
        return np.abs(first)
    if name.startswith("nextafter"):
        return np.nextafter(*operands)
    if re.fullmatch(r"\w+2(float|double)_rn", name):
        return first.astype(dtype)
    if count := _ON_BITS.get(name.removesuffix("ll")):
        return np.vectorize(count, [dtype])(
            first.view(f"u{first.itemsize}").astype(object), 8 * first.itemsize
        )
    to_integer = re.fullmatch(r"(?:float|double)2u?(?:int|ll)_(r.)", name)
    # The last letter may be that of a type.
    function = _ROUNDINGS[to_integer[1]] if to_integer else _FUNCTIONS.get(name)
    if function is None and name.endswith(("f", "d")):
        function = _FUNCTIONS.get(name[:-1])
    if function is None:
        raise NotImplementedError(f"{symbol}, which a Triton kernel calls, cannot run on a virtual GPU.")
    return (
        function(*(torch.from_numpy(np.array(each, np.float64)) for each in operands)).numpy().astype(dtype)
    )
