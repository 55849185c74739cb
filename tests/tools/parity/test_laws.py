"""Over generated training programs: capturing changes nothing, and the verdict is that of float64 runs.

PARITY_SEED and PARITY_PROGRAMS draw others, and more.
"""

import os
import random

import pytest
import torch
from support.generated_training import CHOICES, programs
from tools.parity import many_runs

import everyrank
from everyrank._tools.parity.capturing import Capturer
from everyrank._tools.parity.explanation import explain

SEED, COUNT = int(os.environ.get("PARITY_SEED", 0)), int(os.environ.get("PARITY_PROGRAMS", 10))
SIZE = 2 + SEED % 2
FAULTS = "factor", "one_gradient", "norm_twice", "same_data", "unreduced", "learning_rate", "one_element"
# Older versions of torch cannot run `fully_shard` on the CPU.
WRAPPERS = tuple(w for w in CHOICES["wrapper"] if w != "fsdp2" or hasattr(torch.cpu.Stream, "record_event"))

OBSERVED = programs(COUNT, SEED, wrapper=WRAPPERS, dropout=0.1, steps=2)
FAULTY = programs(COUNT, SEED + 1000, wrapper=WRAPPERS, fault=FAULTS, fault_step=(0, 1), steps=2)
JUDGED = [each for program in FAULTY for each in (program.but(fault=None, fault_step=0), program)]


def run(program, world):
    torch.compiler.reset()
    random.seed(0)
    return program(world)


def with_and_without(world, folder):
    pairs = []
    for program in OBSERVED:
        plain, capturer = run(program, world), Capturer(folder)
        with capturer.watching():
            watched = run(program, world)
        pairs.append((plain, watched, capturer.finish()))
    return pairs


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("captures"))
    return everyrank.run(with_and_without, SIZE, args=(folder,), **many_runs.QUIET)


@pytest.mark.parametrize("at", range(COUNT), ids=map(str, OBSERVED))
def test_capturing_changes_nothing(observed, at):
    for plain, watched, capture in (pairs[at] for pairs in observed):
        assert capture.steps == 2 and not capture.faults
        torch.testing.assert_close(watched.weights, plain.weights, rtol=0, atol=0)
        assert watched._replace(weights=None) == plain._replace(weights=None)


def exactly(world, some):
    # The first FSDP's own clipping refuses float64.
    exact = {p: p.but(dtype=torch.float64, compile=False, clipping=p.clipping and "by_hand") for p in some}
    return {program: run(exact[program], world) for program in some}


@pytest.fixture(scope="module")
def truth():
    """Whether a program computes the same on the ranks as in one process."""
    [alone] = everyrank.run(exactly, 1, args=(JUDGED[::2],), **many_runs.QUIET)
    ranks = everyrank.run(exactly, SIZE, args=(JUDGED,), **many_runs.QUIET)

    def agrees(program):
        wanted = alone[program.but(fault=None, fault_step=0)]
        return all(
            found.norms == pytest.approx(wanted.norms, rel=1e-9)
            and all(torch.allclose(own, wanted.weights[name], 0, 1e-9) for name, own in found.weights.items())
            for found in (results[program] for results in ranks)
        )

    return agrees


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    references, judged = ({program: program for program in some} for some in (JUDGED[::2], JUDGED))
    return many_runs.Runs(references, judged, SIZE, tmp_path_factory.mktemp("captures"))


@pytest.mark.parametrize("program", JUDGED, ids=str)
def test_the_verdict_is_the_truth(runs, truth, program):
    comparison = runs.compare(program.but(fault=None, fault_step=0), program)
    assert comparison.differs != truth(program), explain(comparison)
    assert comparison.differs or not comparison.is_incomplete, explain(comparison)


def test_both_verdicts_are_drawn(truth):
    assert all(map(truth, JUDGED[::2])) and sum(not truth(program) for program in FAULTY) > COUNT / 2
