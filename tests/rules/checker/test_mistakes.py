"""Each kind of mistake, on real ranks and real gloo."""

import os
import re
import threading

import psutil
import pytest
import torch
import torch.distributed as dist
from support.mistakes import MISTAKES
from support.project import wait_for
from support.scripted_calls import CALL_CODES
from torch.nn.parallel import DistributedDataParallel as DDP

import everyrank


def failure(program, size=2, *args, **options):
    with pytest.raises(everyrank.WorldError) as caught:
        everyrank.run(program, size, args=args, **{"timeout": 50, "check": "strict", **options})
    return caught.value


@pytest.mark.parametrize("name", MISTAKES)
def test_the_mistake_is_named_with_its_lines(name):
    mistake = MISTAKES[name]
    error = failure(mistake.program, mistake.size, True)
    assert not isinstance(error, everyrank.WorldTimeoutError)
    assert [finding.code for finding in error.findings] == ([mistake.code] if mistake.code else [])
    assert mistake.says in str(error)
    if mistake.code:
        report = str(error.findings[0])
        assert str(error).startswith(report)
        assert set(mistake.guilty_lines) <= set(map(int, re.findall(r"mistakes\.py:(\d+)", report)))


@pytest.mark.parametrize("name", MISTAKES)
def test_its_twin_passes(name):
    if name.startswith("fsdp") and torch.__version__ < (2, 7):
        pytest.skip("FSDP2 does not run on the CPU")
    mistake = MISTAKES[name]
    assert (
        everyrank.run(mistake.program, mistake.size, args=(False,), check="strict") == [None] * mistake.size
    )


def test_every_code_has_a_mistake():
    assert {mistake.code for mistake in MISTAKES.values()} == {*CALL_CODES, None}


def test_a_warning_does_not_fail_by_default():
    with pytest.warns(everyrank.FindingWarning, match="never-awaited"):
        everyrank.run(MISTAKES["collective_never_awaited"].program, 2, args=(True,))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="freeing a gloo group that is at work can deadlock")
def test_a_rank_that_has_finished_still_serves_the_call_that_it_left_in_flight(tmp_path):
    leaving = tmp_path / "leaving"

    def program(world):
        pids = [os.getpid()]
        dist.broadcast_object_list(pids, src=0)
        if world.rank == 0:
            destroy = dist.destroy_process_group

            def announce_and_destroy():
                leaving.touch()
                destroy()

            dist.destroy_process_group = announce_and_destroy
        else:
            # Rank 0 has stopped waiting for its peers, and has gone as far as it will.
            first = psutil.Process(pids[0])
            assert wait_for(lambda: leaving.exists() and first.status() != psutil.STATUS_RUNNING)
        total = torch.ones(1)
        dist.all_reduce(total, async_op=world.rank == 0)
        return total.item()

    assert everyrank.run(program, 2, ignore=["never-awaited"])[1] == 2


def test_a_stopped_rank_is_not_blamed_for_the_handles_that_it_held():
    def program(world):
        other = dist.new_group()
        for work in [dist.all_reduce(torch.ones(1), group=other, async_op=True) for _ in range(3)]:
            dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM)
            threading.Event().wait()
            work.wait()

    assert [finding.code for finding in failure(program).findings] == ["argument-mismatch"]


def test_nor_is_a_rank_whose_earlier_wait_raised(tmp_path):
    started = tmp_path / "started"

    def program(world):
        dist.barrier()
        if world.rank:
            assert wait_for(started.exists)
            os._exit(3)
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
        started.touch()
        for work in works:
            work.wait()

    error = failure(program)
    assert error.outcomes[1].exit_code == 3 and not error.findings


@pytest.mark.parametrize("options", [{"ignore": ["argument-mismatch"]}, {"check": "off"}])
def test_a_finding_can_be_silenced(options):
    assert everyrank.run(MISTAKES["unequal_reduce_ops"].program, 2, args=(True,), **options) == [None, None]


def test_a_compiled_graph_is_seen_and_stays_whole():
    def program(world):
        def step(x):
            return torch.distributed._functional_collectives.all_reduce(x + 1, "sum", dist.group.WORLD) * 2

        x = torch.ones(2, dtype=torch.int32 if world.rank else torch.float32)
        torch.compile(step, fullgraph=True, backend="aot_eager")(x).tolist()

    [finding] = failure(program).findings
    assert finding.code == "argument-mismatch"
    # On torch 2.6 the report has the line alone.
    assert ("in step" if torch.__version__ < "2.7" else "in step   (inside a compiled graph)") in str(finding)


def test_a_wait_for_a_communication_hook_is_seen():
    def program(world):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        model, other = DDP(torch.nn.Linear(2, 1)), dist.new_group()
        model.register_comm_hook(None, allreduce_hook)
        if world.rank == 0:
            model(torch.ones(2)).sum().backward()
        dist.barrier(other)

    assert [finding.code for finding in failure(program).findings] == ["deadlock"]


def test_the_exception_behind_a_barrier_in_finally_is_shown():
    def program(world):
        try:
            if world.rank == 0:
                raise KeyError("lr")
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()

    assert "while handling KeyError: 'lr'" in str(failure(program).findings[0])


def test_a_short_timeout_that_the_test_did_not_expect_is_explained():
    def program(world):
        from datetime import timedelta

        dist.barrier()
        dist.irecv(torch.empty(1), src=1 - world.rank).wait(timedelta(seconds=4))

    assert [finding.code for finding in failure(program).findings] == ["deadlock"]


@pytest.mark.parametrize("name", ["uneven_batches", "only_on_rank_0"])
def test_a_connection_that_a_finished_rank_closed_is_explained(name):
    def program(world):
        MISTAKES[name].program(world, True)
        dist.destroy_process_group()

    assert [finding.code for finding in failure(program).findings] == ["peer-finished"]


def test_what_cannot_be_proved_times_out_with_the_last_calls():
    def program(world):
        dist.barrier()
        if world.rank == 1:
            threading.Event().wait()
        dist.all_reduce(torch.ones(1))

    error = failure(program, timeout=5)
    assert isinstance(error, everyrank.WorldTimeoutError)
    assert not error.findings
    assert "not yet made by rank 1" in str(error)
