"""Programs that finish and give a wrong answer. Each is caught, and its corrected twin passes.

Run with `--runxfail` to read the reports.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import everyrank

needs_fsdp2 = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP2 does not run on the CPU"
)
caught = pytest.mark.xfail(raises=AssertionError, strict=True, reason="the bug is caught")
twins = pytest.mark.parametrize(
    "fixed", [pytest.param(False, marks=caught, id="wrong"), pytest.param(True, id="fixed")]
)


def shared_data(world, rows=8):
    """The same on every rank and at every size."""
    return torch.randn(rows, 4, generator=torch.Generator().manual_seed(0)).to(world.device)


def my_rows(world, data):
    return data.tensor_split(world.size)[world.rank]


def summed(tensor):
    tensor = tensor.clone()
    dist.all_reduce(tensor)
    return tensor


def contrastive_step(world, fixed):
    model = DistributedDataParallel(nn.Linear(4, 2).to(world.device))
    features = model(my_rows(world, shared_data(world)))
    gathered = [torch.empty_like(features) for _ in range(world.size)]
    dist.all_gather(gathered, features.detach())
    gathered[world.rank] = features
    everything = torch.cat(gathered)
    loss = (everything @ everything.T).logsumexp(1).mean()
    # Each rank has the gradient through its own rows only, and DDP averages what should be added.
    (loss * world.size if fixed else loss).backward()
    everyrank.record("loss", loss)
    everyrank.record("gradient", model.module.weight.grad)


@twins
def test_gather_without_autograd(fixed):
    everyrank.assert_size_invariant(contrastive_step, args=(fixed,))


def manual_data_parallel(world, fixed):
    weight = torch.ones(4, device=world.device, requires_grad=True)
    (my_rows(world, shared_data(world)) @ weight).square().mean().backward()
    everyrank.record("gradient", summed(weight.grad) / (world.size if fixed else 1))


@twins
def test_sum_where_a_mean_belongs(fixed):
    everyrank.assert_size_invariant(manual_data_parallel, args=(fixed,))


def token_loss(world, fixed):
    for lengths in ([2, 2, 2, 2], [4, 4, 1, 2]):
        mask = torch.arange(4) < torch.tensor(lengths)[:, None]
        losses = my_rows(world, shared_data(world, 4).square())[my_rows(world, mask)]
        if fixed:
            loss = summed(losses.sum()) / summed(losses.new_tensor(len(losses)))
        else:
            loss = summed(losses.mean()) / world.size
        everyrank.record("loss", loss)


@twins
def test_mean_of_means(fixed):
    everyrank.assert_size_invariant(token_loss, args=(fixed,))


def clip_sharded_gradient(world, fixed):
    shard = my_rows(world, shared_data(world))
    squares = shard.square().sum()
    shard = shard / (summed(squares) if fixed else squares).sqrt().clamp(min=1)
    everyrank.record("clipped_norm", summed(shard.square().sum()).sqrt())


@twins
def test_clipping_by_the_local_norm(fixed):
    everyrank.assert_size_invariant(clip_sharded_gradient, args=(fixed,))


def accuracy(world, fixed):
    right = my_rows(world, shared_data(world)[:, 0] > 0).float()
    return {"accuracy": (summed(right.mean()) / world.size if fixed else right.mean()).item()}


@twins
def test_metric_of_one_shard(fixed):
    everyrank.assert_size_invariant(accuracy, args=(fixed,))


def evaluate(world, fixed):
    errors = shared_data(world, 10)[:, 0].abs()
    mine = range(world.rank, len(errors), world.size) if fixed else DistributedSampler(errors, shuffle=False)
    seen = errors[list(mine)]
    samples = summed(seen.new_tensor(len(seen)))
    return {"samples": int(samples), "error": summed(seen.sum()) / samples}


@twins
def test_padding_counted(fixed):
    everyrank.assert_size_invariant(evaluate, args=(fixed,))


@twins
@pytest.mark.ranks(4)
def test_a_buffer_that_is_never_synchronised(world, fixed):
    model = nn.Linear(4, 4).to(world.device)
    model.register_buffer("peak", torch.zeros((), device=world.device))
    model = DistributedDataParallel(model)
    batch = torch.full((2, 4), 9.0 if world.rank == 2 else 1.0, device=world.device)
    model(batch).sum().backward()
    model.module.peak.copy_(batch.max())
    if fixed:
        dist.all_reduce(model.module.peak, dist.ReduceOp.MAX)
    everyrank.assert_same(model)


@twins
@pytest.mark.ranks(2)
def test_different_seeds_for_shared_weights(world, fixed):
    torch.manual_seed(0 if fixed else world.rank)
    everyrank.assert_same(nn.Linear(4, 4).to(world.device))


def with_ddp(world, model):
    return DistributedDataParallel(model)


def with_fsdp2(world, model):
    mesh = init_device_mesh(world.device.type, (world.size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def with_tensor_parallel(world, model):
    mesh = init_device_mesh(world.device.type, (world.size,))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def train(world, parallel):
    torch.manual_seed(0)
    model = parallel(world, nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).to(world.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for batch in shared_data(world, 24).split(8):
        rows = batch if parallel is with_tensor_parallel else my_rows(world, batch)
        loss = (model(rows) - rows).square().mean()
        loss.backward()
        everyrank.record("loss", summed(loss.detach()).item() / world.size)
        everyrank.record("gradients", [parameter.grad for parameter in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        everyrank.assert_same([model, optimizer])
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize(
    "parallel", [with_ddp, pytest.param(with_fsdp2, marks=needs_fsdp2), with_tensor_parallel]
)
def test_correct_training_passes_with_the_default_tolerances(parallel):
    everyrank.assert_size_invariant(train, args=(parallel,))


@pytest.mark.ranks(2)
def test_no_sync_sends_nothing(world):
    model = DistributedDataParallel(nn.Linear(4, 4).to(world.device))
    with everyrank.collectives() as calls:
        with model.no_sync():
            model(shared_data(world)).sum().backward()
        assert calls == []
        model(shared_data(world)).sum().backward()
    assert [(call.op, call.group, call.bytes) for call in calls] == [("all_reduce", (0, 1), 20 * 4)]


@needs_fsdp2
@pytest.mark.ranks(2)
def test_fsdp2_gathers_each_layer_once(world):
    model = with_fsdp2(world, nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4)).to(world.device))
    with everyrank.collectives() as calls:
        model(shared_data(world))
    assert [call.op for call in calls] == ["all_gather", "all_gather"]
