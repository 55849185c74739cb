"""Which fork server may stand in for an interpreter, and what a layer may hold."""

import os
from dataclasses import replace

import pytest

from everyrank._core.system.import_log import ImportLog, Read
from everyrank._launch.fast_spawn import servers
from everyrank._launch.fast_spawn.inheritance import InheritedState, LoadedModules, difference, obstacle

LOADED = LoadedModules(
    {"queue": "/lib/queue.py"}, {"SEEN": "library", "CACHE": "library"}, {"CACHE": "/made"}
)
BEGAN = InheritedState({"SEEN": "1"}, {}, [])


def changed(**variables):
    return replace(BEGAN, environment={**BEGAN.environment, **variables})


@pytest.mark.parametrize("name", ["RANK", "MASTER_PORT", "TORCH_NCCL_BLOCKING_WAIT", "GLOO_SOCKET_IFNAME"])
def test_variables_that_nothing_has_read_may_change(name):
    assert difference(BEGAN, LOADED, changed(**{name: "2"})) is None


@pytest.mark.parametrize("name", ["SEEN", "CACHE", "OMP_NUM_THREADS", "PYTHONHASHSEED", "LD_PRELOAD"])
def test_others_may_not(name):
    assert difference(BEGAN, LOADED, changed(**{name: "2"})).startswith(f"{name} changed")


def test_removing_is_changing_and_what_the_imports_would_set_is_not():
    assert "library reads" in difference(BEGAN, LOADED, replace(BEGAN, environment={}))
    assert difference(BEGAN, LOADED, changed(CACHE="/made")) is None


def test_a_file_that_hides_a_preloaded_module(tmp_path):
    now = replace(BEGAN, path=[str(tmp_path)])
    (tmp_path / "queue").mkdir()
    assert difference(BEGAN, LOADED, now) is None
    (tmp_path / "queue.py").touch()
    os.utime(tmp_path, (0, 0))
    assert "hides the preloaded module queue" in difference(BEGAN, LOADED, now)


def test_the_umask():
    before = os.umask(0o027)
    try:
        began = InheritedState.now()
        os.umask(0o077)
        assert difference(began, LOADED, InheritedState.now()) == "the umask changed"
    finally:
        os.umask(before)


def test_coverage_of_subprocesses_needs_real_ones():
    assert obstacle(BEGAN) is None
    assert "coverage" in obstacle(changed(COVERAGE_PROCESS_START="rc"))


def test_a_plan_stops_short_of_a_stale_reader_and_of_its_package():
    begun, finished = ("a", "p", "p.x", "p.y", "z"), ("a", "p.x", "p.y", "p", "z")
    log = ImportLog(begun, finished, (Read("p.y", "V", "1"), Read("the_test", "W", "1")))
    assert log.plan({"V": "1"}, ()).steps == begun
    assert log.plan({"V": "2"}, ()).steps == ("a",)
    assert log.plan({"V": "1"}, {"z"}).steps == begun[:-1]


@pytest.fixture
def bases(monkeypatch):
    """ServerPool that are only a record of when they began."""

    class Idle:
        wait_until_warm = close = staticmethod(lambda: None)
        answers = staticmethod(lambda: True)

    monkeypatch.setattr(servers.ForkServer, "fresh", lambda *_: Idle())
    monkeypatch.setattr(servers.BaseServer, "loaded", LOADED)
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
