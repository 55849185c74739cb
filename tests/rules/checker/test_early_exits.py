import os

import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank._rules.checker.calls import Line
from everyrank._rules.checker.early_exits import describe

SOURCE = """\
def fit():
    for batch in batches:
        for part in batch:
            if part.empty:
                continue
        def helper():
            return 1
        if batch.bad:
            continue
        try:
            reduce()
        except MemoryError:
            pass
        except KeyError:
            raise
    barrier()
"""


def exits(number, source=SOURCE):
    return [row.split()[:2] for row in describe([Line("a.py", number, "fit")], lambda _: source)[1:]]


def test_only_what_can_skip_the_call_is_named():
    assert exits(11) == [["continue", "a.py:9"], ["except", "a.py:12"]]
    assert exits(16) == exits(7) == exits(11, "def broken(") == []


def stops_on_its_own_loss(world):
    for step in range(3):
        dist.all_reduce(torch.ones(1))
        if step == world.rank == 1:
            break
    dist.barrier()


def test_the_report_names_the_break():
    with pytest.raises(everyrank.RankFailedError) as caught:
        everyrank.run(stops_on_its_own_loss, 2)
    line = stops_on_its_own_loss.__code__.co_firstlineno + 4
    assert caught.value.findings[0].details[-1].split()[:2] == ["break", f"{_shown(__file__)}:{line}"]


def _shown(path):
    return path.removeprefix(os.getcwd() + os.sep)
