"""DDP, FSDP2 and DTensor, each on 2 and on 4 ranks, checked against one process doing the same work."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

# Every test here runs twice. The same seed gives all ranks the same model and the same whole batch.
pytestmark = pytest.mark.ranks(2, 4, same_seed=True)


@pytest.fixture
def model(world):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(world.device)


@pytest.fixture
def batch(world):
    return torch.randn(16, 8, device=world.device)


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def test_all_reduce(world):
    value = torch.tensor([world.rank + 1.0], device=world.device)
    dist.all_reduce(value)
    assert value.item() == world.size * (world.size + 1) / 2


def test_ddp(world, model, batch):
    alone = train(copy.deepcopy(model), batch)
    train(DistributedDataParallel(model), batch.chunk(world.size)[world.rank])
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="needs a later torch's FSDP2")
def test_fsdp2(world, model, batch):
    alone = train(copy.deepcopy(model), batch)
    fully_shard(model, mesh=init_device_mesh(world.device.type, (world.size,)))
    train(model, batch.chunk(world.size)[world.rank])
    whole = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
    torch.testing.assert_close(whole, alone.state_dict())


def test_dtensor(world, batch):
    mesh = init_device_mesh(world.device.type, (world.size,))
    weight = torch.randn(8, 4, device=world.device)
    product = distribute_tensor(batch, mesh, [Shard(1)]) @ distribute_tensor(weight, mesh, [Shard(0)])
    torch.testing.assert_close(product.redistribute(mesh, [Replicate()]).to_local(), batch @ weight)
