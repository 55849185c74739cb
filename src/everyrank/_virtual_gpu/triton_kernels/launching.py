"""One launch: its arguments are checked as Triton's launcher checks them, and its programs run in turn."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.compiler.compiler import make_backend
from triton.runtime import interpreter
from triton.runtime.jit import TensorWrapper

from everyrank._core.system.patching import replace
from everyrank._virtual_gpu import kernels
from everyrank._virtual_gpu.triton_kernels import language
from everyrank._virtual_gpu.triton_kernels.builder import Builder
from everyrank._virtual_gpu.triton_kernels.footprint import Footprint

_LARGEST_GRID = (2**31 - 1, 65535, 65535)
lock = threading.Lock()
"""The interpreter's state is global, and each device has a thread for its backward passes."""

_builder = Builder()
_backend = functools.cache(make_backend)


def launch(kernel: Any, grid: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    name = f"the Triton kernel {kernel.__name__}"
    backend = _backend(triton.runtime.driver.active.get_current_target())
    options = backend.parse_options(dict(keywords))
    bound = kernel.signature.bind(*arguments, **{k: v for k, v in keywords.items() if k in kernel.arg_names})
    bound.apply_defaults()
    sizes = [int(size) for size in (*(grid(dict(bound.arguments)) if callable(grid) else grid), 1, 1)[:3]]
    if any(size > most for size, most in zip(sizes, _LARGEST_GRID, strict=True)):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument\nThe grid {sizes} of {name} is too large.")
    tensors = [tensor for label, value in bound.arguments.items() for tensor in _tensors(label, value)]
    _builder.codegen_fns["min_dot_size"] = backend.get_codegen_implementation(options)["min_dot_size"]
    with _interpreting():
        values = {each.name: _value(each, bound.arguments[each.name]) for each in kernel.params}

    def run(*on_host: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        with _interpreting():
            _builder.footprint = footprint = Footprint(name, on_host)
            _builder.set_grid_dim(*sizes)
            for z, y, x in itertools.product(*map(range, reversed(sizes))):
                _builder.set_grid_idx(x, y, z)
                language.interpretable(kernel)(**values)
            return footprint.views(writes=False), footprint.views(writes=True)

    kernels.launch_traced(name, run, tensors)


def _tensors(label: str, value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, tuple):
        for item in value:
            yield from _tensors(label, item)
    elif isinstance(value, TensorWrapper) or hasattr(value, "block_shape"):
        yield from _tensors(label, value.base)
    elif isinstance(value, torch.Tensor) and value.data_ptr():
        device = torch.device("cuda", torch.cuda.current_device())
        if value.device != device and not value.is_pinned():
            raise ValueError(
                f"Pointer argument ({label}) cannot be accessed from Triton (cpu tensor?)\n"
                f"It is on {value.device}, and a kernel runs on the current device, which is {device}."
            )
        yield value


def _value(parameter: Any, value: Any) -> Any:
    """The interpreter would leave a float a Python number, and ignore the parameter's annotation."""
    if parameter.is_constexpr:
        return value
    if isinstance(value, int | float) and parameter.annotation_type:
        return tl.full((), value, tl.str_to_ty(parameter.annotation_type, None))
    return tl.full((), value, tl.float32) if isinstance(value, float) else interpreter._implicit_cvt(value)


@contextmanager
def _interpreting() -> Iterator[None]:
    with (
        lock,
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        np.errstate(all="ignore"),
        ExitStack() as undo,
    ):
        semantic = type(interpreter.interpreter_semantic)(_builder)
        undo.callback(replace(interpreter, "interpreter_builder", _builder))
        undo.callback(replace(interpreter, "interpreter_semantic", semantic))
        language.patch(undo)
        yield
