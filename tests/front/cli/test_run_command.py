import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.project import Project

from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._front.cli import run as run_command
from everyrank._front.cli.main import main

HANGS = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    for step in range(3):
        loss = torch.ones(1)
        dist.all_reduce(loss)
    if dist.get_rank() == 0:
        dist.all_reduce(loss)
    dist.barrier()
"""
SLEEPS = """
    import time, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    print("ready", flush=True) or time.sleep(600)
"""
TORCHRUNS = ["--standalone", "--nnodes", "1", "--master-port=29500"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, hangs=HANGS, sleeps=SLEEPS, echo="import sys; print(sys.argv[1:])")


def test_a_hang_is_explained(project, capsys):
    assert main(["run", "-n", "3", "hangs.py"]) == 1
    report = capsys.readouterr().err
    assert "[collective-mismatch]" in report and "hangs.py:9" in report and "hangs.py:10" in report


@pytest.mark.parametrize("script", [["echo.py"], ["-m", "echo"], ["--", "echo.py"], [*TORCHRUNS, "echo.py"]])
def test_what_follows_the_script_is_the_scripts(project, capsys, script):
    assert main(["run", "--nproc-per-node=2", *script, "-n", "9", "--help"]) == 0
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"[rank {rank}] ['-n', '9', '--help']" for rank in range(2)]


def test_no_time_limit_and_new_seeds_by_default(project, monkeypatch):
    specs, real = [], run_command.run_job
    monkeypatch.setattr(
        run_command, "run_job", lambda *args, **named: specs.append(args[1]) or real(*args, **named)
    )
    assert main(["run", "echo.py"]) == main(["run", "echo.py"]) == 0
    assert specs[0].timeout == math.inf and specs[0].seed != specs[1].seed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "two", "echo.py"], "whole number"),
        (["--nnodes=2", "echo.py"], "--nnodes must be 1"),
        (["nothing.py"], "no script"),
        (["--ignore=x", "echo.py"], "code"),
    ],
)
def test_bad_input(project, capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_ctrl_c_shows_where_the_ranks_are(project):
    with subprocess.Popen(
        [sys.executable, "-m", "everyrank", "run", "sleeps.py"],
        env=project.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as command:
        ready = (line for line in command.stdout if line.endswith("] ready\n"))
        assert next(ready) and next(ready)
        command.send_signal(signal.SIGINT)
        report = command.stdout.read()
    assert command.returncode == 1
    assert "Ranks 0-1 of 2 were interrupted" in report and "time.sleep(600)" in report
    assert not project.survivors()


def test_the_manual_lists_each_variable_that_torchrun_does_not_set(project, capsys):
    project.write("variables.py", "import os; print(*os.environ)")
    before = set(os.environ)
    assert main(["run", "-n", "1", "variables.py"]) == 0
    added = set(capsys.readouterr().out.split()[2:]) - before - RANK_VARIABLES
    manual = (Path(__file__).parents[3] / "docs" / "scripts.md").read_text()
    assert "ACCELERATE_USE_CPU" in added and not [name for name in added if f"`{name}" not in manual]
