"""Layouts that only go wrong at scale, tested on a laptop: `pytest examples/test_many_ranks.py`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

pytestmark = pytest.mark.ranks(engine="thread")


@pytest.mark.ranks(512)
def test_each_axis_of_a_mesh_sums_over_its_own_ranks(world):
    mesh = init_device_mesh("cpu", (8, 8, 8), mesh_dim_names=("pp", "dp", "tp"))
    for axis, stride in (("pp", 64), ("dp", 8), ("tp", 1)):
        total = torch.tensor(world.rank)
        dist.all_reduce(total, group=mesh.get_group(axis))
        first = world.rank - stride * mesh.get_local_rank(axis)
        assert total == sum(first + stride * step for step in range(8))


@pytest.mark.ranks(64)
def test_resharding_with_fewer_rows_than_ranks(world):
    """Most ranks hold an empty shard, which never happens on two."""
    mesh = init_device_mesh("cpu", (8, 8))
    whole = torch.arange(30.0).view(10, 3)
    sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(0)])
    assert torch.equal(sharded.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)


@pytest.mark.ranks(128)
def test_a_value_passes_down_a_pipeline(world):
    value = torch.zeros(1)
    if world.rank > 0:
        dist.recv(value, world.rank - 1)
    assert value == world.rank
    if world.rank < world.size - 1:
        dist.send(value + 1, world.rank + 1)
