"""Whether operators give the same shapes on meta and fake tensors as on real ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from everyrank._core.compat.torch_modes import (
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    has_no_fake_result,
    tree_leaves,
    tree_map_only,
)

# torch's plain operators are torch's to test, and the in-place collectives return what they are given.
_TRUSTED = ("aten", "prim", "prims", "profiler", "c10d", "fsdp")
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class _Form:
    shape: tuple[int | None, ...]
    """None where the size depends on the data."""
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Form:
        shape = tuple(n if isinstance(n, int) else None for n in tensor.shape)
        is_strided = tensor.layout is torch.strided and None not in shape
        return cls(shape, tensor.dtype, tensor.device, tensor.stride() if is_strided else None)

    def empty(self, device: str | None) -> torch.Tensor:
        """A kernel may check its inputs' strides."""
        shape: Any = self.shape
        if self.strides is None:
            return torch.empty(shape, dtype=self.dtype, device=device or self.device)
        return torch.empty_strided(shape, self.strides, dtype=self.dtype, device=device or self.device)

    def fits(self, real: _Form) -> bool:
        return (self.dtype, len(self.shape)) == (real.dtype, len(real.shape)) and all(
            size in (None, actual) for size, actual in zip(self.shape, real.shape, strict=True)
        )

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def _forms(value: object) -> list[_Form]:
    return [_Form.of(item) for item in tree_leaves(value) if isinstance(item, torch.Tensor)]


def _listed(forms: list[_Form]) -> str:
    return ", ".join(map(str, forms)) or "nothing"


class OperatorLog(TorchDispatchMode):
    """Notes the functional collectives and custom operators that run under it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen: dict[str, tuple[Any, Any, list[_Form]]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        ordinary = isinstance(op, OpOverload)
        if ordinary and any(hasattr(kind, "__tensor_flatten__") for kind in types):
            # A DTensor then turns the call into plain ones, which come back here.
            return NotImplemented
        if not ordinary or op.namespace in _TRUSTED:
            return op(*args, **kwargs)
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        real = bool(tensors) and all(type(tensor) in _PLAIN and not tensor.is_meta for tensor in tensors)
        given = tree_map_only(torch.Tensor, _Form.of, (args, kwargs))
        result = op(*args, **kwargs)
        if real:
            self._seen[f"{op}{given}{_forms(result)}"] = op, given, _forms(result)
        return result

    def mismatches(self) -> Iterator[str]:
        for op, given, real in self._seen.values():
            inputs = _listed([item for item in tree_leaves(given) if isinstance(item, _Form)])
            fake = FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)
            for name, mode, device in (("fake", fake, None), ("meta", nullcontext(), "meta")):
                try:
                    with mode:
                        args, kwargs = tree_map_only(_Form, partial(_Form.empty, device=device), given)
                        promised = _forms(op(*args, **kwargs))
                except Exception as error:
                    # The compiler says if it needs a kernel. One that has just run on fake tensors may
                    # refuse meta ones, which are on another device and cannot have a size that is unknown.
                    if name == "meta" or has_no_fake_result(error):
                        continue
                    effect = f"raises {error!r} on fake tensors and gives"
                else:
                    if len(promised) == len(real) and all(map(_Form.fits, promised, real)):
                        continue
                    effect = f"gives {_listed(promised)} on {name} tensors and"
                yield (
                    f"{op.name()} {effect} {_listed(real)} on real ones.\n"
                    f"Its inputs were {inputs}. Correct the {name} kernel: compilers trust it."
                )
