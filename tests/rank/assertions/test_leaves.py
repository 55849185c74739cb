"""What counts as the same value. No ranks are needed to say that."""

import collections
import dataclasses
import datetime
import decimal
import enum
import pathlib
import random
import re
import threading

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from everyrank import UsageError
from everyrank._rank.assertions.distance import _DEFAULTS, Tolerance, first_difference
from everyrank._rank.assertions.leaves import flatten

NAN = float("nan")
EXACT = Tolerance(0, 0, equal_nan=True)
DEFAULT = Tolerance(None, None, equal_nan=False)


@dataclasses.dataclass
class Config:
    rate: float
    rank: int = dataclasses.field(default=0, compare=False)


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Mode(enum.IntEnum):
    A = 1
    B = 2


class Counting(nn.Module):
    def __init__(self, steps=0, scratch=0.0):
        super().__init__()
        self.steps = steps
        self.register_buffer("scratch", torch.tensor(scratch), persistent=False)

    def get_extra_state(self):
        return self.steps


class CheckpointWrapper(nn.Module):
    """Has the name of one of torch's wrappers."""

    def __init__(self, attribute, scratch):
        super().__init__()
        self.add_module(attribute, Counting())
        self.register_buffer("scratch", torch.tensor(scratch))


def cycle(item):
    value = [item]
    value.append(value)
    return value


def stepped(gradient):
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.tensor(gradient)
    optimizer = torch.optim.SGD([weight], momentum=0.5)
    optimizer.step()
    return optimizer


def leaves(value):
    return {leaf.path: leaf for leaf in flatten(value, "value", whole=False)}


def digests(value):
    return {path: (leaf.kind, leaf.digest()) for path, leaf in leaves(value).items()}


GRID = torch.arange(6.0).reshape(2, 3)
SAME = {
    "strides": (GRID, GRID.T.contiguous().T),
    "expanded": (torch.ones(1).expand(3), torch.ones(3)),
    "nan": (torch.tensor([NAN, 1]), -torch.tensor([NAN, -1])),
    "python nan": (NAN, -NAN),
    "zeros": (torch.tensor([0.0]), torch.tensor([-0.0])),
    "conjugate": (torch.tensor([1 + 2j]).conj(), torch.tensor([1 - 2j])),
    "parameter": (nn.Parameter(GRID), GRID),
    "empty": (torch.ones(0, 2), torch.zeros(0, 2)),
    "dict order": ({"a": 1, 2: None}, collections.OrderedDict([(2, None), ("a", 1)])),
    "set order": ({0, 8, 16}, {16, 8, 0}),
    "attribute order": (Plain(a=1, b=2), Plain(b=2, a=1)),
    "object keys": ({Plain(a=1): 1}, {Plain(a=1): 1}),
    "ignored field": (Config(0.1, rank=0), Config(0.1, rank=1)),
    "numbers": ([1, numpy.float32(0.5)], [1.0, 0.5]),
    "cycle": (cycle(1), cycle(1)),
    "sparse": (
        torch.sparse_coo_tensor([[1, 1]], [1.0, 2], (3,), check_invariants=True),
        torch.tensor([0, 3.0, 0]).to_sparse(),
    ),
    "reversed array": (numpy.arange(3)[::-1], numpy.array([2, 1, 0])),
}
DIFFERENT = {
    "one element": (
        GRID,
        GRID.where(GRID != 5, 5.5),
        "value",
        "1 of 6 elements differ, most at [1, 2]: 5 against 5.5",
    ),
    "one bit": (torch.tensor(1.0), torch.tensor(1 + 2**-23), "value", "1 against 1.0000001"),
    "shape": (GRID, GRID.reshape(3, 2), "value", "float32[2, 3] against float32[3, 2]"),
    "dtype": (torch.zeros(1), torch.zeros(1, dtype=torch.int32), "value", "float32[1] against int32[1]"),
    "nan elsewhere": (torch.tensor([NAN, 1]), torch.tensor([1, NAN]), "value", "2 of 2"),
    "infinity": (torch.tensor([torch.inf]), torch.tensor([-torch.inf]), "value", "inf against -inf"),
    "large integers": (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "value", f"against {2**60 + 1}"),
    "huge integers": (10**400, 10**400 + 1, "value", "against"),
    "bools": (torch.tensor([True]), torch.tensor([False]), "value", "True against False"),
    "bfloat16": (GRID.bfloat16(), -GRID.bfloat16(), "value", "5 of 6"),
    "float8": (GRID.to(torch.float8_e5m2), (-GRID).to(torch.float8_e5m2), "value", "5 of 6"),
    "complex": (torch.tensor([1j]), torch.tensor([2j]), "value", "off by 1"),
    "missing key": ({"a": 1}, {"a": 1, "b": None}, "value['b']", "missing against None"),
    "length": ([1], [1, 2], "value", "list of 1 against list of 2"),
    "long text": ("a" * 99 + "b", "a" * 99 + "c", "value", "from character"),
    "set": ({1, 2}, {1, 3}, "value", "{1, 2} against {1, 3}"),
    "field": (Config(0.1), Config(0.2), "value.rate", "0.1 against 0.2"),
    "attribute": (Plain(a=[GRID]), Plain(a=[-GRID]), "value.a[0]", "5 of 6"),
    "slot": (Slotted(1), Slotted(2), "value.<state>[1]['x']", "1 against 2"),
    "enum": (Mode.A, Mode.B, "value", "Mode.B"),
    "path": (
        pathlib.PurePosixPath("a"),
        pathlib.PurePosixPath("b"),
        "value.<arguments>[0]",
        "'a' against 'b'",
    ),
    "decimal": (decimal.Decimal(1), decimal.Decimal(2), "value.<arguments>[0]", "'1' against '2'"),
    "date": (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), "value.<arguments>[0]", "against"),
    "pattern": (re.compile("a"), re.compile("b"), "value.<arguments>[0]", "'a' against 'b'"),
    "deque": (collections.deque([1]), collections.deque([2]), "value.<items>[0]", "1 against 2"),
    "generator state": (random.Random(1), random.Random(2), "value.<state>[1][1]", "against"),
    "function": (cycle, stepped, "value", "cycle of"),
    "builtin": (torch.relu, torch.tanh, "value.<arguments>[1]", "'relu' against 'tanh'"),
    "array": (numpy.ones(2), numpy.zeros(2), "value", "2 of 2"),
    "text array": (numpy.array(["a"]), numpy.array(["b"]), "value[0]", "'a' against 'b'"),
    "unsaved buffer": (Counting(), Counting(scratch=1.0), "value.scratch", "0 against 1"),
    "wrapper's own buffer": (
        *(CheckpointWrapper("_checkpoint_wrapped_module", scratch) for scratch in (1.0, 2.0)),
        "value.<wrapper>.scratch",
        "1 against 2",
    ),
    "wrapper's namesake": (CheckpointWrapper("a", 1.0), CheckpointWrapper("a", 2.0), "value.scratch", "1 ag"),
    "extra state": (Counting(), Counting(steps=1), "value.get_extra_state()", "0 against 1"),
    "optimizer": (stepped([1.0, 1]), stepped([1.0, 2]), "value['state'][0]['momentum_buffer']", "1 of 2"),
}


@pytest.mark.parametrize("case", SAME)
def test_same(case):
    one, other = SAME[case]
    assert digests(one) == digests(other)
    assert first_difference(leaves(one), leaves(other), EXACT) is None


@pytest.mark.parametrize("case", DIFFERENT)
def test_different(case):
    one, other, path, phrase = DIFFERENT[case]
    assert digests(one) != digests(other)
    found = first_difference(leaves(one), leaves(other), EXACT)
    assert found[0] == path
    assert phrase in found[1]


def test_a_generator_is_read_unless_an_object_keeps_it():
    assert list(leaves(nn.Linear(1, 1).parameters())) == ["value", "value[0]", "value[1]"]
    kept = (n for n in range(2))
    with pytest.raises(UsageError, match=r"value\.items, a generator"):
        leaves(Plain(items=kept))
    assert list(kept) == [0, 1]


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        ({"lock": threading.Lock()}, r"value\['lock'\], a lock, cannot be compared"),
        (nn.Linear(1, 1, device="meta"), r"value\.weight has no values yet"),
        (nn.LazyLinear(1), r"value\.weight has no values yet"),
    ],
)
def test_what_cannot_be_compared_is_named(value, phrase):
    with pytest.raises(UsageError, match=phrase):
        leaves(value)


@pytest.mark.parametrize("bounds", [(1e-3, None), (None, 0), (-1, 0), (0, NAN), ("1", 0), (0, float("inf"))])
def test_bad_tolerances(bounds):
    with pytest.raises(UsageError, match="tol"):
        Tolerance(*bounds, equal_nan=True)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(_DEFAULTS)),
    st.sampled_from([0.0, 1e-3, 1.0, -300.0, NAN, float("inf")]),
    st.integers(-9, 0),
)
def test_the_default_tolerances_are_those_of_assert_close(dtype, value, exponent):
    wanted, found = (torch.tensor([number], dtype=dtype) for number in (value, value + 3 * 10.0**exponent))
    try:
        torch.testing.assert_close(found, wanted)
    except AssertionError:
        assert first_difference(leaves(found), leaves(wanted), DEFAULT) is not None
    else:
        assert first_difference(leaves(found), leaves(wanted), DEFAULT) is None


def test_python_floats_get_the_tolerance_of_float32_and_integers_none():
    assert first_difference(leaves(2.000001), leaves(2.0), DEFAULT) is None
    assert first_difference(leaves(2.0001), leaves(2.0), DEFAULT) is not None
    assert first_difference(leaves(10**9 + 1), leaves(10**9), DEFAULT) is not None
