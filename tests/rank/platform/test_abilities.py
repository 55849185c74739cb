"""`ranks_need` skips by the table, so the table must be true in both directions."""

import pytest
from support.platforms import call, carry, needs_sim

import everyrank
from everyrank._rank.platform import abilities, backend_of, throwaway
from everyrank._rank.platform.backends import listing
from everyrank._rank.platform.network import loopback_defaults

DTYPES = sorted(abilities.COMMON_DTYPES | {"int16", "uint16", "uint32", "float8_e4m3fn"})


def what_works(world, attempt, names):
    worked = set()
    for name in names:
        try:
            attempt(name, world)
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue
        worked.add(name)
    return worked


@pytest.mark.parametrize(
    ("field", "attempt", "names"), [("ops", call, abilities.OPS), ("dtypes", carry, DTYPES)]
)
@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_a_backend_does_what_the_table_says_and_no_more(backend, field, attempt, names):
    found = everyrank.run(
        what_works, 2, args=(attempt, sorted(names)), device="cpu", backend=backend, check="off"
    )
    assert found == [listing(backend_of(backend), field, "cpu")] * 2


def test_asking_gloo_agrees_with_the_table():
    assert set(throwaway.ask(abilities.try_gloo, "", loopback_defaults())) == abilities._not_yet_in_gloo()


@needs_sim
def test_simccl_carries_its_dtypes():
    claimed = backend_of("simccl").dtypes
    assert everyrank.run(what_works, 2, args=(carry, claimed), backend="simccl") == [set(claimed)] * 2


def test_nothing_is_skipped_when_gloo_cannot_be_asked(built_for, monkeypatch):
    built_for(__version__="2.8.0")
    monkeypatch.setattr(abilities, "try_gloo", lambda _: 1 / 0)
    assert abilities.gloo_ops("cpu") == abilities.OPS
