"""Where CUDA's kernels take or give something else than the CPU's.

``dtypes.json`` comes from torch's OpInfo table, by ``scripts/cuda_dtypes.py``. The rest is what the
records of an H200 show, and ``tests/virtual_gpu/test_records.py`` holds us to them.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import alert_not_deterministic

from everyrank._virtual_gpu.cuda_rules.twins import ON_DEVICE, USE_BLAS, Call, checks, computes

_HALVES = (torch.float16, torch.bfloat16)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def install() -> None:
    table = json.loads(Path(__file__).with_name("dtypes.json").read_text())
    # OpInfo has no entry that reaches these.
    table["lacks"]["_amp_foreach_non_finite_check_and_unscale"] = "bfloat16"
    table["adds"] |= {"_fft_r2c": "float16", "_upsample_bicubic2d_aa": "float16 bfloat16"}
    for name, dtypes in table["lacks"].items():
        checks(name, dtypes=_named(dtypes))(_refuse_dtype)
    for name, dtypes in table["adds"].items():
        computes(name, f"{name.removesuffix('_forward')}_backward", dtypes=_named(dtypes))(_in_wider_dtype)
    USE_BLAS.update(
        ("mm", "bmm", "addmm", "addbmm", "baddbmm", "addmv", "dot", "vdot", "_addmm_activation", "_scaled_mm")
    )
    ON_DEVICE.update(
        addcdiv=("tensor2",), addcmul=("tensor1",), lerp=("end",), masked_fill=("mask",), mse_loss=("target",)
    )


def _named(dtypes: str) -> list[torch.dtype]:
    return [getattr(torch, name) for name in dtypes.split()]


def _spelled(tensor: Tensor) -> str:
    """Its dtype, as torch's errors name it."""
    return str(tensor.type()).rpartition(".")[2].removesuffix("Tensor")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# Dtypes


def _refuse_dtype(call: Call) -> None:
    if call.first.numel():
        raise NotImplementedError(f"\"{call.name}_cuda\" not implemented for '{_spelled(call.first)}'")


def _in_wider_dtype(call: Call, final: Callable[[int, Tensor], torch.dtype] | None = None) -> Any:
    """`final` gives each new result's dtype, by its index. Without it, that is the arguments'."""
    narrow = call.first.dtype
    if narrow.is_floating_point or narrow.is_complex:
        wider = {
            torch.float16: torch.float32,
            torch.bfloat16: torch.float32,
            torch.complex32: torch.complex64,
        }
        narrower = {torch.float32: narrow.to_real(), torch.complex64: torch.complex32}
    else:
        wider = {narrow: torch.uint8 if narrow == torch.bool else torch.float64}
        narrower = {wider[narrow]: narrow}
    changes: dict[str, Any] = {}
    for name, value in call.arguments.items():
        dtype = value.dtype if isinstance(value, Tensor) else value
        if isinstance(dtype, torch.dtype) and dtype in wider:
            changes[name] = value.to(wider[dtype]) if isinstance(value, Tensor) else wider[dtype]
        elif isinstance(dtype, torch.dtype) and dtype in narrower and (value is dtype or value.dim()):
            narrower = {}
    given = call.run(**changes)
    originals = {}
    for formal in call.operator._schema.arguments:
        # Batch norm's schemas do not admit that it writes its statistics.
        written = formal.name.startswith("running_") or (formal.alias_info and formal.alias_info.is_write)
        if written and call[formal.name] is not None:
            own = call[formal.name]
            wide = changes.get(formal.name, own)
            originals[id(wide)] = (own if own.shape == wide.shape else own.resize_(wide.shape)).copy_(wide)

    def narrowed(index: int, result: Tensor | None) -> Tensor | None:
        if result is None or id(result) in originals:
            return originals.get(id(result))
        return result.to(final(index, result) if final else narrower.get(result.dtype, result.dtype))

    return narrowed(0, given) if isinstance(given, Tensor) else tuple(map(narrowed, range(len(given)), given))


@computes("native_layer_norm", "native_batch_norm", dtypes=_HALVES)
@computes("_native_batch_norm_legit", "_batch_norm_with_update", dtypes=_HALVES)
def _save_statistics_in_float32(call: Call) -> Any:
    return _in_wider_dtype(call, lambda index, result: result.dtype if index else call.first.dtype)


@computes("native_layer_norm_backward", "native_batch_norm_backward", "batch_norm_backward", dtypes=_HALVES)
def _use_statistics_in_float32(call: Call) -> Any:
    weight = call["input"] if call["weight"] is None else call["weight"]
    return _in_wider_dtype(call, lambda index, result: (weight if index else call["input"]).dtype)


@checks("native_layer_norm", "native_group_norm", dtypes=_HALVES)
def _refuse_mixed_dtypes(call: Call) -> None:
    for each in (call["weight"], call["bias"]):
        if each is not None and each.dtype != call.first.dtype:
            raise RuntimeError(f"expected scalar type {_spelled(call.first)} but found {_spelled(each)}")


@checks("_fft_r2c", "_fft_c2r", "_fft_c2c", dtypes=[torch.float16, torch.complex32])
def _transform_only_powers_of_two(call: Call) -> None:
    sizes = [call.first.size(dim) for dim in call["dim"]]
    sizes[-1:] = [call["last_dim_size"]] if call["last_dim_size"] else sizes[-1:]
    _require(
        all(size.bit_count() == 1 for size in sizes),
        "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, "
        f"but got a signal size of {sizes}",
    )


@computes("floor_divide", "remainder", "fmod", "div", dtypes=_INTEGERS)
def _divide_by_zero_without_raising(call: Call) -> Any:
    """A card gives a number that means nothing."""
    divisor, whole = call["other"], call.name != "div" or call["rounding_mode"]
    if not (whole and isinstance(divisor, Tensor) and divisor.dtype in _INTEGERS) or divisor.all():
        return call.run()
    zeros = divisor == 0
    result = call.run(other=divisor.masked_fill(zeros, 1))
    return result.masked_fill_(zeros, torch.iinfo(result.dtype).max) if result.dtype in _INTEGERS else result


# CUDA looks at the dtype only if there is a kernel to launch.


@computes("tril_indices", "triu_indices")
def _indices_of_an_empty_triangle(call: Call) -> Any:
    indices = call.run(dtype=torch.int64)
    return call.run() if indices.numel() else indices.to(call["dtype"] or torch.int64)


@computes("_logcumsumexp", dtypes=_INTEGERS)
def _sum_of_one_number(call: Call) -> Any:
    return call.run() if call.first.dim() or call.has_out else call.first.clone()


@computes("_pdist_backward", dtypes=_HALVES)
def _gradient_of_no_distances(call: Call) -> Any:
    return call.run() if call["grad"].numel() else torch.zeros_like(call["self"])


# Products


@checks("_int_mm")
def _check_integer_product(call: Call) -> None:
    (rows, inner), columns = call["self"].shape, call["mat2"].size(1)
    _require(rows > 16, f"self.size(0) needs to be greater than 16, but got {rows}")
    for name, size in (("self", inner), ("mat2", columns)):
        _require(
            size and not size % 8, f"{name}.size(1) needs to be a positive multiple of 8, but got {size}"
        )


@checks("_scaled_mm", "_scaled_mm_v2")
def _check_float8_product(call: Call) -> None:
    _require(
        torch.cuda.get_device_capability(call.first.device) >= (8, 9),
        "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9. "
        "Among virtual GPUs, those are the virtual_gpu_model h100 and h200.",
    )
    _require(
        not call["self"].dtype == call["mat2"].dtype == torch.float8_e5m2,
        "Multiplication of two Float8_e5m2 matrices is not supported",
    )
    # torch's meta kernel knows the sizes, strides and scales that cuBLAS takes.
    call.run(**without_data(call.arguments))


def without_data(arguments: Any) -> Any:
    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    return torch.utils._pytree.tree_map_only(Tensor, on_meta, arguments)


@computes("_scaled_mm")
def _float8_product(call: Call) -> Tensor:
    """The CPU's kernel has one scale for a tensor, where CUDA's has them for rows and blocks too."""

    def scaled(matrix: Tensor, scale: Tensor) -> Tensor:
        scale = torch.atleast_2d(scale)
        for dim in (0, 1):
            if scale.size(dim) not in (1, matrix.size(dim)):
                scale = scale.repeat_interleave(128, dim).narrow(dim, 0, matrix.size(dim))
        return matrix.float() * scale

    result = scaled(call["self"], call["scale_a"]) @ scaled(call["mat2"], call["scale_b"])
    result = result if call["bias"] is None else result + call["bias"]
    if call.has_out:
        return torch.Tensor.copy_(call["out"].resize_(result.shape), result)
    return result.to(call["out_dtype"] or call["self"].dtype)


@checks("_fused_adam", "_fused_adamw", "_fused_sgd")
def _check_fused_optimizer(call: Call) -> None:
    names = ("self", "grads", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs", "momentum_buffer_list")
    for weight, *others in zip(*filter(None, map(call.arguments.get, names)), strict=True):
        for other in others:
            strides = zip(weight.shape, weight.stride(), other.stride(), strict=False)
            _require(
                weight.stride() == other.stride() or all(size < 2 or a == b for size, a, b in strides),
                "params, grads and the optimizer's state must have same dtype, device, and layout",
            )
    _require(
        all(step.is_cuda for step in call["state_steps"] or ()),
        "Expected all tensors to be on the same device, but got state_steps is on cpu",
    )


# Layouts


_CONTIGUOUS_RESULT = {"_linalg_svd": 2, "linalg_eig": 1}


@computes("roll", "reflection_pad2d", "reflection_pad3d", "replication_pad2d", "replication_pad3d")
@computes("convolution", dtypes=[torch.float64])
def _contiguous(call: Call) -> Any:
    result = call.run()
    return result if call.has_out else result.contiguous()


@computes(*_CONTIGUOUS_RESULT)
def _vectors_by_row(call: Call) -> Any:
    results, which = list(call.run()), _CONTIGUOUS_RESULT[call.name]
    if not call.has_out:
        results[which] = results[which].contiguous()
    return tuple(results)


@computes("log_sigmoid_forward")
def _laid_out_like_the_input(call: Call) -> Any:
    result, buffer = call.run()
    return result if call.has_out else torch.empty_like(call.first).copy_(result), buffer


# Kernels that add in an order of chance, and when they do

_NOT_DETERMINISTIC: dict[str, Callable[[Call], object]] = {
    **dict.fromkeys(
        (
            *(f"_adaptive_avg_pool{size}d_backward" for size in (2, 3)),
            *(f"fractional_max_pool{size}d_backward" for size in (2, 3)),
            *(f"grid_sampler_{size}d_backward" for size in (2, 3)),
            *(f"reflection_pad{size}d_backward" for size in (1, 3)),
            *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
            *(f"_upsample_{mode}2d_aa_backward" for mode in ("bilinear", "bicubic")),
            *(
                "adaptive_max_pool2d_backward",
                "avg_pool3d_backward",
                "_ctc_loss_backward",
                "index_reduce",
                "put",
            ),
        ),
        lambda call: True,
    ),
    "max_pool3d_with_indices_backward": lambda call: torch.__version__ < "2.12",
    "nll_loss2d_forward": lambda call: call["reduction"] != 0,
    "histc": lambda call: call.first.is_floating_point(),
    "bincount": lambda call: call["weights"] is not None,
    "median": lambda call: call["dim"] is not None,
    "nanmedian": lambda call: call["dim"] is not None,
    "scatter_reduce": lambda call: call["reduce"] == "prod",
    "_embedding_bag_dense_backward": lambda call: call["mode"] == 2,
}


@checks(*_NOT_DETERMINISTIC)
def _alert_not_deterministic(call: Call) -> None:
    if _NOT_DETERMINISTIC[call.name](call):
        alert_not_deterministic(f"{call.name.lstrip('_')}_cuda")
