"""The interpreter's operations, with what it lacks: narrow floats, libdevice, and a watch on memory."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from everyrank._virtual_gpu.triton_kernels import libdevice
from everyrank._virtual_gpu.triton_kernels.footprint import Footprint
from everyrank._virtual_gpu.triton_kernels.narrow_floats import is_narrow, narrowed, widened


def _in_float32(operation: Callable[..., Any]) -> Callable[..., Any]:
    """For an operation whose result has the type of its last operand, unless it is a comparison."""

    @functools.wraps(operation)
    def compute(builder: Any, *arguments: Any) -> Any:
        *_, last = handles = [each for each in arguments if isinstance(each, TensorHandle)]
        if not any(is_narrow(handle.dtype) for handle in handles):
            return operation(builder, *arguments)
        result = operation(builder, *map(widened, handles), *arguments[len(handles) :])
        is_float = result.data.dtype.kind == "f"
        return narrowed(result, last.dtype) if is_float and is_narrow(last.dtype) else result

    return compute


class Builder(InterpreterBuilder):  # type: ignore[misc]
    footprint: Footprint

    unary_op = _in_float32(InterpreterBuilder.unary_op)
    binary_op = _in_float32(InterpreterBuilder.binary_op)
    ternary_op = _in_float32(InterpreterBuilder.ternary_op)
    create_fma = _in_float32(InterpreterBuilder.create_fma)
    create_dot = _in_float32(InterpreterBuilder.create_dot)

    def cast_impl(self, src: Any, dst_type: Any) -> Any:
        wide = widened(src)
        return narrowed(wide, dst_type) if is_narrow(dst_type) else super().cast_impl(wide, dst_type)

    def create_fp_to_fp(self, src: Any, dst_type: Any, rounding_mode: Any) -> Any:
        if rounding_mode != ir.ROUNDING_MODE.RTZ and (is_narrow(src.dtype) or is_narrow(dst_type)):
            return self.cast_impl(src, dst_type)
        return super().create_fp_to_fp(src, dst_type, rounding_mode)

    def get_bf16(self, value: float) -> Any:
        return narrowed(self.get_fp32(value), self.get_bf16_ty())

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: list[Any], returns: Any, is_pure: bool
    ) -> Any:
        wanted = self.get_null_value(returns.scalar).data.dtype
        return TensorHandle(libdevice.call(symbol, [each.data for each in operands], wanted), returns.scalar)

    def create_inline_asm(self, assembly: str, *others: Any) -> Any:
        raise NotImplementedError(
            f"The inline assembly of {self.footprint.name} cannot run on a virtual GPU."
        )

    def create_int_to_ptr(self, src: Any, dst_type: Any) -> Any:
        self.footprint.makes_pointers = True
        return self.create_bitcast(src, dst_type)

    def create_masked_load(self, ptrs: Any, mask: Any, *others: Any, **keywords: Any) -> Any:
        safe = TensorHandle(self._touch(ptrs, mask.data, writes=False), ptrs.dtype)
        return super().create_masked_load(safe, mask, *others, **keywords)

    def create_masked_store(self, ptrs: Any, value: Any, mask: Any, *others: Any) -> Any:
        self._touch(ptrs, mask.data, writes=True)
        return super().create_masked_store(ptrs, value, mask, *others)

    def create_atomic_cas(self, ptr: Any, *others: Any) -> Any:
        self._touch(ptr, True, writes=True)
        return super().create_atomic_cas(ptr, *others)

    def create_atomic_rmw(self, operation: Any, ptr: Any, value: Any, mask: Any, *others: Any) -> Any:
        self._touch(ptr, mask.data, writes=True)
        if not is_narrow(value.dtype):
            return super().create_atomic_rmw(operation, ptr, value, mask, *others)
        # Addition is the only one for bfloat16. Lanes may share an address, so they take turns.
        before = np.zeros_like(value.data)
        for lane in zip(*np.nonzero(np.broadcast_to(mask.data, before.shape)), strict=True):
            cell = ctypes.c_uint16.from_address(int(ptr.data[lane]))
            before[lane] = cell.value
            terms = (TensorHandle(bits[lane].reshape(1), value.dtype) for bits in (before, value.data))
            cell.value = self.create_fadd(*terms).data.item()
        return TensorHandle(before, value.dtype)

    def _touch(self, pointers: Any, mask: Any, writes: bool) -> Any:
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        return self.footprint.touch(pointers.data, np.broadcast_to(mask, pointers.data.shape), size, writes)
