"""Which fork server may stand in for an interpreter."""

import os
from dataclasses import replace

import pytest

from everyrank._launch.fast_spawn import inheritance, servers
from everyrank._launch.fast_spawn.inheritance import InheritedState, obstacle
from everyrank._launch.launchers.forkserver.observer import Contents

READERS = {"SEEN": ("library", {"1"}), "CACHE": ("library", {None, "/made"})}
BEGAN = InheritedState({"SEEN": "1"}, {})


def difference(began, now):
    return inheritance.difference(began, now, READERS)


def changed(**variables):
    return replace(BEGAN, environment={**BEGAN.environment, **variables})


@pytest.mark.parametrize("name", ["RANK", "MASTER_PORT", "TORCH_NCCL_BLOCKING_WAIT", "GLOO_SOCKET_IFNAME"])
def test_variables_that_nothing_has_read_may_change(name):
    assert difference(BEGAN, changed(**{name: "2"})) is None


@pytest.mark.parametrize("name", ["SEEN", "CACHE", "OMP_NUM_THREADS", "PYTHONHASHSEED", "LD_PRELOAD"])
def test_others_may_not(name):
    assert difference(BEGAN, changed(**{name: "2"})).startswith(f"{name} changed")


def test_removing_is_changing_and_what_the_imports_would_set_is_not():
    assert "library reads" in difference(BEGAN, replace(BEGAN, environment={}))
    assert difference(BEGAN, changed(CACHE="/made")) is None


def test_the_umask():
    before = os.umask(0o027)
    try:
        began = InheritedState.now()
        os.umask(0o077)
        assert difference(began, InheritedState.now()) == "the umask changed"
    finally:
        os.umask(before)


def test_coverage_of_subprocesses_needs_real_ones():
    assert obstacle(BEGAN) is None
    assert "coverage" in obstacle(changed(COVERAGE_PROCESS_START="rc"))


@pytest.fixture
def bases(monkeypatch):
    """ServerPool that are only a record of when they began."""

    class Idle:
        wait_until_warm = close = staticmethod(lambda: None)
        serves = staticmethod(lambda: True)
        contents, busy = Contents(frozenset(), READERS), False

    monkeypatch.setattr(servers.ForkServer, "fresh", lambda *_: Idle())
    # A real server ignores the signals that pytest does, such as SIGHUP under nohup.
    monkeypatch.setattr(servers, "ignored_by", lambda _: BEGAN.ignored)
    made = servers.ServerPool(())
    made.expect(BEGAN)
    return made


def test_one_odd_test_spawns_and_a_second_like_it_gets_a_server(bases):
    for _ in range(2):
        with pytest.raises(servers.MustSpawn, match="SEEN changed"):
            bases.base_for(changed(SEEN="2"), "first")
    with pytest.raises(servers.MustSpawn):
        bases.base_for(changed(SEEN="3"), "second")
    assert bases.base_for(changed(SEEN="3"), "third").began == changed(SEEN="3")
    assert bases.base_for(BEGAN, "fourth").began == BEGAN


def test_what_collection_changed_gets_a_server_at_once(bases):
    bases.expect(changed(SEEN="2"))
    assert bases.base_for(changed(SEEN="2"), "first").began == changed(SEEN="2")
