"""COUNT tests of a DDP step on SIZE ranks, for the marker, for unittest and for `run()`."""

import os

import bodies
import pytest

import everyrank

COUNT, SIZE = int(os.environ["COUNT"]), int(os.environ["SIZE"])


@pytest.mark.ranks(SIZE)
@pytest.mark.parametrize("turn", range(COUNT))
def test_marked(turn):
    bodies.ddp()


@pytest.mark.parametrize("turn", range(COUNT))
def test_unmarked(turn):
    pass


class Case(everyrank.DistributedTestCase):
    world_size = SIZE
    vars().update({f"test_{turn}": lambda self: bodies.ddp() for turn in range(COUNT)})


if __name__ == "__main__":
    for _ in range(COUNT):
        everyrank.run(lambda world: bodies.ddp(), SIZE)
