"""Where starting ranks goes on without something, the world is still the one that was asked for."""

from contextlib import ExitStack
from datetime import timedelta

import pytest
import torch.distributed as dist
from support.project import Project

from everyrank import UsageError
from everyrank._front.api.specs import make_spec
from everyrank._launch.launchers.worker_group import serve_store


def test_a_default_gives_way_only_where_it_is_a_real_name_that_does_not_fit():
    assert make_spec(2, {"backend": ("nccl",)}, device="cpu").backend == "gloo"
    with pytest.raises(UsageError, match="gloo-tsl"):
        make_spec(2, {"backend": ("gloo-tsl",)}, device="cpu")
    with pytest.raises(UsageError, match="cudaa"):
        make_spec(2, {"device": ("cudaa",)}, backend="gloo")


def test_a_store_is_served_without_libuv(monkeypatch):
    real = dist.TCPStore

    def lacking(*arguments, use_libuv, **keywords):
        if use_libuv:
            raise RuntimeError("built without libuv")
        return real(*arguments, use_libuv=False, **keywords)

    monkeypatch.setattr(dist, "TCPStore", lacking)
    with ExitStack() as held:
        client = real(*serve_store("127.0.0.1", held), timeout=timedelta(seconds=60))
        assert client.add("count", 2) == 2


def test_a_module_that_a_fork_server_could_not_preload_fails_where_it_is_imported(tmp_path):
    program = """
    import pytest
    from everyrank._launch.launchers.forkserver import preloading
    preloading.warm(["broken"], (), ())
    with pytest.raises(ZeroDivisionError):
        import broken
    with pytest.raises(ZeroDivisionError):
        preloading.warm((), ["broken"], ())
    """
    run = Project(tmp_path, broken="1 / 0", program=program).python("program.py")
    assert run.code == 0, run.output
