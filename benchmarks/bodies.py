"""The work that every harness in `speed.py` runs, in a rank whose group is ready."""

import torch
import torch.distributed as dist


def all_reduce():
    value = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(value)
    assert value.item() == dist.get_world_size() * (dist.get_world_size() + 1) / 2


def _step(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.randn(8, 32)).square().mean().backward()
    optimizer.step()


def _model():
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))


def ddp():
    _step(torch.nn.parallel.DistributedDataParallel(_model()))


def fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    _step(fully_shard(_model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),))))
