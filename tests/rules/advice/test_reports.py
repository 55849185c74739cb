"""The closing line, what survives a killed rank, and the causes that are added to the checker's findings."""

import sys

import pytest
import torch
import torch.distributed as dist
from support.project import Project
from support.training import DDP, F, batches, findings, nn

from everyrank._core.model.observed import Observed
from everyrank._rules.advice.observations import FileAccess, Step
from everyrank._rules.advice.rules import advise

SCRIPT = """
    import torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, rows = torch.nn.Linear(4, 1, bias=False), torch.randn(23, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in DataLoader(rows, 4, sampler=DistributedSampler(rows)):
        model(x).square().mean().backward()
        dist.all_reduce(model.weight.grad)
        optimizer.step()
    for held_out in (rows[:7], rows[:8]):
        list(DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False)))
    dist.destroy_process_group()
"""
KILLING = """
    import multiprocessing, signal, sys, torch, torch._dynamo, torch.distributed as dist

    def work(rank, done, store, destroys):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(5, 4, 8, generator=torch.Generator().manual_seed(0)):
            model(x).square().mean().backward()
            optimizer.step()
        model.module.bias.data += rank
        if destroys:
            dist.destroy_process_group()
        done.put(rank)
        signal.pause()

    context = multiprocessing.get_context("fork")
    done = context.Queue()
    given = done, sys.argv[1], sys.argv[2:]
    workers = [context.Process(target=work, args=(rank, *given)) for rank in range(2)]
    [one.start() for one in workers], [done.get() for _ in workers]
    [one.kill() for one in workers], [one.join() for one in workers]
"""


def test_run_ends_with_a_note_and_what_it_observed(tmp_path):
    run = Project(tmp_path, train=SCRIPT).python("-m", "everyrank", "run", "--check=all", "train.py")
    assert (run.code, run.output.splitlines()[-2:]) == (
        0,
        [
            "Note: the DistributedSampler at train.py:14 in <module> padded a validation set of 7 rows to 8, "
            "by repeating some. A metric must not count those rows.",
            "everyrank: observed 2 ranks, 3 collectives (48 bytes), 3 optimizer steps and 5 batches.",
        ],
    )
    assert run.output.count("Note:") == 1


@pytest.mark.parametrize(("destroys", "code"), [(True, "replicas-drift"), (False, "not-observed")])
def test_what_was_observed_survives_workers_that_are_killed(tmp_path, destroys, code):
    command = [sys.executable, "killing.py", str(tmp_path / "store"), *(["destroys"] if destroys else [])]
    run = Project(tmp_path, killing=KILLING).python("-m", "everyrank", "exec", "--check=all", "--", *command)
    assert run.code == 1 and f"see [same-batches], [{code}] above" in run.output, run.output
    assert run.output.endswith("5 optimizer steps and 5 batches.\n")


def test_only_ranks_that_trained_leave_a_gap_when_they_are_killed():
    wrote, stepped = FileAccess("/a", "append", ()), Step(("SGD", 0), 1, ())
    assert advise([[wrote], [wrote]], (), killed=(0, 1)) == []
    assert [one.code for one in advise([[stepped], [stepped]], (), killed=(0, 1))] == ["not-observed"]


def test_totals():
    one = Observed(2, 3, 1500, 1, 1, training=True)
    assert (
        str(one + one)
        == "everyrank: observed 4 ranks, 6 collectives (2.9 KiB), 2 optimizer steps and 2 batches."
    )
    assert (
        str(Observed(1, 1, 1))
        == "everyrank: observed 1 rank and 1 collective (1 byte). Training was not observed."
    )
    assert str(Observed()) == "everyrank: observed nothing."


def a_buffer_that_differs(world, from_the_start):
    model = nn.Linear(4, 1)
    model.register_buffer("mean", torch.zeros(4))
    model.register_buffer("table", torch.zeros(3 + world.rank * from_the_start))
    wrapped = DDP(model)
    for x, _ in batches(world.rank):
        wrapped(x).sum().backward()
        model.table = torch.zeros(3 + world.rank)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_a_mismatch_in_ddps_broadcast_names_the_buffer(from_the_start):
    (finding,) = findings(a_buffer_that_differs, from_the_start)
    assert finding.code == "argument-mismatch" and "rank 1  the buffer table has the shape [4]" in str(
        finding
    )
    assert "mean" not in str(finding) and "pad" not in str(finding)


def a_step_that_communicates(world, overflowing):
    class Sharing(torch.optim.SGD):
        def step(self):
            dist.broadcast(torch.ones(1), 0)

    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu")
    optimizer = Sharing(model.parameters())
    for step, (x, y) in enumerate(batches(world.rank), 1):
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        if step == 2 and world.rank in overflowing:
            model.bias.grad.fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        dist.barrier()
    dist.barrier() if world.rank else dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("overflowing", [(1,), (0, 1)])
def test_a_mismatch_tells_of_a_step_that_only_some_ranks_skipped(overflowing):
    (finding,) = findings(a_step_that_communicates, overflowing)
    assert finding.code == "collective-mismatch"
    assert ("GradScaler" in str(finding)) == ("rank 1  a GradScaler skipped step 2" in str(finding))
    assert ("GradScaler" in str(finding)) == (overflowing == (1,))
