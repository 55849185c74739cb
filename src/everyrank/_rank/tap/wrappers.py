"""Replaces torch's functions with ours, unseen by ``torch.compile``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from everyrank._core.compat import torch_dispatcher
from everyrank._core.system import patching

Function = Callable[..., Any]


def wrap(owner: Any, name: str, around: Callable[[Function], Function]) -> None:
    original = getattr(owner, name)
    wrapper = around(original)
    wrapper.__doc__ = original.__doc__
    wrapper.__wrapped__ = original  # type: ignore[attr-defined]
    torch_dispatcher.never_inline(wrapper)
    patching.replace(owner, name, wrapper)


def hide_from_compiler(module: ModuleType) -> None:
    for value in vars(module).values():
        if getattr(value, "__module__", None) == module.__name__:
            for function in vars(value).values() if isinstance(value, type) else [value]:
                if isinstance(function, FunctionType):
                    for code in _with_nested(function.__code__):
                        torch_dispatcher.never_compile(code)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
