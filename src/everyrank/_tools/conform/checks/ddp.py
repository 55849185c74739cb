"""DistributedDataParallel, against one process that sees the batches of all ranks."""

from __future__ import annotations

import zlib
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from everyrank._tools.conform.checks.running_case import RunningCase

_OPTIONS: dict[str, dict[str, Any]] = {
    "buckets": {"bucket_cap_mb": 1e-5},
    "bucket-views": {"gradient_as_bucket_view": True},
    "static-graph": {"static_graph": True},
    "unused": {"find_unused_parameters": True},
}
# DDP rebuilds its buckets after the first step, and a static graph changes course after the second.
_STEPS = 3


def _numbers(t: RunningCase, name: str, *shape: int, below: int = 4) -> Tensor:
    """Small, whole and positive, so that gradients are exact even in float16, and nothing cancels."""
    source = torch.Generator().manual_seed(zlib.crc32(f"{t.topic} {name}".encode()))
    return torch.randint(1, below, shape, generator=source)


class _Model(nn.Module):
    scale: Tensor

    def __init__(self, t: RunningCase, name: str) -> None:
        super().__init__()
        self.sparse, self.unused = t.case.variant == "sparse", t.case.variant == "unused"
        self.table = nn.Parameter(_numbers(t, f"{name} table", 9, 3).float())
        self.weight = nn.Parameter(_numbers(t, f"{name} weight", 3, 2).float())
        self.bias = nn.Parameter(_numbers(t, f"{name} bias", 2).float())
        if self.unused:
            self.never = nn.Parameter(torch.ones(2))
        self.register_buffer("scale", _numbers(t, f"{name} scale", 2).float())
        if self.sparse:
            # DDP expects a sparse gradient only of such a module's weight.
            self.embedding = nn.Embedding(9, 3, sparse=True, _weight=self.table.detach().clone())

    def forward(self, rows: Tensor, rank: int) -> Tensor:
        hidden = self.table[rows]
        if self.sparse:
            # DDP divides a sparse gradient in place. Without the product, the table's would share its memory.
            hidden = hidden + self.embedding(rows) * 2
        output = hidden @ self.weight
        if not self.unused or rank == 0:
            output = output + self.bias
        return (output * self.scale).sum()


def _own_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Goes on from a future with a second collective, as hooks that compress gradients do."""
    buffer = bucket.buffer()
    parts = [torch.empty_like(buffer) for _ in range(group.size())]
    gathered = dist.all_gather(parts, buffer, group, async_op=True).get_future()

    def average(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()
        return torch.stack(parts).sum(0) / len(parts)

    future: torch.futures.Future[Tensor] = gathered.then(average)
    return future


# DDP checks a hook's annotations, and takes them for objects, not for text.
_own_hook.__annotations__ = {}
_HOOKS: dict[str, Any] = {
    "allreduce-hook": default_hooks.allreduce_hook,
    "fp16-hook": default_hooks.fp16_compress_hook,
    "own-hook": _own_hook,
}


def _wrap(t: RunningCase, name: str) -> DistributedDataParallel:
    """Every rank starts from other weights, which DDP must replace with those of rank 0."""
    model = _Model(t, f"{name} {t.rank}").to(t.context.device)
    wrapped = DistributedDataParallel(model, process_group=t.group, **_OPTIONS.get(t.case.variant, {}))
    if t.case.variant in _HOOKS:
        wrapped.register_comm_hook(t.group, _HOOKS[t.case.variant])
    return wrapped


def _through_checkpoint(t: RunningCase, wrapped: DistributedDataParallel) -> DistributedDataParallel:
    path = t.context.folder / f"{zlib.crc32(t.topic.encode())}.pt"
    if t.rank == 0:
        torch.save({name: value.cpu() for name, value in wrapped.state_dict().items()}, path)
    dist.barrier(t.group)
    loaded = _wrap(t, "other")
    loaded.load_state_dict(torch.load(path, weights_only=True))
    return loaded


def ddp(t: RunningCase) -> None:
    variant = t.case.variant
    wrapped, alone = _wrap(t, "first"), _Model(t, "first 0").double()
    # Checks wait until the end: a rank that left early would leave its peers in a collective.
    for step in range(_STEPS):
        if variant == "checkpoint" and step == 1:
            wrapped = _through_checkpoint(t, wrapped)
        if variant == "buffers":
            wrapped.module.scale += 1 + t.rank
            alone.scale += 1
        wrapped.zero_grad()
        alone.zero_grad()
        for syncs in (False, False, True) if variant == "no-sync" else (True,):
            batches = _numbers(t, f"batch {step} {syncs}", t.size, 4, below=9)
            with nullcontext() if syncs else wrapped.no_sync():
                # Times the size, so that DDP's division leaves whole numbers.
                (wrapped(batches[t.rank].to(t.context.device), t.rank) * t.size).backward()
            for rank, batch in enumerate(batches):
                alone(batch, rank).backward()
        for (name, actual), expected in zip(
            wrapped.module.named_parameters(), alone.parameters(), strict=True
        ):
            _expect(t, actual.grad, expected.grad, f"in step {step}, the gradient of {name}")


def _expect(t: RunningCase, actual: Tensor | None, expected: Tensor | None, what: str) -> None:
    if actual is None and expected is None:
        return
    got = None if actual is None else actual.to("cpu", copy=True)
    wanted = torch.zeros(0, dtype=torch.float64) if expected is None else expected.to_dense().clone()
    t.later(lambda: t.compare(got, wanted, what, averaged=True))
