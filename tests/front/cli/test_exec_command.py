import re
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.project import Project

from everyrank._core.system import start_hook
from everyrank._front.cli.main import main

# The ranks are forks, so that torch is imported once.
RANKS = """
    import os, sys, tempfile, time, torch, torch.distributed as dist

    def main(rank, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        operation = dist.ReduceOp.MAX if rank and "differ" in sys.argv else dist.ReduceOp.SUM
        dist.all_reduce(torch.ones(1), operation)
        if "sleep" in sys.argv:
            print("ready", flush=True) or time.sleep(600)

    with tempfile.TemporaryDirectory(dir=".") as folder:
        torch.multiprocessing.start_processes(main, (os.path.abspath(folder) + "/s",), 2, start_method="fork")
"""
ON_GPUS = """
    import os, torch, torch.distributed as dist

    def main(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            # Past the wrapper, so the gradients are not averaged.
            model.module(torch.full((1, 2), rank + 1.0, device="cuda")).sum().backward()
            optimizer.step()
        dist.destroy_process_group()

    import torch._dynamo
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
HANGS = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier() if dist.get_rank() else dist.broadcast(torch.ones(1), 1)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, ranks=RANKS, hangs=HANGS, on_gpus=ON_GPUS)


def test_a_hang_ends_a_shell_script_that_would_restart_and_go_on(project):
    launch = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2 --max-restarts 9"
    run = project.python("-m", "everyrank", "exec", "--", "sh", "-c", f"{launch} hangs.py; touch went_on")
    assert run.code == 1 and not Path("went_on").exists(), run.output
    for words in ("[collective-mismatch]", "hangs.py:5", "Rank 1: stopped here", "would have hung"):
        assert words in run.output


@pytest.mark.parametrize(("check", "status"), [("default", 0), ("strict", 1)])
def test_a_finding_changes_the_status_only_if_asked(project, capfd, check, status):
    assert main(["exec", "--check", check, sys.executable, "ranks.py", "differ"]) == status
    said = capfd.readouterr().err
    assert said.count("[argument-mismatch]") == 2 and "Checking was off" not in said
    assert "Traceback" not in said


def test_ranks_get_virtual_gpus_and_advice(project, capfd):
    assert main(["exec", "--virtual-gpus=2", "--check=all", sys.executable, "on_gpus.py"]) == 1
    said = capfd.readouterr().err
    assert "2 virtual GPUs" in said and "[replicas-drift]" in said and "fails under --check all" in said, said


@pytest.mark.parametrize(
    ("options", "script", "status", "told"),
    [
        ([], "exit 7", 7, True),
        ([], "kill -TERM $$", 128 + signal.SIGTERM, True),
        (["--check=strict"], "true", 1, True),
        (["--check=off"], "true", 0, False),
    ],
)
def test_a_command_without_ranks(capfd, options, script, status, told):
    assert main(["exec", *options, "--", "sh", "-c", script]) == status
    assert ("no rank was followed" in capfd.readouterr().err) is told


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-program"], "Cannot run"),
        (["--ignore=x", "true"], "finding code"),
        (["--virtual-gpus=0", "true"], "from 1 to"),
    ],
)
def test_bad_input(capfd, arguments, message):
    assert main(["exec", *arguments]) == 2
    assert message in capfd.readouterr().err


def test_a_signal_shows_where_the_ranks_are_and_reaches_the_command(project):
    command = [sys.executable, "-m", "everyrank", "exec", sys.executable, "ranks.py", "sleep"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=project.environment(), text=True, **streams) as running:
        ready = 0
        while ready < 2:
            ready += next(running.stdout).count("ready")
        running.terminate()
        report = running.stdout.read()
    assert running.returncode == 128 + signal.SIGTERM
    assert re.findall(r"Ranks? (\S+): still running", report) in (["0-1"], ["0", "1"]), report
    assert "time.sleep(600)" in report and 'File "__init__"' not in report
    assert not project.survivors()


@pytest.fixture
def other_python(tmp_path):
    """An environment without everyrank, and its folder of packages."""
    venv.create(tmp_path / "env", symlinks=True)
    return str(tmp_path / "env/bin/python"), next(tmp_path.glob("env/lib/python*/site-packages"))


def test_another_environment_with_a_replaced_pythonpath_and_its_own_sitecustomize(
    project, capfd, other_python
):
    python, packages = other_python
    # All that we have, except everyrank itself. Its .pth file is what an install leaves for the hook.
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "everyrank" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    (packages / "everyrank.pth").symlink_to(Path(start_hook.FOLDER, "everyrank.pth"))
    project.write("own/sitecustomize.py", "print('customised')")
    assert main(["exec", "sh", "-c", f"PYTHONPATH=own {python} ranks.py differ"]) == 0
    out, err = capfd.readouterr()
    assert "customised" in out and "[argument-mismatch]" in err


def test_a_torch_that_cannot_be_followed_still_runs(project, capfd, other_python):
    project.write("torch.py", "")
    assert main(["exec", other_python[0], "-c", "import torch"]) == 0
    assert "Checking was off: ranks cannot be followed in" in capfd.readouterr().err
