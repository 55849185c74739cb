"""Compiled ``flex_attention`` is one kernel on a card. Here it runs unfused, and only its results count."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from everyrank._virtual_gpu import memory_counts

_UNFUSED = "EVERYRANK_UNFUSED"


def install(module: Any) -> None:
    cuda = torch._C.DispatchKey.CUDA

    @module.flex_attention.py_impl(cuda)  # type: ignore[untyped-decorator]
    def forward(*arguments: Any) -> Any:
        options = arguments[6]
        if _is_uncompiled():
            # The backward operator gets the same options.
            options[_UNFUSED] = True
        return _run(module.sdpa_dense, arguments, options)

    @module.flex_attention_backward.py_impl(cuda)  # type: ignore[untyped-decorator]
    def backward(*arguments: Any) -> Any:
        return _run(module.sdpa_dense_backward, arguments, arguments[11])


def _is_uncompiled() -> bool:
    """Called so, a card holds all the scores too. A compiled graph leaves no frame of the function."""
    code = sys.modules["torch.nn.attention.flex_attention"].flex_attention.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe()))


def _run(unfused: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if _UNFUSED in options:
        return unfused(*arguments)
    with _NumbersOn(arguments[0].device):
        return memory_counts.as_one_kernel(unfused)(*arguments)


class _NumbersOn(TorchFunctionMode):
    """The unfused code copies its constants from the host. The kernel does not, and so it never waits."""

    def __init__(self, device: torch.device):
        self._device = device

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is torch.tensor and isinstance(arguments[0], int | float):
            return torch.full((), arguments[0], dtype=keywords.get("dtype"), device=self._device)
        return function(*arguments, **keywords)
