"""The products of a mixture of experts. From the H100 on, one kernel reads where each group ends.

An older card copies those ends to the host, and so waits, as torch's kernel for all devices does.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from everyrank._virtual_gpu import kernels
from everyrank._virtual_gpu.cuda_rules.table import without_data
from everyrank._virtual_gpu.operators import kernel


@kernel("_grouped_mm")
def _plain(left: Tensor, right: Tensor, ends: Tensor | None = None, *others: Any) -> Any:
    operator = torch.ops.aten._grouped_mm.default
    if _has_kernel(left) and left.dtype == right.dtype == torch.bfloat16:
        return _launch(operator, [left, right], ends, others)
    return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), left, right, ends, *others)


@kernel("_scaled_grouped_mm")
def _scaled(
    left: Tensor, right: Tensor, of_rows: Tensor, of_columns: Tensor, ends: Tensor | None = None, *others: Any
) -> Tensor:
    if not _has_kernel(left):
        raise RuntimeError(
            "torch._scaled_grouped_mm is only supported on CUDA devices with compute capability 9.0 or 10.0. "
            "Among virtual GPUs, those are the virtual_gpu_model h100 and h200."
        )
    return _launch(
        torch.ops.aten._scaled_grouped_mm.default, [left, right, of_rows, of_columns], ends, others
    )


def _has_kernel(tensor: Tensor) -> bool:
    return torch.cuda.get_device_capability(tensor.device) >= (9, 0)


def _launch(operator: Any, factors: list[Tensor], ends: Tensor | None, others: tuple[Any, ...]) -> Tensor:
    # torch's meta kernel knows the sizes, strides and scales that the card's takes.
    model = operator(*without_data([*factors, ends, *others]))
    output = factors[0].new_empty_strided(model.shape, model.stride(), dtype=model.dtype)
    reads = factors if ends is None else [*factors, ends]
    kernels.launch(operator.name(), _multiply, reads, [output])
    return output


def _multiply(left: Tensor, right: Tensor, *others: Tensor) -> None:
    """A matrix is cut at the ends, and a batch has one for each group. Past the last, none is written."""
    *scales, output = others
    cuts_left, cuts_right = left.dim() == 2, right.dim() == 2
    ends = scales.pop().tolist() if cuts_left or cuts_right else range(len(left))
    for group, part in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
        if cuts_left and cuts_right:
            factors, target = (left[:, part], right[part]), output[group]
            own = [scale.view(len(ends), -1)[group] for scale in scales]
        else:
            rows, columns = (part if is_cut else group for is_cut in (cuts_left, cuts_right))
            factors = left[rows], right[:, part] if cuts_right else right[group]
            target = output[:, part] if cuts_right else output[rows]
            own = [scale[at] for scale, at in zip(scales, (rows, columns), strict=False)]
        product = factors[0].float() @ factors[1].float()
        target.copy_(product * torch.outer(*own) if own else product)
