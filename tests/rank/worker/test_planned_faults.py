import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank import Fault

# torch 2.6 can deadlock in destroy_process_group() if a thread of gloo's holds a tensor's last reference.
KEPT = torch.zeros(1)


def steps(world, group=None):
    """How many of three steps this rank completed, and what ended them."""
    for step in range(3):
        try:
            dist.all_reduce(KEPT, group=group)
        except (RuntimeError, OSError) as error:
            return step, type(error).__name__
    return 3, None


def test_the_survivors_decide_after_a_kill():
    survivor, victim = everyrank.run(steps, 2, faults=Fault("kill", rank=1, at=2))
    assert survivor[0] == 1 and victim is None


def test_a_survivor_that_does_not_cope_fails_the_test():
    with pytest.raises(
        everyrank.RankFailedError, match=r"(?s)Rank 0 of 2 failed.*As planned: the kill of rank 1"
    ):
        everyrank.run(lambda world: dist.barrier(), 2, faults=Fault("kill", rank=1))


def test_a_stalled_rank_is_left_to_the_survivors_timeout():
    def body(world):
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        return steps(world, group)

    survivor, victim = everyrank.run(body, 2, faults=Fault("stall", rank=1, at=3))
    assert survivor[0] == 2 and victim is None


def test_a_delay_holds_the_call_that_it_names():
    def body(world):
        dist.barrier()
        began = time.monotonic()
        dist.all_reduce(torch.ones(1))
        return time.monotonic() - began

    assert everyrank.run(body, 2, faults=Fault("delay", rank=1, op="all_reduce", seconds=1))[1] >= 1


def test_an_error_takes_the_place_of_the_call():
    def body(world):
        first = steps(world)
        return first if world.rank == 0 else (first, steps(world))

    fault = Fault("error", rank=1, error=OSError("cable"))
    assert everyrank.run(body, 2, faults=fault) == [(3, None), ((0, "OSError"), (3, None))]


def test_a_fault_that_never_fires_fails_the_test():
    with pytest.raises(everyrank.RankFailedError, match="kill of rank 0 at its call number 4 never happened"):
        everyrank.run(steps, 2, faults=Fault("kill", rank=0, at=4))


def test_somebody_must_survive():
    with pytest.raises(everyrank.RankFailedError, match="left no rank"):
        everyrank.run(steps, 1, faults=Fault("kill", rank=0))


def test_an_unplanned_death_is_still_a_failure():
    def body(world):
        steps(world)
        os._exit(0)

    with pytest.raises(everyrank.RankCrashedError, match="Rank 0 of 2 exited"):
        everyrank.run(body, 2, faults=Fault("kill", rank=1))


def test_a_restarted_rank_meets_the_survivors_in_their_next_group():
    def body(world):
        restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if not restarts and steps(world)[0] < 3:
            dist.destroy_process_group()
            dist.init_process_group("gloo")
        return restarts, steps(world)

    assert everyrank.run(body, 2, faults=Fault("kill", rank=1, at=2, restart=True)) == [
        (0, (3, None)),
        (1, (3, None)),
    ]


def test_all_ranks_can_be_restarted_more_than_once():
    faults = [Fault("kill", rank=0, at=1, restart="all"), Fault("kill", rank=1, at=3, restart="all")]
    counts = everyrank.run(
        lambda world: (steps(world), os.environ["TORCHELASTIC_RESTART_COUNT"]), 2, faults=faults
    )
    assert counts == [((3, None), "2")] * 2


@pytest.mark.parametrize("mistake", ["assertion", "mismatch"])
def test_a_restart_does_not_bury_what_failed_before_it(mistake):
    def body(world):
        first_try = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        differs = first_try and world.rank == 0
        dist.all_reduce(
            torch.ones(1), dist.ReduceOp.MAX if differs and mistake == "mismatch" else dist.ReduceOp.SUM
        )
        assert not (differs and mistake == "assertion")
        dist.barrier()

    with pytest.raises(everyrank.RankFailedError):
        everyrank.run(body, 2, faults=Fault("kill", rank=1, at=2, restart="all"))


@pytest.fixture
def talks():
    dist.barrier()


@pytest.mark.ranks(2, engine="pool", faults=Fault("kill", rank=1))
def test_the_marker_counts_from_the_body(world, talks):
    assert steps(world)[0] == 0


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: Fault("kil", rank=0), "Did you mean 'kill'"),
        (lambda: Fault("kill", rank=0, at=0), "from 1"),
        (lambda: Fault("delay", rank=0), "positive seconds"),
        (lambda: Fault("stall", rank=0, restart=True), 'goes with Fault\\("kill"\\)'),
        (lambda: Fault("error", rank=0, error=OSError), "takes an exception"),
        (lambda: Fault("kill", rank=2), "needs more than 2 ranks"),
        (lambda: Fault("kill", rank=0, op="allreduce"), "Did you mean 'all_reduce'"),
        (lambda: "kill", "takes an everyrank.Fault"),
    ],
)
def test_misuse(make, phrase):
    with pytest.raises(everyrank.UsageError, match=phrase):
        everyrank.run(steps, 2, faults=make())
