import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank._rank import tap


@pytest.mark.parametrize(
    "check", [pytest.param(c, marks=pytest.mark.ranks(3, check=c)) for c in ("default", "off")]
)
def test_lists_the_calls_of_the_block(world, check):
    pair = dist.new_group([0, 2])
    dist.barrier()
    with everyrank.collectives() as outer:
        dist.all_reduce(torch.ones(5))
        everyrank.assert_same(1)
        with everyrank.collectives() as inner:
            if world.rank != 1:
                dist.broadcast(torch.ones(3, dtype=torch.int8), 2, pair)
    dist.barrier()
    expected = [("all_reduce", (0, 1, 2), 20), *[("broadcast", (0, 2), 3)] * (world.rank != 1)]
    assert [(call.op, call.group, call.bytes) for call in outer] == expected
    assert inner == outer[1:]
    assert "test_traffic.py" in outer[0].where


@pytest.mark.ranks(2)
def test_sends_and_calls_after_a_failed_assertion(world):
    with everyrank.collectives() as calls:
        with pytest.raises(AssertionError):
            everyrank.assert_same(world.rank)
        (dist.recv if world.rank else dist.send)(torch.ones(1), 1 - world.rank)
    assert [call.op for call in calls] == [["send"], ["recv"]][world.rank]


@pytest.mark.ranks(1)
def test_no_tap_is_an_error_and_not_an_empty_list(monkeypatch):
    monkeypatch.setattr(tap, "_active", lambda: None)
    with pytest.raises(everyrank.UsageError, match="would miss every call"), everyrank.collectives():
        pass


def test_outside_a_rank():
    with pytest.raises(everyrank.UsageError, match="only inside a rank"), everyrank.collectives():
        pass
