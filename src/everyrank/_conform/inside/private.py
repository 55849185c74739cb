from __future__ import annotations

from importlib import import_module
from typing import Any

import torch.distributed as dist


def functional_collective(name: str, *args: Any) -> Any:
    """Calls one of the collectives that return a new tensor."""
    return getattr(import_module("torch.distributed._functional_collectives"), name)(*args)


def coalescing(group: Any, async_op: bool) -> Any:
    """A context whose collectives are made as one when it ends. Its value has a `wait`."""
    return dist.distributed_c10d._coalescing_manager(group, async_ops=async_op)
