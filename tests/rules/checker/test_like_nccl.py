"""Real ranks on gloo, made to behave as torch's source says that NCCL does."""

import os
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.training import codes
from torch.distributed import distributed_c10d as c10d

import everyrank

CPU = torch.device("cpu")
KEPT = []


def meet(name, size):
    store = c10d._get_default_store()
    if store.add(name, 1) == size:
        store.set(f"{name}/all", "")
    store.wait([f"{name}/all"])


class Queued(dist.Work):
    def wait(self, timeout=None):
        return True


def like_nccl(*, connect=None, in_python=False, keeps_handles=True):
    """Waits return at once, tags are ignored, and a barrier waits inside its operator.

    With `connect`, the first call waits inside for every rank, and then for so many seconds.
    """
    connected = []

    def backend(group):
        if connect is not None and not connected:
            meet("connect", dist.get_world_size())
            time.sleep(connect)
            connected.append(True)
        return dist.ProcessGroup.unbox(group)._get_backend(CPU)

    def queued(work):
        done = torch.futures.Future()
        done.set_result([])
        handle = Queued() if in_python else torch._C._distributed_c10d._create_work_from_future(done)
        KEPT.extend([work, handle] if keeps_handles else [work])
        return handle.boxed()

    def barrier(tensor, group, *_):
        work = backend(group).barrier(dist.BarrierOptions())
        try:
            work.wait()
        except RuntimeError:  # NCCL does not notice that a peer has gone.
            time.sleep(600)
        return queued(work)

    kernels = {
        "barrier": barrier,
        "allreduce_": lambda tensors, group, *_: (tensors, queued(backend(group).allreduce(tensors))),
        "send": lambda tensors, group, peer, tag: queued(backend(group).send(tensors, peer, 0)),
        "recv_": lambda tensors, group, peer, tag: queued(backend(group).recv(tensors, peer, 0)),
    }
    KEPT.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
    c10d._world.pg_backend_config[dist.group.WORLD] = "cpu:nccl"


def bind_to_a_device():
    """From now on, `new_group` is a collective of all ranks, as it is on NCCL with a `device_id`."""
    turns = iter(range(99))

    def split(*_):
        meet(f"split{next(turns)}", dist.get_world_size())

    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    backend = torch._C._distributed_c10d.Backend
    backend.supports_splitting = True
    backend.eager_connect_single_device = backend.perform_nocolor_split = split


def functional_operators():
    return torch.ops._c10d_functional


def finding_of(program, size=2):
    with pytest.raises(everyrank.WorldError) as caught:
        everyrank.run(program, size, timeout=50)
    assert not isinstance(caught.value, everyrank.WorldTimeoutError)
    [finding] = caught.value.findings
    return finding


@pytest.mark.parametrize("destroys", [False, True])
def test_a_barrier_on_one_rank(destroys):
    def program(world):
        like_nccl()
        if world.rank == 0:
            dist.barrier()
        if destroys:
            dist.destroy_process_group()

    assert finding_of(program).code == "peer-finished"


def test_a_barrier_that_meets_another_collective():
    def program(world):
        like_nccl()
        if world.rank == 0:
            dist.all_reduce(torch.ones(4))
        dist.barrier()

    assert finding_of(program).code == "collective-mismatch"


def test_a_first_call_that_cannot_connect():
    def program(world):
        like_nccl(connect=0)
        if world.rank == 0:
            dist.all_reduce(torch.ones(4))

    assert finding_of(program).code == "peer-finished"


@pytest.mark.ranks(3, check="strict")
def test_a_slow_connection_and_tags_that_differ_are_no_finding(world):
    like_nccl(connect=4.5)
    x = torch.zeros(1)
    sending = dist.isend(torch.ones(1), (world.rank + 1) % 3, tag=1)
    dist.recv(x, (world.rank - 1) % 3, tag=2)
    sending.wait()
    for work in KEPT[1:]:
        work.wait()
    dist.barrier()
    assert x.item() == 1


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize("op", ["send", "recv", "all_reduce"])
def test_a_call_whose_wait_returned_without_its_peer(op, in_python):
    def program(world):
        like_nccl(in_python=in_python)
        if world.rank == 0:
            getattr(dist, op)(torch.ones(1), *[1] * (op != "all_reduce"))

    finding = finding_of(program)
    assert finding.code == "peer-finished" and f"waits in {op} for rank 1" in finding.summary


def test_a_wait_on_a_work_written_in_python_is_not_missed():
    def program(world):
        like_nccl(in_python=True)
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        dist.barrier()

    assert everyrank.run(program, 2, check="strict") == [None, None]


def ones():
    return torch.ones(4)


def written_before_the_wait(world):
    work = dist.all_reduce(x := ones(), async_op=True)
    x.add_(1)
    work.wait()


def written_before_a_later_calls_wait(world):
    first, second = dist.all_reduce(x := ones(), async_op=True), dist.all_reduce(ones(), async_op=True)
    x.add_(1)
    second.wait()
    del first


def written_after_a_later_calls_wait(world):
    first = dist.all_reduce(x := ones(), async_op=True)
    dist.all_reduce(ones(), async_op=True).wait()
    x.add_(1)
    first.wait()


def written_after_the_device_was_synchronized(world):
    torch._C._cuda_synchronize = lambda: None
    work = dist.all_reduce(x := ones(), async_op=True)
    torch._C._cuda_synchronize()
    x.add_(1)
    work.wait()


def only_the_last_is_awaited(world):
    for _ in range(3):
        work = dist.all_reduce(ones(), async_op=True)
    work.wait()


def a_blocking_call_follows(world):
    dist.all_reduce(ones(), async_op=True)
    dist.all_reduce(ones())


def only_the_first_is_awaited(world):
    first = dist.all_reduce(ones(), async_op=True)
    dist.all_reduce(ones(), async_op=True)
    first.wait()


def a_collective_follows_a_send(world):
    dist.isend(ones(), 1) if world.rank == 0 else dist.recv(ones(), 0)
    dist.all_reduce(ones())


def tags_that_cross(world):
    for tag in (1, 2):
        dist.send(ones(), 1, tag=tag) if world.rank == 0 else None
        dist.recv(ones(), 0, tag=3 - tag) if world.rank == 1 else None


def tags_that_differ(world):
    for tag in (1, 2):
        dist.send(ones(), 1, tag=tag) if world.rank == 0 else dist.recv(ones(), 0)


def on_nccl(world, program):
    like_nccl(keeps_handles=False)
    program(world)
    for work in KEPT[1:]:
        work.wait()


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (written_before_the_wait, ["written-in-flight"]),
        (written_before_a_later_calls_wait, ["written-in-flight"]),
        (written_after_a_later_calls_wait, []),
        (written_after_the_device_was_synchronized, []),
        (only_the_last_is_awaited, []),
        (a_blocking_call_follows, []),
        (only_the_first_is_awaited, ["never-awaited"]),
        (a_collective_follows_a_send, ["never-awaited"]),
        (tags_that_cross, ["tags-ignored"]),
        (tags_that_differ, []),
    ],
)
def test_what_a_wait_covers_and_what_tags_mean(program, expected):
    assert codes(on_nccl, program) == expected


def test_a_watchdog_that_ends_the_process_is_explained():
    def program(world):
        c10d._set_pg_timeout(timedelta(seconds=30))
        like_nccl()
        if world.rank == 0:
            dist.all_reduce(torch.ones(1))
            c10d._get_default_store().wait(["finishing"])
            time.sleep(3)
            os.abort()
        c10d._get_default_store().set("finishing", "")

    assert finding_of(program).code == "peer-finished"


def test_a_local_group_under_device_id():
    def program(world):
        bind_to_a_device()
        dist.new_group([0, 1], use_local_synchronization=True)

    finding = finding_of(program, 3)
    assert finding.code == "peer-finished" and "for rank 2" in finding.summary
    assert "device_id" in str(finding) and "Remove use_local_synchronization=True" in str(finding)


@pytest.mark.ranks(3, check="strict")
def test_groups_that_every_rank_helps_to_split_off(world):
    bind_to_a_device()
    groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
    groups.append(dist.new_group([0, 1] if world.rank < 2 else [2], use_local_synchronization=True))
    if world.rank < 2:
        xs = [torch.ones(size) for size in (1, 2, 3)]
        calls = list(zip(xs, groups, strict=True))[:: 1 if world.rank else -1]
        for work in [dist.all_reduce(x, group=group, async_op=True) for x, group in calls]:
            work.wait()
        assert [x.sum() for x in xs] == [2, 4, 6]


def test_local_groups_whose_names_differ():
    def program(world):
        dist.new_group([0], use_local_synchronization=True)
        dist.new_group([0, 1], use_local_synchronization=True)

    finding = finding_of(program)
    assert finding.code == "deadlock" and "equally many groups" in str(finding)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="only NCCL can split a group")
@pytest.mark.parametrize("wrong", [False, True])
def test_split_groups_whose_names_differ(wrong):
    def program(world):
        dist.new_group([0], use_local_synchronization=True)
        dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        names = iter("ab")

        def without_the_name(parent, *args, group_name, **options):
            """NCCL's members do not find each other by the name."""
            # Not by gloo's own split, which hangs now and then when a group is split twice.
            store = dist.PrefixStore(next(names), parent.get_group_store())
            group = dist.ProcessGroup(store, world.rank, 2)
            kind = dist.ProcessGroup.BackendType.GLOO
            group._register_backend(CPU, kind, dist.ProcessGroupGloo(store, world.rank, 2))
            group._set_default_backend(kind)
            group._set_group_name(group_name)
            return group

        with (
            mock.patch.object(dist.ProcessGroup, "split_group", without_the_name),
            mock.patch.multiple(
                torch.accelerator, is_available=lambda: True, current_accelerator=lambda: CPU
            ),
        ):
            options = dist.group.WORLD._get_backend(CPU).options
            groups = [dist.split_group(split_ranks=[[0, 1]], pg_options=options) for _ in range(2)]
        op = dist.ReduceOp.MAX if wrong and world.rank else dist.ReduceOp.SUM
        calls = list(enumerate(groups, 1))[:: 1 if world.rank else -1]
        for work in [dist.all_reduce(torch.ones(size), op, group, True) for size, group in calls]:
            work.wait()
        return groups[0].group_name

    if wrong:
        assert finding_of(program).code == "argument-mismatch"
    else:
        assert len(set(everyrank.run(program, 2, check="strict"))) == 2


@pytest.mark.skipif(not hasattr(functional_operators(), "isend"), reason="this torch has no functional sends")
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("wrong", [False, True])
def test_a_cycle_through_functional_sends(wrong, batched):
    def program(world):
        x, y, peer, name = torch.ones(1), torch.zeros(1), 1 - world.rank, world.group.group_name
        functional = functional_operators()
        if batched:
            [sent] = functional.batch_p2p_ops(["isend"], [peer], [0], [x], name)
        else:
            sent = functional.isend(x, peer, 0, name)
        if wrong:
            functional.wait_tensor(sent)
        dist.recv(y, peer)
        functional.wait_tensor(sent)
        return y.item()

    if wrong:
        assert finding_of(program).code == "deadlock"
    else:
        assert everyrank.run(program, 2, check="strict") == [1, 1]
