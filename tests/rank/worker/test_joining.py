"""A rank has the place in the world that it was assigned, whatever its launcher or its imports thought."""

import sys
from types import SimpleNamespace

import pytest

from everyrank import UsageError
from everyrank._core.model.spec import WorldSpec
from everyrank._rank.worker import lifecycle, process_state


@pytest.mark.ranks(1, device="cpu")
def test_a_backend_that_gives_each_rank_a_world_of_its_own_is_refused():
    with pytest.raises(UsageError, match="made this rank 0 of 1, not 0 of 2"):
        lifecycle._check_place(SimpleNamespace(rank=0, spec=WorldSpec(size=2)))


def test_lightning_is_told_the_rank_that_it_could_not_read_on_import(monkeypatch):
    module = SimpleNamespace(rank_zero_only=SimpleNamespace(rank=0))
    monkeypatch.setitem(sys.modules, "lightning_utilities.core.rank_zero", module)
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("LOCAL_RANK", "0")
    process_state.repair_frameworks()
    assert module.rank_zero_only.rank == 3
