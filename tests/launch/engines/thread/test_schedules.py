"""Seeded schedules find each kind of race, repeat, and never fail a correct program."""

import random
import shutil

import pytest
import torch
import torch.distributed as dist
from support import races
from torch.nn.parallel import DistributedDataParallel

import everyrank

SCHEDULES = range(1, 21)


def file_without_barrier(world, folder, correct):
    dist.barrier()
    if world.rank == 0:
        (folder / "data").write_text("ready")
    if correct:
        dist.barrier()
    assert (folder / "data").read_text() == "ready"


def folder_removed_early(world, folder, correct):
    dist.barrier()
    (folder / f"shard {world.rank}").touch()
    if correct:
        dist.barrier()
    if world.rank == world.size - 1:
        shutil.rmtree(folder)


def result_read_early(world, folder, correct):
    total = torch.ones(1)
    work = dist.all_reduce(total, async_op=True)
    dist.barrier(dist.new_group())
    if correct:
        work.wait()
    seen = total.item()
    work.wait()
    assert seen == world.size


def sender_assumed(world, folder, correct):
    if world.rank:
        dist.send(torch.tensor([world.rank]), 0)
        return
    senders = [dist.recv(torch.tensor([0])) for _ in range(1, world.size)]
    assert (sorted(senders) if correct else senders) == [1, 2]


RACES = {
    file_without_barrier: "held after barrier() at",
    folder_removed_early: "held after barrier() at",
    result_read_early: "did nothing until it was waited for",
    sender_assumed: "got the message of rank 2",
}


def attempt(race, tmp_path_factory, *, correct=False, **schedule):
    try:
        everyrank.run(race, 3, args=(tmp_path_factory.mktemp("race"), correct), engine="thread", **schedule)
    except everyrank.RankFailedError as error:
        return str(error).partition("In this schedule:")[2] or "no note"
    return None


@pytest.mark.parametrize("race", RACES)
def test_a_race_is_found_and_repeats(race, tmp_path_factory):
    assert attempt(race, tmp_path_factory) is None
    reports = ((number, attempt(race, tmp_path_factory, schedule=number)) for number in SCHEDULES)
    number, report = next((number, report) for number, report in reports if report)
    assert RACES[race] in report
    assert attempt(race, tmp_path_factory, schedule=number) == report


@pytest.mark.parametrize("race", races.RACES)
def test_a_short_sleep_does_not_hide_a_race(race, tmp_path_factory):
    assert attempt(race, tmp_path_factory) is None
    assert any(attempt(race, tmp_path_factory, schedule=number) for number in SCHEDULES)


@pytest.mark.parametrize("race", [*RACES, *races.RACES])
def test_its_correct_twin_always_passes(race, tmp_path_factory):
    for number in SCHEDULES:
        assert attempt(race, tmp_path_factory, correct=True, schedule=number, check="strict") is None


def test_schedules_differ_and_results_do_not():
    def body(world):
        model = DistributedDataParallel(torch.nn.Linear(2, 2), bucket_cap_mb=1e-5)
        for _ in range(2):
            model(torch.rand(2)).sum().backward()
        first, second, received = torch.rand(2), torch.rand(2), torch.empty(2)
        works = [dist.all_reduce(tensor, async_op=True) for tensor in (first, second)]
        works += [dist.isend(torch.rand(2), (world.rank + 1) % 3), dist.irecv(received, (world.rank - 1) % 3)]
        for work in reversed(works):
            work.wait()
        turn = dist.distributed_c10d._get_default_store().add("turns", 1)
        return turn, torch.stack([model.module.bias.grad, first, second, received]).tolist()

    runs = [everyrank.run(body, 3, engine="thread", schedule=number, check="strict") for number in SCHEDULES]
    assert len({tuple(turn for turn, _ in results) for results in runs}) > 3
    plain = [values for _, values in everyrank.run(body, 3, engine="thread")]
    assert all([values for _, values in results] == plain for results in runs)


def test_ranks_draw_the_numbers_that_processes_would():
    def body(world):
        first = torch.rand(1).item()
        dist.barrier()
        return first, torch.rand(1).item(), random.random()

    assert everyrank.run(body, 2, engine="thread") == everyrank.run(body, 2)
