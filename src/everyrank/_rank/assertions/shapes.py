"""Whether operators give the same shapes on meta and fake tensors as on real ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from everyrank._core.compat.torch_modes import (
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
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

    @classmethod
    def of(cls, tensor: torch.Tensor) -> _Form:
        return cls(
            tuple(n if isinstance(n, int) else None for n in tensor.shape), tensor.dtype, tensor.device
        )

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
            for name, mode, device in _abstractions():
                try:
                    with mode:
                        args, kwargs = tree_map_only(_Form, device, given)
                        promised = _forms(op(*args, **kwargs))
                except Exception:
                    # No kernel, or a shape that depends on the data. The compiler says if it needs one.
                    continue
                if len(promised) != len(real) or not all(map(_Form.fits, promised, real)):
                    inputs = [item for item in tree_leaves(given) if isinstance(item, _Form)]
                    yield (
                        f"{op.name()} gives {_listed(promised)} on {name} tensors "
                        f"and {_listed(real)} on real ones.\n"
                        f"Its inputs were {_listed(inputs)}. Correct the {name} kernel: compilers trust it."
                    )


def _abstractions() -> list[tuple[str, AbstractContextManager[Any], Callable[[Any], torch.Tensor]]]:
    return [
        (
            "fake",
            FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False),
            lambda form: torch.empty(form.shape, dtype=form.dtype, device=form.device),
        ),
        ("meta", nullcontext(), lambda form: torch.empty(form.shape, dtype=form.dtype, device="meta")),
    ]
