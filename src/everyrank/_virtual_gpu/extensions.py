"""Compiled extensions, such as torchvision's.

An operator with a CPU kernel runs that. One with only a CUDA kernel is refused by its name, before it can
launch. Kernels written in Python stay as they are, since they only call other operators.
"""

from __future__ import annotations

import functools
import re
import struct
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from everyrank._core.system.patching import wrap
from everyrank._virtual_gpu import native

# c10d's kernels for CUDA pass the call to a backend.
_TORCHS_OWN = ("aten", "prims", "c10d")
_COMPILED = re.compile(r"\.(cpp|cc|cxx|cu|cuh|h|hpp):")


def install() -> None:
    """Extensions load at any time, so an operator is looked at when Python first asks for it."""
    wrap(torch._C, "_jit_get_operation", _around_look_up)
    wrap(ExtensionFileLoader, "exec_module", _around_import)
    for space in torch.ops:
        if space not in _TORCHS_OWN:
            for packet in list(vars(getattr(torch.ops, space)).values()):
                if isinstance(packet, torch._ops.OpOverloadPacket):
                    _serve(packet._qualified_op_name, packet._overload_names)


def _around_look_up(plain: Any) -> Any:
    def get_operation(name: str) -> Any:
        operation, overloads = plain(name)
        _serve(name, overloads or ())
        return operation, overloads

    return get_operation


def _serve(name: str, overloads: list[str] | tuple[()]) -> None:
    if name.partition("::")[0] in _TORCHS_OWN:
        return
    for overload in overloads:
        table = torch._C._dispatch_dump(f"{name}.{overload}" if overload else name)
        kernels = dict(re.findall(r"^(CPU|CUDA): (\S+ \S+ \S+)", table, re.MULTILINE))
        if _COMPILED.search(kernels.get("CUDA") or kernels.get("CPU", "")):
            native.library().everyrank_serve_extension(name.encode(), overload.encode())


def _around_import(plain: Any) -> Any:
    """Some extensions launch kernels from plain functions, and never ask whether the launch failed.

    What they returned would be whatever the memory held before.
    """

    def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
        plain(loader, module)
        if _has_device_code(loader.path):
            for name, member in list(vars(module).items()):
                if isinstance(member, BuiltinFunctionType):
                    wrap(module, name, functools.partial(_refuse_gpu_tensors, f"{module.__name__}.{name}"))

    return exec_module


def _refuse_gpu_tensors(name: str, plain: Any) -> Any:
    def checked(*arguments: Any, **keywords: Any) -> Any:
        leaves = torch.utils._pytree.tree_leaves((arguments, keywords))
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves):
            raise NotImplementedError(
                f"{name}, of an extension with CUDA kernels, cannot run on a virtual GPU."
            )
        return plain(*arguments, **keywords)

    return checked


def _has_device_code(path: str) -> bool:
    """Looks for nvcc's section among the names of a 64-bit ELF file's sections."""
    with open(path, "rb") as file:
        headers, header_size, names_index = struct.unpack("=40xQ10xH2xH", file.read(64))
        file.seek(headers + names_index * header_size)
        start, size = struct.unpack("=24xQQ", file.read(40))
        file.seek(start)
        return bool(headers) and b".nv_fatbin" in file.read(size)
