"""What the suite assumes of torch's private parts. A broken assumption would pass for a backend's refusal."""

import pytest
import torch
import torch.distributed as dist

from everyrank._core.compat import torch_groups


@pytest.mark.ranks(2, device="cpu", backend="gloo")
def test_functional_collectives_and_coalescing(world):
    own = torch.tensor([world.rank + 1.0])
    total = torch_groups.functional_collective("all_reduce", own, "sum", world.group).wait()
    assert (own.item(), total.item()) == (world.rank + 1, 3)

    with torch_groups.coalescing(world.group, async_op=True) as calls:
        dist.all_reduce(own, group=world.group)
        assert own.item() == world.rank + 1
    calls.wait()
    assert own.item() == 3
