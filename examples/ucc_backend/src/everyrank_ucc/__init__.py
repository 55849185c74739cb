"""The ``ucc`` backend of torch.distributed, for builds of torch that lack it."""

from __future__ import annotations

import os
from typing import Any

__all__ = ["register"]


def register() -> None:
    """Make ``init_process_group("ucc")`` work. Where torch has its own UCC backend, that one stays."""
    import torch.distributed as dist

    if not dist.is_ucc_available():
        dist.Backend.register_backend("ucc", _create, devices=["cpu"])


def _create(*arguments: Any) -> Any:
    # By default UCC divides before it sums, and then has no reduce-scatter with AVG, which FSDP uses.
    os.environ.setdefault("UCC_TL_UCP_REDUCE_AVG_PRE_OP", "n")
    # UCX reads its settings and installs its hooks as it is loaded, so only a process with a group loads it.
    from everyrank_ucc import _native

    return _native.create(*arguments)
