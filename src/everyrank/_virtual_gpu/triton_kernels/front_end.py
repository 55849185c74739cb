"""The first stage of Triton's compiler. It needs no GPU, and refuses much that the interpreter takes."""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
from torch.torch_version import TorchVersion
from triton._C.libtriton import ir
from triton.compiler.compiler import make_backend

from everyrank._virtual_gpu.triton_kernels import launching

_MOST_REGISTERS = 255


class CheckedKernel:
    """What a launch or ``warmup`` returns, in place of a compiled kernel."""

    n_spills = 0

    def __init__(self, source: Any, target: Any, options: dict[str, Any], **others: Any):
        self.name, self._source, self._target, self._options = source.name, source, target, options
        # Before 3.6 the interpreter changes the language for good, as TRITON_INTERPRET=1 does.
        if TorchVersion(triton.__version__) < "3.6" or triton.knobs.runtime.interpret:
            return
        backend, context = make_backend(target), ir.context()
        parsed = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        with launching.lock:
            # This finds the globals, which Triton then forbids to change.
            source.hash()
            functions = backend.get_codegen_implementation(parsed)
            source.make_ir(target, parsed, functions, backend.get_module_map(), context)

    @functools.cached_property
    def metadata(self) -> Any:
        """The later stages take seconds, so they run only for a program that asks."""
        with launching.lock:
            return triton.compile(self._source, self._target, self._options).metadata

    @property
    def n_regs(self) -> int:
        """The most that it could have. Only the driver would know."""
        card: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
        threads = card.warp_size * self._options["num_warps"]
        return int(min(_MOST_REGISTERS, card.regs_per_multiprocessor // threads))

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def __getitem__(self, grid: Any) -> Any:
        return lambda *arguments: launching.launch(self._source.fn, grid, arguments, {})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A virtual GPU interprets the Triton kernel {self.name}, which so has no {name}."
        )
