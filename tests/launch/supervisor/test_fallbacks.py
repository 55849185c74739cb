"""Where the supervisor goes on without something, the verdict stays true or the user is told."""

import os
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.project import Project

import everyrank
from everyrank._front.api import run_context
from everyrank._front.cli import run as command
from everyrank._front.cli.main import main
from everyrank._launch.supervisor.listener import Listener
from everyrank._rank import platform


def test_ranks_that_cannot_start_raise_a_public_error(monkeypatch):
    monkeypatch.setenv("PYTHONHOME", "/nonexistent")
    with pytest.raises(everyrank.WorldError):
        everyrank.run(lambda world: 1, 2, engine="spawn")


@pytest.mark.parametrize(
    "part",
    [
        "_launch.launchers.worker_group.WorkerGroup.start",
        "_launch.engines.processes.supervise",
        "_rank.platform.missing",
    ],
)
def test_no_private_error_escapes(monkeypatch, tmp_path, part):
    class Private(Exception):
        pass

    def fail(*_):
        raise Private("planted")

    script = tmp_path / "empty.py"
    script.touch()
    monkeypatch.setattr(f"everyrank.{part}", fail)
    for start in (
        lambda: everyrank.run(print, 1),
        lambda: everyrank.run(print, 1, engine="thread", env={"NEW_CARRIER": part}),
        lambda: everyrank.run_script(script, 1),
        lambda: everyrank.assert_size_invariant(print),
    ):
        with pytest.raises(everyrank.WorldError, match="could not run the ranks: Private: planted") as caught:
            start()
        assert isinstance(caught.value.__cause__, Private) and caught.value._inexcusable
    assert main(["run", str(script)]) == 1


def test_a_call_that_the_tap_cannot_read_leaves_the_run_unchecked(monkeypatch):
    def body(world):
        from everyrank._core.compat import torch_tensors

        def moved(*_):
            raise AttributeError("planted")

        torch_tensors.write_count = moved
        dist.all_reduce(torch.ones(2), async_op=True).wait()

    told = []
    here = replace(run_context.current(), listener=lambda: Listener(tell=told.append))
    monkeypatch.setattr(run_context, "current", lambda: here)
    everyrank.run(body, 2)
    assert "checking is off: the tap cannot read a call" in told[-1]
    with pytest.raises(everyrank.RankFailedError, match=r"Checking was off.*cannot read a call.*planted"):
        everyrank.run(body, 2, require=True)


@pytest.mark.parametrize("where", ["carrier", "rank"])
def test_a_fault_of_the_thread_engines_is_inexcusable(where):
    def sabotage():
        from everyrank._launch.engines.thread import hooks
        from everyrank._rank.worker import job

        setattr(*((hooks, "install") if where == "carrier" else (job.FunctionJob, "run")), lambda *_: 1 / 0)

    class Loaded:
        def __reduce__(self):
            return sabotage, ()

    with pytest.raises(everyrank.RankFailedError, match="ZeroDivisionError") as caught:
        everyrank.run(print, 2, args=(Loaded(),), engine="thread")
    assert caught.value._inexcusable


@pytest.mark.parametrize("engine", ["fork", "thread"])
def test_a_result_that_the_caller_cannot_load_is_a_failure(engine):
    class Result:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(everyrank.RankFailedError, match="cannot be unpickled in the caller"):
        everyrank.run(lambda world: Result(), 1, engine=engine)


def test_an_exception_that_cannot_be_printed_still_fails():
    class Mute(Exception):
        def __str__(self):
            raise TypeError

    def body(world):
        raise Mute

    with pytest.raises(everyrank.RankFailedError, match=r"Mute: <its str\(\) failed>"):
        everyrank.run(body, 1)


def test_there_is_no_time_limit_under_an_ides_debugger(monkeypatch):
    everyrank.run(lambda world: None, 1)
    monkeypatch.setitem(sys.modules, "pydevd", SimpleNamespace(get_global_debugger=object))
    assert everyrank.run(lambda world: time.sleep(0.3), 1, timeout=0.01) == [None]


def test_the_command_says_when_it_gives_ranks_no_device(monkeypatch, capsys):
    monkeypatch.setattr(platform, "missing", lambda spec: "too few")
    assert command._spec(2, {}, insist=False).device == "cpu"
    assert "no rank is given a device: too few" in capsys.readouterr().err
    with pytest.raises(everyrank.UsageError, match="too few"):
        command._spec(2, {}, insist=True)


def test_a_pool_that_fails_as_a_program_ends_is_reported(tmp_path):
    program = """
    import atexit, os, everyrank
    everyrank.run(lambda world: atexit.register(os._exit, 3) and None, 1, engine="pool")
    """
    output = Project(tmp_path, program=program).python("program.py").output
    assert "a pool failed after its last job" in output and "exited with code 3" in output


def test_a_call_that_is_left_out_is_told(monkeypatch):
    def body(world):
        os.environ["RANK"] = str(1 - world.rank)
        dist.init_process_group("gloo")
        dist.barrier()

    told = []
    here = replace(run_context.current(), listener=lambda: Listener(tell=told.append))
    monkeypatch.setattr(run_context, "current", lambda: here)
    monkeypatch.setattr(here.runner, "_told_left_out", False)
    for _ in range(2):
        everyrank.run(body, 2, init=False, check="strict")
    assert len([line for line in told if "barrier" in line and "was not checked" in line]) == 1, told
