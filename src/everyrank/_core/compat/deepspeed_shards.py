"""Where DeepSpeed's ZeRO keeps a parameter's values, and the float32 copy that its optimizer steps.

Its public functions for these gather from all ranks, which would add calls to the program.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from everyrank._core.compat.declarations import uses


def partition(parameter: Any) -> tuple[torch.Tensor, tuple[int, ...], int] | None:
    """Under ZeRO 3: this rank's elements, the whole's shape, and which element of it they begin with."""
    own = vars(parameter).get("ds_tensor")
    if own is None:
        return None
    first = own.ds_numel * dist.get_rank(parameter.ds_process_group)
    return own[: max(parameter.ds_numel - first, 0)], tuple(parameter.ds_shape), first


@uses("torch.nn.Parameter._z3_optimizer", "torch.nn.Parameter._hp_mapping", optional=True)
@uses("torch.Tensor._base")
def master(parameter: Any) -> tuple[torch.Tensor, int, range] | None:
    """The optimizer's flat tensor, a place in it, and which of this rank's elements it holds from there."""
    own = vars(parameter)
    if (optimizer := own.get("_z3_optimizer")) is not None and (held := partition(parameter)) is not None:
        if (position := optimizer.grad_position.get(optimizer.get_param_id(parameter))) is not None:
            return optimizer.fp32_partitioned_groups_flat[position[0]], position[1], range(len(held[0]))
    elif (mapping := own.get("_hp_mapping")) is not None:
        theirs, ours = mapping.hp_fragment_address, mapping.lp_fragment_address
        return mapping.hp_fragment._base, theirs.start, range(ours.start, ours.start + ours.numel)
    return None
