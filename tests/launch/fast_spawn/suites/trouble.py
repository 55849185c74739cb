"""Tests with faults, and correct ones that look as if they had."""

import contextlib
import ctypes
import os
import signal
import sys
import time
import unittest

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_distributed import DistributedTestBase, MultiProcessTestCase
from torch.testing._internal.common_utils import instantiate_parametrized_tests, parametrize
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

SPAWN = mp.get_context("spawn")


def join(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)


def both_receive(rank, file, queue=None):
    join(rank, file)
    dist.recv(torch.zeros(1), 1 - rank)


def started(target, *args):
    processes = [SPAWN.Process(target=target, args=(rank, *args)) for rank in range(2)]
    for process in processes:
        process.start()
    return processes


def test_hangs_in_spawn(tmp_path):
    mp.spawn(both_receive, (tmp_path / "store",), nprocs=2)


def test_hangs_in_join(tmp_path):
    for process in started(both_receive, tmp_path / "store"):
        process.join()


def test_hangs_on_a_queue(tmp_path):
    queue = SPAWN.Queue()
    started(both_receive, tmp_path / "store", queue)
    queue.get()


def test_swallows_the_hang(tmp_path):
    with contextlib.suppress(Exception):
        mp.spawn(both_receive, (tmp_path / "store",), nprocs=2)


@pytest.mark.xfail(strict=True)
def test_known_to_hang(tmp_path):
    with contextlib.suppress(Exception):
        mp.spawn(both_receive, (tmp_path / "store",), nprocs=2)


def test_expects_the_hang(tmp_path):
    processes = started(both_receive, tmp_path / "store")
    processes[0].join(3)
    assert all(process.is_alive() for process in processes)
    for process in processes:
        process.kill()
        process.join()


def sum_against_max(rank, file, checks):
    join(rank, file)
    values = torch.full((4,), rank + 1.0)
    dist.all_reduce(values, dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)
    dist.barrier()
    assert not checks or values.tolist() == [3] * 4


@pytest.mark.parametrize("checks", [True, False])
def test_wrong_operation(checks, tmp_path):
    mp.spawn(sum_against_max, (tmp_path / "store", checks), nprocs=2)


def broadcast_or_reduce(rank, file, reduces):
    join(rank, file)
    dist.all_reduce(torch.ones(1)) if reduces else dist.broadcast(torch.ones(3), 0)


def test_two_worlds_at_once(tmp_path):
    processes = [
        SPAWN.Process(target=broadcast_or_reduce, args=(rank, tmp_path / str(reduces), reduces))
        for rank, reduces in [(0, True), (1, False), (1, True), (0, False)]
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4


def last_one_raises(rank, file):
    join(rank, file)
    dist.barrier()
    assert rank == 0


def test_never_looks(tmp_path):
    for process in started(last_one_raises, tmp_path / "store"):
        process.join()


def test_expects_the_failure(tmp_path):
    with pytest.raises(mp.ProcessRaisedException):
        mp.spawn(last_one_raises, (tmp_path / "store",), nprocs=2)


def test_looks_at_a_plain_process(tmp_path):
    mp.set_start_method("spawn", force=True)
    processes = [mp.Process(target=last_one_raises, args=(rank, tmp_path / "store")) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 1]


def raises_with_work_in_flight(rank, file):
    join(rank, file)
    if rank == 0:
        time.sleep(600)
    dist.all_reduce(torch.ones(1), async_op=True)
    raise ValueError("the cause")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it hangs, with or without everyrank")
def test_raises_with_work_in_flight(tmp_path):
    mp.spawn(raises_with_work_in_flight, (tmp_path / "store",), nprocs=2)


def crash(rank):
    ctypes.string_at(0)


def test_crashes():
    mp.spawn(crash)


def dawdle(ready):
    ready.send(None) or time.sleep(600)


def test_gives_up():
    ours, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=dawdle, args=(theirs,))
    process.start()
    ours.recv()
    time.sleep(0.2)
    process.terminate()
    process.join()
    assert process.exitcode == 0


@instantiate_parametrized_tests
class Classic(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        if self._testMethodName == "test_may_die":
            self.skip_return_code_checks = [self.test_may_die.__wrapped__]
        self._spawn_processes()

    @parametrize("length", [1, 5])
    def test_sum(self, length):
        join(self.rank, self.file_name)
        values = torch.ones(length)
        dist.all_reduce(values)
        self.assertEqual(values.sum().item(), 2 * length)

    def test_skips(self):
        raise unittest.SkipTest("not here")

    def test_raises(self):
        self.assertEqual(self.rank, 0)

    def test_deadlock(self):
        both_receive(self.rank, self.file_name)

    def test_rank_1_is_killed(self):
        if self.rank:
            os.kill(os.getpid(), signal.SIGKILL)

    def test_may_die(self):
        sys.exit(3 * self.rank)


class Devices(DistributedTestBase):
    world_size = 2

    def test_device(self, device):
        self.assertEqual(device, "cpu")


instantiate_device_type_tests(Devices, globals(), only_for="cpu")


class Sharded(DTensorTestBase):
    world_size = 2
    device_type = "cpu"

    @with_comms
    def test_dtensor(self):
        from torch.distributed.tensor import Shard, distribute_tensor

        whole = torch.arange(4.0)
        self.assertEqual(distribute_tensor(whole, self.build_device_mesh(), [Shard(0)]).full_tensor(), whole)
