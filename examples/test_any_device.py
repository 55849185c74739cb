"""Tests that name no hardware.

pytest examples/test_any_device.py                        # the CPU and gloo
pytest examples/test_any_device.py --ranks-device cuda    # GPUs and NCCL
pytest examples/test_any_device.py --ranks-device sim     # examples/simulated_device
"""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.ranks(2)


@pytest.mark.ranks("all")
def test_each_rank_has_a_device_of_its_own(world):
    seen = [None] * world.size
    dist.all_gather_object(seen, torch.empty(1, device=world.device.type).device)
    assert seen[world.rank] == world.device
    assert len(set(seen)) == (1 if world.device.type == "cpu" else world.size)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(dtype, id=str(dtype).removeprefix("torch."), marks=pytest.mark.ranks_need(dtypes=dtype))
        for dtype in (torch.int64, torch.bfloat16, torch.float32)
    ],
)
def test_all_reduce(world, dtype):
    x = torch.tensor([1, world.rank], dtype=dtype, device=world.device)
    dist.all_reduce(x)
    assert x.tolist() == [world.size, sum(range(world.size))]


@pytest.mark.ranks_need(ops="batch_isend_irecv")
def test_ring(world):
    left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    mine = torch.full((3,), float(world.rank), device=world.device)
    theirs = torch.empty_like(mine)
    exchange = [dist.P2POp(dist.isend, mine, right), dist.P2POp(dist.irecv, theirs, left)]
    for work in dist.batch_isend_irecv(exchange):
        work.wait()
    assert theirs.tolist() == [left] * 3


@pytest.mark.ranks(same_seed=True)
def test_ddp_trains_like_one_process(world):
    alone = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    together = DistributedDataParallel(copy.deepcopy(alone).to(world.device))
    batch = torch.randn(4 * world.size, 4)

    for model, data in ((alone, batch), (together, batch.chunk(world.size)[world.rank].to(world.device))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(data).square().mean().backward()
            optimizer.step()

    torch.testing.assert_close(together.module.state_dict(), alone.state_dict(), check_device=False)


@pytest.mark.ranks_need(ops=["scatter", "all_gather_into_tensor"])
def test_sharded_matmul(world):
    mesh = init_device_mesh(world.device.type, (world.size,))
    whole = torch.arange(6.0 * world.size, device=world.device).reshape(-1, 3)
    sharded = distribute_tensor(whole, mesh, [Shard(0)])
    assert sharded.to_local().device == world.device
    torch.testing.assert_close((sharded @ sharded.T).full_tensor(), whole @ whole.T)
