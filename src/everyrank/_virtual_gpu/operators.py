"""Operators that have no CPU kernel, written with those that do.

They get device tensors, so what they read and write is checked like any other work.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from everyrank._core.compat.torch_dispatcher import never_compile
from everyrank._virtual_gpu import memory_counts

Function = TypeVar("Function", bound=Callable[..., Any])

_kernels: list[tuple[str, str, Callable[..., Any]]] = []


def install() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Each replaces the kernel that refuses.
        for name, key, function in _kernels:
            if torch._C._dispatch_has_kernel(f"aten::{name}"):
                never_compile(function.__code__)
                _library().impl(name, function, key)


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")


def kernel(*names: str, differentiable: bool = False) -> Callable[[Function], Function]:
    """Autograd goes through a differentiable kernel, which therefore needs no backward operator."""

    def add(function: Function) -> Function:
        keys = ("CUDA", "AutogradCUDA") if differentiable else ("CUDA",)
        _kernels.extend((name, key, function) for name in names for key in keys)
        return function

    return add


# SyncBatchNorm. Statistics are kept in float32 at least.


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.dim() - 2))


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).rsqrt().masked_fill(variance + eps == 0, 0)


@kernel("batch_norm_stats")
def _statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(input), _other_dims(input), correction=0)
    return mean, _inverse_deviation(variance, eps)


@kernel("batch_norm_gather_stats_with_counts", "batch_norm_gather_stats")
def _gather_statistics(
    input: Tensor,
    means: Tensor,
    inverses: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    if isinstance(counts, int):
        counts = means.new_full(means.shape[:1], counts)
    counts = counts.to(means.dtype).unsqueeze(1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((inverses.pow(-2) - eps + (means - mean).square()) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.data.copy_((1 - momentum) * running + momentum * value)
    return mean, _inverse_deviation(squares / total, eps)


@kernel("batch_norm_elemt")
def _normalise(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse: Tensor, eps: float
) -> Tensor:
    scale = inverse if weight is None else inverse * weight
    result = (input - _by_channel(mean, input)) * _by_channel(scale, input)
    return (result if bias is None else result + _by_channel(bias, input)).to(input.dtype)


@kernel("batch_norm_backward_reduce")
def _reduce_gradients(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
) -> tuple[Tensor | None, ...]:
    plain = _wide(gradient).sum(_other_dims(input))
    centred = (gradient * (input - _by_channel(mean, input))).sum(_other_dims(input))
    dtype = (mean if weight is None else weight).dtype
    return (
        plain if for_input else None,
        centred if for_input else None,
        (centred * inverse).to(dtype) if for_weight else None,
        plain.to(dtype, copy=True) if for_bias else None,
    )


@kernel("batch_norm_backward_elemt")
def _input_gradient(
    gradient: Tensor,
    input: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _by_channel(inverse.square() * centred / total, input)
    result = gradient - _by_channel(plain / total, input) - (input - _by_channel(mean, input)) * slope
    return (result * _by_channel(inverse if weight is None else inverse * weight, input)).to(input.dtype)


# Recurrent cells. The last result of each is a workspace for a backward operator that is never called.


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@kernel("_thnn_fused_lstm_cell", differentiable=True)
def _lstm_cell(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(inputs, bias) + _biased(hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@kernel("_thnn_fused_gru_cell", differentiable=True)
def _gru_cell(
    inputs: Tensor,
    hidden: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    new, old = _biased(inputs, bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return candidate + keep * (state - candidate), keep


# RMSNorm. Written out by autograd, it would keep several tensors in float32 that a card does not.


@kernel("_fused_rms_norm")
@memory_counts.as_one_kernel
def _rms_norm(
    input: Tensor, shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    if not input.is_floating_point():
        raise NotImplementedError(f"rms_norm is not implemented for {input.dtype}")
    wide = _wide(input)
    squares = wide.square().mean(list(range(-len(shape), 0)), keepdim=True)
    inverse = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * inverse if weight is None else wide * inverse * weight).to(input.dtype), inverse


@kernel("_fused_rms_norm_backward")
@memory_counts.as_one_kernel
def _rms_norm_backward(
    gradient: Tensor,
    input: Tensor,
    shape: list[int],
    inverse: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normal, scaled = input * inverse, _wide(gradient) if weight is None else _wide(gradient) * weight
    along = (scaled * normal).mean(list(range(-len(shape), 0)), keepdim=True)
    return (
        ((scaled - normal * along) * inverse).to(input.dtype) if wanted[0] else None,
        (gradient * normal).sum_to_size(shape).to(weight.dtype) if wanted[1] and weight is not None else None,
    )


# Products with an out_dtype.


def _product_as(
    product: Callable[..., Tensor], *arguments: Any, out: Tensor | None = None, **factors: Any
) -> Tensor:
    *addend, left, right, dtype = arguments
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if dtype not in (left.dtype, _wide(left[:0]).dtype):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    if any(each.dtype not in (dtype, left.dtype) for each in addend):
        raise RuntimeError("self dtype must match either out_dtype or mat1 dtype")
    if out is not None and out.dtype != dtype:
        raise RuntimeError("out_dtype must be the same as the dtype of the provided out tensor")
    with memory_counts.uncounted():
        result = product(*(each.to(dtype) for each in arguments[:-1]), **factors)
    return result.clone() if out is None else out.resize_(result.shape).copy_(result)


def _serve_product(name: str) -> None:
    @kernel(f"{name}.dtype", f"{name}.dtype_out")
    def product(*arguments: Any, **keywords: Any) -> Tensor:
        return _product_as(getattr(torch, name), *arguments, **keywords)


for _name in ("mm", "bmm", "addmm", "baddbmm"):
    _serve_product(_name)


# Others.


def _serve_layout_of_nested(name: str) -> None:
    """Autograd asks for this where a refusal would abort the process. The next operator refuses."""

    def ask(tensor: Tensor) -> Any:
        on_host = torch.DispatchKeySet(torch.DispatchKey.NestedTensorCPU)
        return getattr(torch.ops.aten, name).default.redispatch(on_host, tensor)

    _kernels.append((name, "NestedTensorCUDA", ask))


for _name in ("size", "strides", "storage_offsets"):
    _serve_layout_of_nested(f"_nested_tensor_{_name}")


@kernel(
    "_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor", "_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor"
)
def _no(*arguments: object) -> bool:
    return False


@kernel("trace")
def _trace(matrix: Tensor) -> Tensor:
    if matrix.dim() != 2:
        raise RuntimeError("expected a matrix")
    return matrix.diagonal().sum()


@kernel("_fused_dropout")
def _fused_dropout(
    input: Tensor, keep: float, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(input, dtype=torch.uint8).bernoulli_(keep, generator=generator)
    return _masked_scale(input, mask, 1 / keep), mask


@kernel("_masked_scale")
def _masked_scale(input: Tensor, mask: Tensor, scale: float) -> Tensor:
    return input * mask * scale
