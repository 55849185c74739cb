import os
import pickle
import sys

import pytest

from everyrank._core.model.errors import WorldSkipped
from everyrank._core.model.spec import WorldSpec
from everyrank._rank.platform import device_of, reserve
from everyrank._rank.platform.locks import try_lock


def on_acme(size, **keywords):
    return reserve(WorldSpec(size=size, device="acme", backend="accl", **keywords))


def held_elsewhere(name):
    return try_lock(f"{device_of('acme').torch_type} device {name}")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_a_cpu_world_stays_on_loopback_unless_told_otherwise(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TP_SOCKET_IFNAME", "mine")
    with reserve(WorldSpec(size=3, env={"NCCL_SOCKET_IFNAME": "the test's"})) as held:
        assert held.indices == (None, None, None)
        assert held.env == {
            "GLOO_SOCKET_IFNAME": "lo",
            "TP_SOCKET_IFNAME": "mine",
            "ACCELERATE_USE_CPU": "true",
        }
        assert "GLOO_SOCKET_IFNAME" not in os.environ
        assert pickle.loads(pickle.dumps(held)) == held
    with reserve(WorldSpec(), loopback=False) as held:
        assert held.env == {"ACCELERATE_USE_CPU": "true"}


def test_ranks_see_only_their_lease(acme, monkeypatch):
    monkeypatch.setenv("ACME_VISIBLE", "7, GPU-5f,4")
    release = held_elsewhere("7")
    with on_acme(2) as held:
        assert (held.env["ACME_VISIBLE"], held.indices) == ("GPU-5f,4", (0, 1))
        assert "ACCELERATE_USE_CPU" not in held.env
        assert held_elsewhere("4") is None
    release()
    held_elsewhere("4")()


def test_a_list_of_the_tests_own_is_kept_and_indexed(acme):
    release = held_elsewhere("2")
    with on_acme(2, env={"ACME_VISIBLE": "2,1,0"}) as held:
        assert held.indices == (1, 2)
        assert "ACME_VISIBLE" not in held.env
    release()


def test_shared_devices_are_dealt_in_turn(acme):
    with on_acme(5, share_devices=True) as held:
        assert held.indices == (0, 1, 2, 0, 1)


def test_what_a_rank_starts_uses_the_ranks_lease(acme, monkeypatch):
    with on_acme(2) as outer:
        pass
    releases = [held_elsewhere(name) for name in "012"]
    for name, value in outer.env.items():
        monkeypatch.setenv(name, value)
    with on_acme(2) as inner:
        assert inner.env["ACME_VISIBLE"] == "0,1"
    for release in releases:
        release()


def test_a_world_that_cannot_run_does_not_wait(acme):
    with pytest.raises(WorldSkipped, match="needs 4 acme devices, found 3"), on_acme(4):
        pass


@pytest.mark.parametrize("backend", ["accl", "cpu:accl"])
def test_the_backends_environment_lasts_as_long_as_the_world(install, backend):
    install(
        """
        import contextlib
        events = []

        @contextlib.contextmanager
        def environment():
            events.append("made")
            try:
                yield {"ACCL_KEY": "secret"}
            finally:
                events.append("removed")

        ACCL = Backend("accl", devices=("cpu",), probe=lambda: None, environment=environment)
        """,
        backends=["accl"],
    )
    with pytest.raises(KeyboardInterrupt), reserve(WorldSpec(backend=backend)) as held:
        assert (held.env["ACCL_KEY"], sys.modules["acme"].events) == ("secret", ["made"])
        raise KeyboardInterrupt
    assert sys.modules["acme"].events == ["made", "removed"]
