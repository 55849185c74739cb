"""The races that users really have. A plain run usually wins each; `fixed=True` is the corrected twin."""

import shutil
import time

import torch
import torch.distributed as dist


def work(seconds=0.03):
    time.sleep(seconds)


def file_read_without_a_barrier(world, folder, fixed):
    dist.barrier()
    if world.rank == 0:
        (folder / "vocabulary").write_text("words")
    else:
        work()
    if fixed:
        dist.barrier()
    assert (folder / "vocabulary").read_text() == "words"


def folder_removed_while_peers_write(world, folder, fixed):
    (folder / "checkpoint").mkdir(exist_ok=True)
    dist.barrier()
    (folder / "checkpoint" / str(world.rank)).write_text("shard")
    if fixed:
        dist.barrier()
    if world.rank == 0:
        work()
        shutil.rmtree(folder / "checkpoint")


def result_read_before_its_wait(world, folder, fixed):
    total = torch.ones(1)
    pending = dist.all_reduce(total, async_op=True)
    work()
    if fixed:
        pending.wait()
    seen = total.item()
    pending.wait()
    assert seen == world.size


def sender_of_a_receive_from_anyone_assumed(world, folder, fixed):
    if world.rank > 0:
        work(0.03 * (world.rank - 1))
        dist.send(torch.tensor(world.rank), 0)
        return
    for expected in range(1, world.size):
        value = torch.tensor(0)
        sender = dist.recv(value)
        assert value == (sender if fixed else expected)


RACES = (
    file_read_without_a_barrier,
    folder_removed_while_peers_write,
    result_read_before_its_wait,
    sender_of_a_receive_from_anyone_assumed,
)
