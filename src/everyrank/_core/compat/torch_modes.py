"""Dispatch modes, fake tensors, and trees of values."""

from __future__ import annotations

from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from everyrank._core.compat.declarations import uses

__all__ = [
    "MODULE_WRAPPERS",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
]

MODULE_WRAPPERS = {
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
}
"""Classes that wrap a model, each with the attribute that holds the model."""

uses(
    "torch._ops.OpOverload",
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._pytree.tree_leaves",
    "torch.utils._pytree.tree_map_only",
    "torch._dynamo.eval_frame.OptimizedModule._orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.CheckpointWrapper._checkpoint_wrapped_module",
)
