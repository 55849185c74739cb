"""Collectives under `torch.compile`, with real inductor. The shapes repeat, so that few kernels are built."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import everyrank

pytestmark = pytest.mark.ranks(2)

# torch 2.13 renamed two of them.
all_gather = getattr(functional, "all_gather_single", functional.all_gather_tensor)
reduce_scatter = getattr(functional, "reduce_scatter_single", functional.reduce_scatter_tensor)

COLLECTIVES = {
    "all_reduce": lambda x, group: functional.all_reduce(x, "sum", group),
    "all_gather": lambda x, group: all_gather(x, 0, group),
    "reduce_scatter": lambda x, group: reduce_scatter(x, "sum", 0, group),
    "all_to_all": lambda x, group: functional.all_to_all_single(x, None, None, group),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_functional_collective(world, name):
    collective, group = COLLECTIVES[name], world.group

    compiled = everyrank.assert_compiles(
        lambda x: collective(x * 2, group), torch.randn(4, 4, device=world.device)
    )

    (code,) = compiled.code
    assert f"_c10d_functional.{name}" in code
    assert "wait_tensor" in code


def test_eager_code_on_both_sides(world):
    group = world.group
    region = torch.compile(lambda x: functional.all_reduce(x * 2, "sum", group), fullgraph=True)
    x = torch.full((4, 4), world.rank + 1.0, device=world.device)

    with everyrank.collectives() as calls:
        dist.broadcast(x, src=1)
        y = region(x)
        dist.all_reduce(y, dist.ReduceOp.MAX)

    assert [call.op for call in calls] == ["broadcast", "all_reduce", "all_reduce"]
    assert (y == 2 * 2 * world.size).all()


def test_a_stated_graph_break(world):
    def step(x):
        x = x * 2
        dist.barrier()
        return x * 2

    everyrank.assert_compiles(step, torch.randn(4, 4, device=world.device), graph_breaks=1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.linear(x) * 2


def layers(world):
    return nn.Sequential(Block(), Block()).to(world.device)


def test_ddp(world):
    model = DistributedDataParallel(layers(world))

    # DDP's own forward stays outside the graph.
    everyrank.assert_compiles(
        model, torch.randn(4, 4, device=world.device), gradients=True, graph_breaks=None
    )


@pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP2 does not run on the CPU"
)
def test_fsdp2(world):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(world.device.type, (world.size,))
    model = layers(world)
    for module in (*model, model):
        fully_shard(module, mesh=mesh)

    # So do FSDP's hooks, which gather each layer before its graph runs.
    everyrank.assert_compiles(
        model, torch.randn(4, 4, device=world.device), gradients=True, graph_breaks=None
    )
