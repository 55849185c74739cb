"""What `everyrank conform` does not ask of the UCC example. `make conform-ucc` runs these."""

import os
import threading
import time
from datetime import timedelta
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

pytestmark = [
    pytest.mark.ranks(2, backend="ucc"),
    pytest.mark.skipif(
        dist.is_ucc_available() or find_spec("everyrank_ucc") is None,
        reason="needs examples/ucc_backend, which `make conform-ucc` installs",
    ),
]


def test_libucc_is_what_runs(world):
    x = torch.tensor([world.rank + 1.0])
    dist.all_reduce(x)
    assert x.item() == 3
    assert dist.get_backend() == "ucc"
    with open("/proc/self/maps") as maps:
        assert "libucc_tl_ucp" in maps.read()


def test_work_returns_before_the_peer_has_arrived(world):
    x = torch.ones(3)
    if world.rank == 0:
        work = dist.all_reduce(x, async_op=True)
        assert not work.is_completed()
        dist.send(torch.zeros(1), 1)
    else:
        dist.recv(torch.zeros(1), 0)
        work = dist.all_reduce(x, async_op=True)
    # Nobody waits, so only the backend's own thread can finish it.
    finished = threading.Event()
    work.get_future().add_done_callback(lambda _: finished.set())
    assert finished.wait(60)
    assert x.tolist() == [2, 2, 2]


def test_a_callback_may_wait_for_another_operation(world):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait().item() == 4


@pytest.mark.ranks(3)
def test_lists_of_unequal_tensors(world):
    parts = [torch.arange(rank * 2.0) + 10 * rank for rank in range(3)]
    gathered = [torch.zeros_like(part) for part in parts]
    dist.all_gather(gathered, parts[world.rank])
    torch.testing.assert_close(gathered, parts)

    mine = torch.zeros_like(parts[world.rank])
    dist.reduce_scatter(mine, [part * (world.rank + 1) for part in parts])
    torch.testing.assert_close(mine, parts[world.rank] * 6)


def test_the_input_may_be_a_view_of_the_output(world):
    whole = torch.zeros(2, 3)
    whole[world.rank] = torch.arange(3.0) + 3 * world.rank
    dist.all_gather_into_tensor(whole, whole[world.rank : world.rank + 1])
    assert whole.flatten().tolist() == [0, 1, 2, 3, 4, 5]


def test_strided_parameters_and_inference_tensors_are_written(world):
    parameter = torch.nn.Parameter(torch.ones(2, 3).t())
    dist.all_reduce(parameter)
    with torch.inference_mode():
        inferred = torch.ones(2, 3).t()
        dist.all_reduce(inferred)
    assert parameter.tolist() == inferred.tolist() == [[2, 2]] * 3


@pytest.mark.ranks(check="off")
def test_a_refused_call_leaves_the_group_usable(world):
    with pytest.raises(RuntimeError, match="does not support this reduce op on Float"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND)
    with pytest.raises(RuntimeError, match="has 3 elements, but must have 4"):
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
    with pytest.raises(RuntimeError, match="does not support tag 32768"):
        dist.send(torch.ones(1), 1 - world.rank, tag=1 << 15)
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x.item() == 2


@pytest.mark.ranks(check="off")
def test_after_a_timeout_the_buffer_is_left_alone(world):
    group = dist.new_group(timeout=timedelta(seconds=30))
    x = torch.ones(1)
    if world.rank == 0:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(milliseconds=50)
        with pytest.raises(RuntimeError, match="timed out after 50 ms"):
            group.allreduce([x], options).wait()
        with pytest.raises(RuntimeError, match="cannot be used any more"):
            dist.barrier(group)
    dist.barrier()
    if world.rank == 1:
        dist.all_reduce(x, group=group, async_op=True)
    dist.barrier()
    time.sleep(0.1)
    assert world.rank == 1 or x.item() == 1


def test_a_destroyed_group_leaves_no_thread(world):
    before = len(os.listdir("/proc/self/task"))
    group = dist.new_group()
    dist.barrier(group)
    assert len(os.listdir("/proc/self/task")) > before
    dist.destroy_process_group(group)
    del group
    deadline = time.monotonic() + 30  # A joined thread stays listed for a moment.
    while len(os.listdir("/proc/self/task")) > before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.ranks(4)
def test_dtensor_on_a_mesh(world):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2, 2))
    whole = torch.arange(16.0).view(4, 4)
    sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
    torch.testing.assert_close((sharded @ sharded).full_tensor(), whole @ whole)
