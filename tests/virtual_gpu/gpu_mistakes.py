"""Mistakes that show only on GPUs. test_findings.py runs this file on two virtual ones, under `strict`.

A test that takes `right` is wrong when that is false, and its guilty lines end with an arrow.
"""

import io
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2, device="cuda", timeout=120)


@pytest.fixture(params=[False, True], ids=["wrong", "right"])
def right(request):
    return request.param


def ones(*shape):
    return torch.ones(shape or 4, device="cuda")


def exchange(mine, theirs, to, source):
    return dist.batch_isend_irecv([dist.P2POp(dist.isend, mine, to), dist.P2POp(dist.irecv, theirs, source)])


@pytest.mark.ranks(init=False)
def test_two_ranks_on_one_device(world, right):
    torch.cuda.set_device(world.rank if right else 0)  # <-
    dist.init_process_group("nccl")
    dist.all_reduce(ones())  # <-


@pytest.mark.ranks(4, nodes=2)
def test_global_rank_as_index(world, right):
    torch.cuda.set_device(world.rank % 2 if right else world.rank)  # <-
    total = ones()
    dist.all_reduce(total)
    assert total.tolist() == [4] * 4


def test_checkpoint_loaded_onto_its_savers_device(world, right):
    saved = [io.BytesIO()]
    torch.save(ones(), saved[0])
    dist.broadcast_object_list(saved)
    saved[0].seek(0)
    torch.load(saved[0], map_location=world.device if right else None)  # <-


def test_two_devices_mixed(world, right):
    ones() + (ones() if right else torch.ones(4))  # <-


def test_cpu_tensor(world, right):
    dist.broadcast(ones() if right else torch.ones(4), src=0)  # <-


def test_bucket_refilled(world, right):
    main, side, bucket = torch.cuda.current_stream(), torch.cuda.Stream(), ones()
    for step in range(2):
        if right:
            main.wait_stream(side)
        bucket.fill_(step)  # <-
        side.wait_stream(main)
        with torch.cuda.stream(side):
            dist.all_reduce(bucket)  # <-
    main.wait_stream(side)


def test_not_the_last_call_is_awaited(world, right):
    first, second = ones(), ones()
    early = dist.all_reduce(first, async_op=True)
    late = dist.all_reduce(second, async_op=True)  # <-
    (late if right else early).wait()
    assert (first + second).tolist() == [4] * 4  # <-


def test_freed_in_use(world, right):
    x, side = ones(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x * 2  # <-
    if right:
        x.record_stream(side)
    del x  # <-
    ones()


def test_copy_read_early(world, right):
    host = ones().to("cpu", non_blocking=True)  # <-
    if right:
        torch.cuda.synchronize()
    assert host.tolist() == [1] * 4  # <-


def test_cuda_in_a_loaders_worker(world, right):
    def collate(rows):
        return torch.tensor(rows, device="cpu" if right else "cuda")  # <-

    loader = torch.utils.data.DataLoader(
        range(2), collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )
    assert [batch.item() for batch in loader] == [0, 1]  # <-


def test_unbatched_sends(world, right):
    peer, mine, theirs = 1 - world.rank, ones(), ones() * 0
    if right:
        works = exchange(mine, theirs, peer, peer)
    else:
        works = [dist.isend(mine, peer)]  # <-
        works += [dist.irecv(theirs, peer)]  # <-
    for work in works:
        work.wait()
    assert theirs.sum().item() == 4  # <-


@pytest.mark.ranks(3, nodes=3, init=False)
def test_a_ring_that_never_connects(world, right):
    dist.init_process_group("nccl")
    to, source = (world.rank + 1) % 3, (world.rank - 1) % 3
    works = exchange(ones(), ones(), to, source) if right else [dist.isend(ones(), to)]  # <-
    for work in works:
        work.wait()


@pytest.mark.ranks(init=False)
def test_only_one_end_is_batched(world, right):
    dist.init_process_group("nccl")
    x = ones()
    dist.all_reduce(x)
    dist.recv(x, 0) if world.rank else dist.send(x, 1)
    if world.rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1)])[0].wait()  # <-
    elif right:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 0)])[0].wait()
    else:
        dist.recv(x, 0)  # <-
    torch.cuda.synchronize()


def test_item_behind_a_lone_collective(world, right):
    loss = ones(1)
    if right or world.rank == 0:
        dist.all_reduce(loss)  # <-
        loss.item()


def test_a_lone_collective_that_nobody_waits_for(world, right):
    if right or world.rank == 0:
        dist.all_reduce(ones())  # <-


def test_a_lone_barrier(world, right):
    if right or world.rank == 0:
        dist.barrier()  # <-


def test_synchronize_against_a_host_barrier(world, right):
    host = dist.new_group(backend="gloo")
    if world.rank == 1:
        dist.barrier(host)  # <-
    dist.all_reduce(ones())  # <-
    if not right:
        torch.cuda.synchronize()  # <-
    if world.rank == 0:
        dist.barrier(host)


def test_backward_waits_behind_a_collective(world, right):
    host, weight = dist.new_group(backend="gloo"), ones().requires_grad_()

    def reduce(grad):
        total = grad.clone()
        dist.all_reduce(total)  # <-
        total.sum().item()

    if right or world.rank == 0:
        weight.register_hook(reduce)
    (weight * 2).sum().backward()
    dist.barrier(host)  # <-


def test_groups_in_opposite_order(world, right):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.barrier(group)
    for group in groups[:: 1 if right or world.rank else -1]:
        dist.all_reduce(ones(), group=group)  # <-
    torch.cuda.synchronize()  # <-


def test_a_graph_that_one_rank_replays(world, right):
    x, graph = ones(), torch.cuda.CUDAGraph()
    dist.all_reduce(x)
    with torch.cuda.graph(graph):
        dist.all_reduce(x)  # <-
    if right or world.rank == 0:
        graph.replay()
    x.sum().item()


def test_the_host_waits_only_after_the_kernels_behind_a_collective(world, right):
    host, x = dist.new_group(backend="gloo"), ones()
    dist.all_reduce(x)
    if world.rank == 1:
        dist.barrier(host)  # <-
    dist.all_reduce(x)  # <-
    total = (x * 2).sum()
    if not right:
        total.item()  # <-
    if world.rank == 0:
        dist.barrier(host)
    assert total.item() == 32


@pytest.mark.ranks(check="all", ignore="same-batches")
def test_a_norm_that_was_never_reset(world, right):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8, bias=False)))
    model.to_empty(device="cuda")  # <-
    for layer in list(model)[: 2 if right else 1]:
        layer.reset_parameters()
    model(ones())  # <-


def test_unequal_sizes(world, right):
    dist.all_reduce(ones(4 if right else 4 + world.rank))  # <-
    torch.cuda.synchronize()


@pytest.mark.ranks(3, nodes=3)
def test_a_call_queued_behind_a_slow_rank_is_no_deadlock(world):
    """Each of the first two hosts waits for the other, and the device of one will free them."""
    slow, fast, host = dist.new_group([1, 2]), dist.new_group([0, 1]), dist.new_group([0, 1], backend="gloo")
    for group in (slow, fast):
        if group is not dist.GroupMember.NON_GROUP_MEMBER:
            dist.barrier(group)
    if world.rank == 2:
        time.sleep(2)
    if world.rank > 0:
        dist.all_reduce(ones(), group=slow)
    if world.rank < 2:
        dist.all_reduce(ones(), group=fast)
        if world.rank == 0:
            torch.cuda.synchronize()
        dist.barrier(host)


def test_looking_at_a_step_causes_no_deadlock(world):
    host, weight = dist.new_group(backend="gloo"), torch.nn.Parameter(ones())
    optimizer, weight.grad = torch.optim.SGD([weight], lr=1), ones()
    dist.all_reduce(weight.grad)
    if world.rank == 1:
        dist.barrier(host)
    dist.all_reduce(weight.grad)
    optimizer.step()
    if world.rank == 0:
        dist.barrier(host)
    assert weight.tolist() == [-3] * 4


def test_a_deadlock_behind_a_step(world, right):
    host, weight = dist.new_group(backend="gloo"), torch.nn.Parameter(ones())
    optimizer, weight.grad = torch.optim.SGD([weight], lr=1), ones()
    dist.all_reduce(weight.grad)
    if world.rank == 1 and not right:
        dist.barrier(host)  # <-
    dist.all_reduce(weight.grad)  # <-
    optimizer.step()
    weight.sum().item()  # <-


def test_a_timeout_that_the_test_expects(world):
    group, host = dist.new_group(timeout=timedelta(seconds=5)), dist.new_group(backend="gloo")
    dist.barrier(group)
    if world.rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.all_reduce(ones(), group=group, async_op=True).wait(timedelta(seconds=1))
    dist.barrier(host)


def _race():
    x = ones()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.add_(1)


@pytest.mark.ranks(ignore="stream-race")
def test_ignored():
    _race()


@pytest.mark.ranks(check="off")
def test_unchecked():
    _race()


@pytest.mark.ranks(check="default")
def test_a_warning_alone(world):
    torch.ones(1, device="cuda:0")


def test_a_race_cannot_be_caught():
    try:
        _race()
    except RuntimeError:
        return


@pytest.mark.ranks(engine="pool")
@pytest.mark.parametrize("turn", [pytest.param(1, marks=pytest.mark.ranks(ignore="stream-race")), 2])
def test_a_pool_finds_a_race_again(turn):
    _race()
