"""Correct programs that look suspicious. Each must pass under `strict`, where any finding fails it."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

pytestmark = pytest.mark.ranks(2, check="strict", timeout=200)

LONG = 0.8
"""Long enough for a rank that waits to be suspected and looked at twice."""


def total(value, **options):
    x = torch.tensor([float(value)])
    dist.all_reduce(x, **options)
    return x.item()


def test_a_slow_rank_and_one_collective_on_two_lines(world):
    if world.rank == 0:
        time.sleep(LONG)
        assert total(1) == 3
    else:
        assert total(2) == 3


def test_ddp_join_with_buffers_and_unused_parameters(world):
    inner = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    inner.unused = nn.Parameter(torch.ones(2))
    model = DDP(inner, find_unused_parameters=True)
    with model.join():
        for _ in range(2 + 2 * world.rank):
            model(torch.randn(4, 3)).sum().backward()
    assert inner.unused.grad is None


@pytest.mark.parametrize("hook", ["fp16", "power_sgd", "own"])
def test_ddp_communication_hooks(world, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    def own(state, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return future.then(lambda done: done.value()[0] / world.size)

    model = DDP(nn.Linear(32, 32))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2) if hook == "power_sgd" else None
    hooks = {"fp16": default_hooks.fp16_compress_hook, "power_sgd": powerSGD_hook.powerSGD_hook, "own": own}
    model.register_comm_hook(state, hooks[hook])
    for _ in range(4):
        model(torch.randn(2, 32)).sum().backward()
    assert total(model.module.bias.grad[0]) == 2 * model.module.bias.grad[0]


def test_polling_and_waiting_in_another_order(world):
    polled = dist.all_reduce(x := torch.ones(1), async_op=True)
    while not polled.is_completed():
        time.sleep(0.001)
    buffer = torch.ones(3, 4)
    works = []
    for row in buffer:
        row.mul_(2)  # Views share a count of writes, and this row is not in flight yet.
        works.append(dist.all_reduce(row, async_op=True))
    for work in works[:: 1 if world.rank else -1]:
        work.wait()
    assert (x.item(), buffer.unique().item()) == (2, 4)


def test_asynchronous_calls_whose_backend_writes_the_tensors(world):
    parts = [torch.full((2,), float(rank)) for rank in range(2)]
    dist.all_gather(parts, parts[world.rank], async_op=True).wait()
    dist.reduce(x := torch.ones(2), 0, async_op=True).wait()
    dist.broadcast(x, 0, async_op=True).wait()
    with torch.inference_mode():
        dist.all_reduce(y := torch.ones(2), async_op=True).wait()
    assert [parts[1][0], x[0], y[0]] == [1, 2, 2]


@pytest.mark.parametrize("helper", ["timer", "pool", "event"])
def test_a_helper_thread_that_will_send_later(world, helper):
    x, peer = torch.zeros(1), 1 - world.rank

    def send(delay):
        threading.Event().wait(delay) if helper == "event" else time.sleep(delay)
        dist.send(torch.ones(1), peer)

    with ThreadPoolExecutor(1) as pool:
        thread = (
            threading.Timer(LONG, send, [0])
            if helper == "timer"
            else threading.Thread(None, send, args=[LONG])
        )
        pool.submit(send, LONG) if helper == "pool" else thread.start()
        dist.recv(x, peer)
        if helper != "pool":
            thread.join()
    assert x.item() == 1


def test_a_callback_that_will_send_later(world):
    x, peer = torch.zeros(1), 1 - world.rank

    def send(_):
        time.sleep(LONG)
        dist.send(torch.ones(1), peer)

    receiving = dist.irecv(x, peer)
    sent = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(send)
    receiving.wait()
    sent.wait()
    assert x.item() == 1


@pytest.mark.ranks(3)
def test_uneven_all_to_all(world):
    sends = [world.rank * peer for peer in range(3)]
    out = torch.empty(sum(sends), 2)
    dist.all_to_all_single(out, torch.full((sum(sends), 2), float(world.rank)), sends, sends)
    assert out[:, 0].tolist() == [peer for peer in range(3) for _ in range(sends[peer])]


@pytest.mark.ranks(3)
def test_receiving_from_any_rank(world):
    if world.rank:
        time.sleep(LONG * (world.rank - 1))
        for _ in range(2):
            dist.send(torch.ones(1), 0)
    else:
        senders = [dist.recv(torch.empty(1)) for _ in range(2)]
        for work in [dist.irecv(torch.empty(1)) for _ in range(2)]:
            work.wait()
        assert set(senders) <= {1, 2}


@pytest.mark.ranks(3)
def test_groups_that_only_members_make(world):
    if world.rank < 2:
        time.sleep(LONG * world.rank)
        assert total(1, group=dist.new_group([0, 1], use_local_synchronization=True)) == 2


def test_sparse_tensors_objects_and_channels_last(world):
    sparse = torch.sparse_coo_tensor(
        [list(range(1 + world.rank))], [1.0] * (1 + world.rank), (4,), check_invariants=True
    )
    dist.all_reduce(sparse)
    objects = [None, None]
    dist.all_gather_object(objects, "x" * 100 * world.rank)
    dist.gather_object(objects[world.rank], [None, None] if world.rank == 0 else None)
    dist.scatter_object_list([None], objects if world.rank == 0 else None)
    dist.broadcast_object_list(objects)
    (dist.send_object_list if world.rank else dist.recv_object_list)(objects, 1 - world.rank)
    image = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    dist.all_reduce(image)
    DDP(nn.Conv2d(3, 3, 2).to(memory_format=torch.channels_last))(image).sum().backward()
    assert (sparse.to_dense().tolist(), len(objects[1]), image.min()) == ([2, 1, 0, 0], 100, 2)


@pytest.mark.parametrize("limit", ["group", "wait", "monitored_barrier"])
def test_an_expected_timeout(world, limit):
    soon = timedelta(seconds=LONG)
    if limit == "group" and torch.__version__ < (2, 13):
        pytest.skip("older gloo ignores a change of the group's timeout")
    group = dist.new_group()
    if world.rank == 0:
        with pytest.raises(RuntimeError):
            if limit == "group":
                dist.distributed_c10d._set_pg_timeout(soon, group)
                total(1, group=group)
            elif limit == "wait":
                dist.irecv(torch.empty(1), 1, group).wait(soon)
            else:
                dist.monitored_barrier(group, soon)
    assert total(1) == 2


def test_an_expected_local_error(world):
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="invalid"):
            dist.all_gather([torch.empty(1)] * 3, torch.ones(1))
    assert total(1) == 2


@pytest.mark.skipif(torch.__version__ < (2, 7), reason="FSDP2 does not run on the CPU")
@pytest.mark.ranks(4)
def test_fsdp_with_tensor_parallelism(world):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 5))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    for _ in range(2):
        model(torch.ones(3, 5)).sum().backward()
    assert model[2].bias.grad.full_tensor().tolist() == [6] * 5


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipeline_schedules(world, schedule):
    from torch.distributed import pipelining

    if schedule == "Schedule1F1B" and torch.__version__ < (2, 7):
        pytest.skip("torch waits for only part of a batch of sends and receives, which hangs on gloo")
    layer = nn.Linear(4, 4)
    stage = pipelining.PipelineStage(layer, world.rank, 2, world.device)
    pipeline = getattr(pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        pipeline.step(target=torch.ones(8, 4)) if world.rank else pipeline.step(torch.ones(8, 4))
    assert layer.weight.grad.abs().sum() > 0


def test_an_asynchronous_checkpoint(world, tmp_path):
    import torch.distributed.checkpoint as dcp

    saving = dcp.async_save({"w": torch.ones(3)}, checkpoint_id=tmp_path, process_group=dist.new_group())
    assert [total(1) for _ in range(20)] == [2] * 20
    saving.result()
    dcp.load(state := {"w": torch.zeros(3)}, checkpoint_id=tmp_path)
    assert state["w"].tolist() == [1, 1, 1]


def test_compiled_graphs(world):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def whole(x):
        dist.all_reduce(y := x + 1)
        return y * 2

    def broken(x):
        work = dist.all_reduce(y := x + 1, async_op=True)
        work.wait()
        return y * 2

    assert torch.compile(whole, fullgraph=True, backend=backend)(torch.ones(1)).item() == 8
    assert torch.compile(broken, backend=backend)(torch.ones(1)).item() == 8
    assert not any("everyrank/_rank/tap" in graph.print_readable(print_output=False) for graph in graphs)
    assert len(graphs) == 3


def test_a_forked_child_leaves_the_stream_alone(world):
    if (child := os.fork()) == 0:
        from everyrank._rank import tap

        tap.failed()
        os._exit(0)
    os.waitpid(child, 0)
    assert total(1) == 2


def test_worlds_of_the_tests_own(world, tmp_path):
    dist.destroy_process_group()
    if world.rank == 0:
        dist.init_process_group("gloo", f"file://{tmp_path}/alone", rank=0, world_size=1)
        assert total(1) == 1
        dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{tmp_path}/swapped", rank=1 - world.rank, world_size=2)
    dist.send(torch.ones(1), 0) if world.rank == 0 else dist.recv(torch.empty(1), 1)
    assert total(1) == 2
