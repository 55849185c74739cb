"""What holds for every training program, tried on generated ones. `EVERYRANK_TEST_SEED` draws others."""

import os
import random

import pytest
import torch
from support.generated_training import Result, programs

import everyrank
from everyrank._front.api.run import run_job
from everyrank._front.api.specs import make_spec
from everyrank._launch.engines.runner import function_job

SEED = int(os.environ.get("EVERYRANK_TEST_SEED", 0))
WRAPPERS = ("ddp", "fsdp1", "pipeline", "by_hand", *(["fsdp2"] if torch.__version__ >= "2.7" else []))
REPLICATED = ("ddp", "by_hand")


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """Ranks are forked with what this process has imported."""
    for name in ("_dynamo", "distributed.fsdp", "distributed.optim", "distributed.pipelining"):
        __import__(f"torch.{name}")


def run(program, size=2, **keywords):
    verdict = run_job(function_job(program, (), None), make_spec(size, {}, **keywords), "generated")
    assert verdict.status == "passed", verdict
    return verdict, [outcome.result for outcome in verdict.outcomes]


def codes(verdict):
    return [finding.code for finding in (*verdict.findings, *verdict.advice)]


def exactly(result):
    weights = {name: weight.tolist() for name, weight in result.weights.items()}
    return dict(zip(Result._fields, (weights, *result[1:]), strict=True))


@pytest.mark.parametrize("program", programs(15, SEED, wrapper=WRAPPERS, dropout=(0.0, 0.25)), ids=str)
def test_observing_a_correct_program_changes_nothing_and_gives_no_advice(program):
    verdict, observed = run(program)
    assert list(map(exactly, observed)) == list(map(exactly, run(program, ignore="advice")[1]))
    assert codes(verdict) == []
    assert (verdict.observed.ranks, verdict.observed.steps) == (2, program.steps)
    if program.loader != "list" or program.wrapper != "pipeline":
        assert verdict.observed.batches == program.steps * program.accumulation


def with_a_fault(program):
    chance = random.Random(program.seed)
    steps = chance.choice((1, 3, 7, 21))
    return program.but(steps=steps, fault_step=chance.randrange(steps), width=chance.choice((6, 96)))


DRIFTS = ("unreduced", "lone_step", "learning_rate", "one_element")
DRIFTING = programs(30, SEED, wrapper=REPLICATED, fault=DRIFTS, compile=False, workers=0)


@pytest.mark.parametrize("program", list(map(with_a_fault, DRIFTING)), ids=str)
def test_drift_is_told_exactly_if_the_replicas_end_unequal(program):
    verdict, (first, *others) = run(program, size=2 + program.seed % 2)
    equal = all(
        torch.equal(weight, other.weights[name]) for name, weight in first.weights.items() for other in others
    )
    assert set(codes(verdict)) == (set() if equal else {"replicas-drift"})


DIVIDING = tuple(wrapper for wrapper in WRAPPERS if wrapper != "pipeline")


@pytest.mark.parametrize(
    "program",
    programs(8, SEED, wrapper=DIVIDING, fault="same_data", dropout=(0.0, 0.25), compile=False),
    ids=str,
)
def test_data_that_is_not_divided_is_found(program):
    assert codes(run(program)[0]) == ["same-batches"]


@pytest.mark.parametrize(
    "program",
    programs(5, SEED, wrapper=WRAPPERS, fault="not_finite", fault_step=(0, 1, 2), compile=False),
    ids=str,
)
def test_the_first_loss_that_is_not_finite_is_found(program):
    with pytest.raises(everyrank.RankFailedError) as caught:
        everyrank.run(program, 2, check="all")
    expected = f"The loss is not finite on rank 1, first in step {program.fault_step + 1}."
    assert [finding.summary for finding in caught.value.findings] == [expected]
