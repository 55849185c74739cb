"""A rank's `numpy.random` is copied only when it must be, which must change none of its draws."""

import numpy as np
import pytest
import torch.distributed as dist

import everyrank


def late_and_odd(world):
    """numpy makes normal variates in pairs, and holds the second back."""
    dist.barrier()
    dist.barrier()
    for _ in range(3):
        yield np.random.standard_normal(world.rank).tolist()
        dist.barrier()


def held_back_variate_restored(world):
    np.random.standard_normal()
    saved = np.random.get_state()
    for _ in range(3):
        yield np.random.standard_normal()
        dist.barrier()
        dist.barrier()
        np.random.set_state(saved)
        dist.barrier()


def another_generator(world):
    dist.barrier()
    if world.rank == 1:
        np.random.set_bit_generator(np.random.PCG64(7))
    for _ in range(3):
        dist.barrier()
        yield np.random.standard_normal()


@pytest.mark.parametrize("draws", [late_and_odd, held_back_variate_restored, another_generator])
def test_draws_are_those_of_processes(draws):
    def body(world):
        return list(draws(world))

    assert everyrank.run(body, 3, engine="thread") == everyrank.run(body, 3, engine="fork")
