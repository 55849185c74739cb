"""The one way to name modules, and the one way to find tensors."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from everyrank._rank.inspection.modules import LiveModules, named_tensors
from everyrank._rank.inspection.tensors import tensors_in


def test_wrappers_leave_no_trace_in_names():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    bare = list(model.state_dict())
    model[0] = checkpoint_wrapper(model[0])
    assert [name for name, _ in named_tensors(nn.DataParallel(model))] == bare


def test_a_parameter_leads_to_the_largest_model_that_holds_it():
    first, second = nn.Sequential(nn.Sequential(nn.Linear(2, 2))), nn.Linear(2, 2)
    ids = [id(second.bias), id(first[0][0].bias), id(first[0][0].weight), id(torch.ones(1))]
    assert LiveModules().holding(ids) == [second, first]


def test_tensors_are_found_with_no_call_of_the_users_code():
    def forbidden(*args):
        raise AssertionError

    methods = dict.fromkeys(("__iter__", "__len__", "__getitem__", "items", "values"), forbidden)
    hostile = {base: type("Hostile", (base,), methods) for base in (dict, list, collections.UserDict)}
    x, loop = torch.ones(1), []
    loop.append(loop)
    batch = hostile[collections.UserDict](a=hostile[list]([1, x]), b=hostile[dict](c=(x,)), loop=loop)
    value = dataclasses.make_dataclass("Output", ["batch"], slots=True)(batch)
    assert [path for path, _ in tensors_in(value, "out")] == ["out.batch.a.1", "out.batch.b.c.0"]


@pytest.mark.ranks(2, check="off")
def test_the_search_for_tensors_survives_those_that_gloo_is_freeing():
    from everyrank._rank.inspection.modules import live

    kept = torch.ones(4)
    for _ in range(20):
        torch.distributed.all_reduce(torch.ones(4), async_op=True)
        sizes = {
            id(each): each.untyped_storage().nbytes() for each in live(torch.Tensor) if not each.is_sparse
        }
        assert sizes[id(kept)] == 16
    torch.distributed.barrier()
