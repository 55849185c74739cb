"""torch's own layers see the right rank, and compute what one process would."""

import copy
import time
from datetime import timedelta
from time import sleep

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor as DT
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import normalize
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.ranks(4, engine="thread", check="strict", timeout=120)


def model_and_batches(size):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 5)), torch.randn(size, 3, 6)


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def assert_same_weights(model, alone):
    for actual, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(actual.full_tensor() if isinstance(actual, DT) else actual, expected)


def test_ddp(world):
    alone, batches = model_and_batches(world.size)
    model = DistributedDataParallel(copy.deepcopy(alone))
    train(model, batches[world.rank])
    train(alone, batches)
    assert_same_weights(model, alone)


def test_ddp_with_uneven_inputs(world):
    model = DistributedDataParallel(nn.Linear(2, 1))
    with model.join():
        for _ in range(1 + world.rank):
            model(torch.ones(2)).sum().backward()
    weights = [None] * world.size
    dist.all_gather_object(weights, model.module.weight.tolist())
    assert weights == weights[:1] * world.size


@pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 on the CPU"
)
def test_fsdp_with_tensor_parallelism(world):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    alone, batches = model_and_batches(2)
    model = copy.deepcopy(alone)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model[0], mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    train(model, batches[world.rank // 2])
    train(alone, batches)
    assert_same_weights(model, alone)


def test_a_pipeline(world):
    torch.manual_seed(0)
    alone, batch = nn.Sequential(*(nn.Linear(3, 3) for _ in range(world.size))), torch.randn(8, 3)
    layer = copy.deepcopy(alone[world.rank])
    stage = PipelineStage(layer, world.rank, world.size, world.device)
    Schedule1F1B(stage, 4, lambda output, _: output.sum()).step(*[batch][world.rank :], target=batch)
    alone(batch).sum().backward()
    # Whether a schedule averages over its microbatches depends on torch's version.
    torch.testing.assert_close(*(normalize(each.weight.grad) for each in (layer, alone[world.rank])))


def test_each_reduce_op_arrives(world):
    value = torch.tensor([world.rank + 1.0])
    assert functional.all_reduce(value, "max", world.group) == 4
    assert functional.reduce_scatter_tensor(value.repeat(4), "min", 0, world.group) == 1
    dist.reduce(value, 0, dist.ReduceOp.PRODUCT)
    world.group.allreduce([value], dist.ReduceOp.MAX).wait()
    assert value == 24


def test_no_rank_gets_the_cached_plan_of_another(world):
    """Uneven shards make each rank's plan differ, while the meshes compare equal."""
    mesh = init_device_mesh("cpu", (2, 2))
    assert list(mesh.get_coordinate()) == [world.rank // 2, world.rank % 2]
    whole = torch.arange(35.0).view(7, 5)
    tensor = distribute_tensor(whole, mesh, [Shard(0), Shard(0)])
    for placements in ([Shard(1), Shard(0)], [Replicate(), Shard(1)], [Shard(0), Shard(1)]):
        tensor = tensor.redistribute(mesh, placements)
        assert torch.equal((tensor * 2).full_tensor(), whole * 2)


def test_dispatch_modes_see_only_their_own_rank(world):
    mesh = init_device_mesh("cpu", (world.size,))
    with CommDebugMode() as mode:
        total = DT.from_local(torch.ones(2), mesh, [Partial()]).full_tensor()
        dist.all_reduce(torch.ones(1))
    assert (total.tolist(), mode.get_total_counts()) == ([4, 4], 2)


def test_a_distributed_checkpoint(world, tmp_path):
    mesh = init_device_mesh("cpu", (world.size,))
    whole = torch.arange(32.0).view(8, 4)
    dcp.save({"w": distribute_tensor(whole, mesh, [Shard(0)])}, checkpoint_id=tmp_path)
    loaded = {"w": distribute_tensor(torch.zeros(8, 4), mesh, [Shard(1)])}
    dcp.load(loaded, checkpoint_id=tmp_path)
    assert torch.equal(loaded["w"].full_tensor(), whole)


@pytest.mark.ranks(init=False)
@pytest.mark.parametrize("address", ["env://", "tcp://127.0.0.1:1", "file"])
def test_the_test_makes_its_own_group_twice(world, address, tmp_path):
    for turn in range(2):
        assert not dist.is_initialized()
        method = (tmp_path / str(turn)).as_uri() if address == "file" else address
        named = {} if address == "env://" else {"rank": world.rank, "world_size": world.size}
        dist.init_process_group("gloo", init_method=method, **named)
        total = torch.tensor(dist.get_rank() + turn)
        dist.all_reduce(total)
        assert (total, dist.get_backend()) == (6 + 4 * turn, "gloo")
        dist.destroy_process_group()


@pytest.mark.ranks(init=False)
def test_each_rank_makes_a_world_of_one(world):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    value = torch.tensor(world.rank)
    dist.all_reduce(value)
    assert value == world.rank


def test_a_future_does_not_hold_up_a_send(world):
    """Rank 1 joins the collective only after hearing from rank 0, which has already asked for its future."""
    value = torch.ones(1)
    if world.rank == 1:
        dist.recv(torch.empty(1), 0)
    future = dist.all_reduce(value, async_op=True).get_future().then(lambda _: dist.get_rank())
    if world.rank == 0:
        dist.send(torch.ones(1), 1)
    assert (future.wait(), value) == (world.rank, 4)


def test_polling_lets_the_others_run(world, tmp_path):
    if world.rank == 3:
        time.sleep(0.01)
        (tmp_path / "flag").touch()
    while not (tmp_path / "flag").exists():
        sleep(0.001)
    work = dist.barrier(async_op=True)
    while not work.is_completed():
        pass
    store = dist.distributed_c10d._get_default_store()
    store.set(f"key {world.rank}", str(world.rank))
    assert store.get("key 3") == b"3"


def test_a_short_timeout_raises_after_its_time(world):
    group = dist.new_group(timeout=timedelta(seconds=0.05))
    began = time.monotonic()
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.recv(torch.empty(1), 1, group)
        assert time.monotonic() - began >= 0.05
    dist.monitored_barrier()


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="new in torch 2.14")
def test_gathering_into_one_tensor(world):
    whole = torch.zeros(world.size) if world.rank == 1 else None
    dist.gather_single(torch.tensor([float(world.rank)]), whole, dst=1)
    assert whole is None or whole.tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_timeout_that_is_shortened_later_fires(world):
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.05), group)
    if world.rank == 0:
        with pytest.raises(RuntimeError, match=r"Timed out after 0\.05 s"):
            dist.recv(torch.ones(1), 1, group)
