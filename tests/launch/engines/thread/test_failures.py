"""Whatever goes wrong in a thread, the verdict is true and names the rank."""

import ctypes
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank._core.model.outcomes import Status

SHARED = torch.ones(2)


def failure(body, size=3, kind=everyrank.WorldError, **keywords):
    with pytest.raises(kind) as caught:
        everyrank.run(body, size, **{"engine": "thread", "timeout": 120, **keywords})
    return caught.value


def statuses(error):
    return [outcome.status for outcome in error.outcomes]


def different_collectives(world):
    dist.broadcast(torch.ones(3), 0) if world.rank == 0 else dist.barrier()


def different_ops(world):
    dist.all_reduce(torch.ones(3), dist.ReduceOp.MAX if world.rank else dist.ReduceOp.SUM)


def different_splits(world):
    dist.all_to_all_single(torch.empty(3), torch.ones(3), [1, 1, 1], [2, 1, 0])


def only_on_one_rank(world):
    if world.rank == 0:
        dist.barrier()


def all_receive_first(world):
    dist.recv(torch.empty(1), (world.rank - 1) % world.size)
    dist.send(torch.ones(1), (world.rank + 1) % world.size)


def different_groups(world):
    dist.new_group([0, 1] if world.rank == 0 else [1, 2])


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (different_collectives, "collective-mismatch"),
        (different_ops, "argument-mismatch"),
        (different_splits, "argument-mismatch"),
        (only_on_one_rank, "peer-finished"),
        (all_receive_first, "deadlock"),
        (different_groups, "group-mismatch"),
    ],
)
def test_findings_have_their_code_and_line(body, code):
    error = failure(body, kind=everyrank.RankFailedError)
    assert [finding.code for finding in error.findings] == [code]
    assert f"in {body.__name__}" in str(error)


def never_awaited(world):
    dist.all_reduce(torch.ones(1), async_op=True)


def written_in_flight(world):
    value = torch.ones(1)
    work = dist.all_reduce(value, async_op=True)
    value += 1
    work.wait()


@pytest.mark.parametrize("body", [never_awaited, written_in_flight])
def test_warnings_fail_only_when_strict(body):
    code = body.__name__.replace("_", "-")
    with pytest.warns(everyrank.FindingWarning, match=code):
        everyrank.run(body, 2, engine="thread")
    assert [finding.code for finding in failure(body, check="strict").findings] == [code]


def test_writing_beside_a_tensor_in_flight_is_no_finding():
    def body(world):
        buffer = torch.ones(2)
        work = dist.all_reduce(buffer[:1], async_op=True)
        buffer[1] = 5
        work.wait()
        return buffer.tolist()

    assert everyrank.run(body, 2, engine="thread", check="strict") == [[2, 5]] * 2


def test_without_checking_a_deadlock_is_still_instant():
    error = failure(all_receive_first, kind=everyrank.WorldTimeoutError, check="off", timeout=1e5)
    assert "would wait for ever" in str(error)
    assert "dist.recv(" in str(error)


def test_without_checking_a_mismatch_still_fails():
    assert "differ in their operation" in str(failure(different_collectives, check="off"))


def test_the_failing_rank_leads_and_each_has_its_output():
    def body(world):
        print("from", world.rank)
        if world.rank == 1:
            raise KeyError("mine")
        dist.barrier()

    error = failure(body, kind=everyrank.RankFailedError)
    assert str(error).startswith("Rank 1 of 3 failed: KeyError")
    assert isinstance(error.__cause__, KeyError)
    assert statuses(error) == [Status.STOPPED, Status.FAILED, Status.STOPPED]
    assert [outcome.stdout for outcome in error.outcomes] == ["from 0\n", "from 1\n", "from 2\n"]
    assert not error.findings


@pytest.mark.parametrize(
    ("end", "code"),
    [(lambda: os._exit(0), 0), (lambda: sys.exit(0), 0), (lambda: ctypes.string_at(0), -signal.SIGSEGV)],
    ids=["_exit", "exit", "segfault"],
)
def test_a_rank_that_dies_is_named(end, code):
    def body(world):
        dist.barrier()
        if world.rank == 1:
            print("last words")
            end()

    error = failure(body, kind=everyrank.RankCrashedError)
    assert str(error).startswith("Rank 1 of 3 ")
    assert (error.outcomes[1].exit_code, error.outcomes[1].stdout) == (code, "last words\n")
    assert code == 0 or "in body" in error.outcomes[1].details
    assert everyrank.run(lambda world: world.rank, 2, engine="thread") == [0, 1]


def spin():
    while True:
        pass


def block():
    threading.Event().wait()


def hold_the_interpreter():
    ctypes.PyDLL(None).sleep(1000)


@pytest.mark.parametrize("stall", [spin, block, hold_the_interpreter])
def test_a_rank_that_keeps_the_turn_times_out(stall):
    def body(world):
        if world.rank == 1:
            stall()
        dist.barrier()

    # So that the short timeout is not spent on starting a carrier.
    everyrank.run(lambda world: None, 1, engine="thread")
    error = failure(body, kind=everyrank.WorldTimeoutError, timeout=2)
    assert str(error).startswith("Rank 1 of 3 timed out after 2 s")
    assert stall.__name__ in error.outcomes[1].details


@pytest.mark.parametrize("stall", [spin, block, lambda: time.sleep(1e4)], ids=["spin", "block", "sleep"])
def test_a_failure_is_not_kept_waiting(stall):
    def body(world):
        assert world.rank != 0
        stall()

    error = failure(body, 2, everyrank.RankFailedError, timeout=1e5)
    assert statuses(error) == [Status.FAILED, Status.STOPPED]


def in_a_thread(world):
    pool = ThreadPoolExecutor()
    assert pool.submit(dist.get_rank).result() == world.rank
    # Nobody looks at what became of it.
    pool.submit(dist.barrier).exception()


def with_one_tensor(world):
    """A lambda would take a copy of it to each rank."""
    dist.all_reduce(SHARED)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (in_a_thread, "only the rank's own thread"),
        (with_one_tensor, "the very same tensor"),
        (
            lambda world: torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)),
            "torch.compile cannot",
        ),
    ],
    ids=["thread", "shared", "compile"],
)
def test_what_cannot_work_says_so(body, words):
    cause = failure(body).__cause__
    assert isinstance(cause, everyrank.UsageError)
    assert words in str(cause)
