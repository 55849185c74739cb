"""Dispatch modes, fake tensors, and trees of values."""

from __future__ import annotations

from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from everyrank._core.compat.declarations import uses

__all__ = [
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "has_no_fake_result",
    "tree_leaves",
    "tree_map_only",
]

uses(
    "torch._ops.OpOverload",
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._pytree.tree_leaves",
    "torch.utils._pytree.tree_map_only",
)


@uses(
    "torch._subclasses.fake_tensor.DataDependentOutputException",
    "torch._subclasses.fake_tensor.DynamicOutputShapeException",
    "torch._subclasses.fake_tensor.UnsupportedOperatorException",
)
def has_no_fake_result(error: Exception) -> bool:
    """Whether this is how torch says that an operator has no fake kernel, or that it needs the data."""
    kinds = DataDependentOutputException, DynamicOutputShapeException, UnsupportedOperatorException
    return isinstance(error, kinds) or str(error).startswith("There was no fake impl registered")
