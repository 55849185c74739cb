"""The reference, and the data that it is given."""

import pytest
import torch

from everyrank._tools.conform.catalogue import DTYPES, REDUCE_OPS
from everyrank._tools.conform.checks import data, reference


def drawn(name, op, terms):
    return data.draw((terms, 300), getattr(torch, name), op, terms, torch.Generator().manual_seed(1))


def test_each_reduce_op_gives_the_value_worked_out_by_hand():
    inputs = list(torch.tensor([[14, 5], [7, -2], [6, 3]]))
    expected = {
        "sum": [27, 6],
        "avg": [9, 2],
        "product": [588, -30],
        "min": [6, -2],
        "max": [14, 5],
        "band": [6, 0],
        "bor": [15, -1],
        "bxor": [15, -8],
    }
    assert {op: reference.all_reduce(inputs, op).tolist() for op in expected} == expected


def test_parts_travel_from_source_to_destination():
    inputs = [list(row) for row in torch.tensor([[1, 2], [30, 40]])]
    assert reference.join(reference.all_to_all(inputs, 1)).tolist() == [2, 40]
    assert [reference.reduce_scatter(inputs, "sum", rank).item() for rank in (0, 1)] == [31, 42]


@pytest.mark.parametrize("terms", [1, 2, 3, 4, 7, 8, 63])
def test_no_order_of_reducing_rounds_or_overflows(terms):
    for name, ops in REDUCE_OPS.items():
        for op in ops:
            values = drawn(name, op, terms)
            narrow = list(values.to(getattr(torch, name)))
            # The division of an average has its own test.
            op = "sum" if op == "avg" else op
            expected = reference.all_reduce(list(values), op)
            for order in (narrow, narrow[::-1], narrow[1::2] + narrow[::2]):
                got = reference.all_reduce(order, op).to(expected.dtype)
                assert torch.equal(got, expected.clamp(max=1) if name == "bool" else expected), (name, op)


@pytest.mark.parametrize("terms", [2, 3, 4, 5, 7])
@pytest.mark.parametrize("name", ["float32", "float64", "float16", "bfloat16"])
def test_slack_admits_every_way_to_average_but_no_other_divisor(name, terms):
    dtype, values = getattr(torch, name), drawn(name, "avg", terms)
    expected, narrow = reference.all_reduce(list(values), "avg"), list(values.to(dtype))
    share = torch.tensor(1 / terms, dtype=dtype)

    def within(got):
        return (got.double() - expected).abs() <= expected * data.slack(dtype, terms)

    assert within(sum(narrow) / terms).all()
    assert within(sum(each * share for each in narrow)).all()
    assert not within(sum(narrow) / (terms + 1))[expected > 0].any()


@pytest.mark.parametrize("name", DTYPES)
def test_values_are_exact_and_differ_by_rank_and_position(name):
    values = data.draw((4, 300), getattr(torch, name), "sum", 1, torch.Generator().manual_seed(1))
    assert torch.equal(values.to(getattr(torch, name)).to(values.dtype), values)
    for axis in (0, 1):
        assert (values != values.roll(1, axis)).double().mean() > (0.4 if name == "bool" else 0.9)


@pytest.mark.parametrize("op", REDUCE_OPS["bool"])
def test_reduced_booleans_are_not_all_alike(op):
    assert 0.2 < reference.all_reduce(list(drawn("bool", op, 8)), op).bool().double().mean() < 0.8
