"""What the in-memory backend cannot do fails the test, and says so."""

import pytest
import torch
import torch.distributed as dist

import everyrank


def arithmetic_that_the_cpu_lacks(world):
    dist.all_reduce(torch.ones(2).to(torch.float8_e4m3fn), dist.ReduceOp.MAX)


def a_group_of_another_backend(world):
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="fake"))


def a_list_that_is_too_long(world):
    dist.all_gather([torch.empty(1)] * 3, torch.ones(1))


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (arithmetic_that_the_cpu_lacks, "cannot do this all_reduce"),
        (a_group_of_another_backend, "only its own stand-in for gloo"),
        (a_list_that_is_too_long, "the list needs 2 tensors, not 3"),
    ],
)
def test_it_fails_and_names_the_cause(program, words):
    with pytest.raises((everyrank.WorldError, everyrank.UsageError), match=words):
        everyrank.run(program, 2, engine="thread")
