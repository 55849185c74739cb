import os
import re
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support.project import BADGE, Project

from everyrank._core.system import start_hook
from everyrank._front.cli.main import main
from everyrank._launch.fast_spawn import leftovers
from everyrank._launch.fast_spawn.attached import AttachedProcess

# The ranks are forks, so that torch is imported once.
RANKS = """
    import os, sys, tempfile, time, torch, torch.distributed as dist
    from pathlib import Path

    def main(rank, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        operation = dist.ReduceOp.MAX if rank and "differ" in sys.argv else dist.ReduceOp.SUM
        dist.all_reduce(torch.ones(1), operation)
        if "sleep" in sys.argv:
            print("ready", flush=True) or Path(f"asleep{rank}").touch() or time.sleep(600)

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
# Forks too, which leave as an interpreter does. Ranks 1 to 5 fail, and the rest end well or are told to.
DEATHS = """
    import ctypes, os, signal, sys, time, torch, torch.distributed as dist

    def helper():
        ctypes.string_at(1)

    def lose_a_helper():
        if not os.fork():
            helper()
        os.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    def catch_an_exit():
        try:
            sys.exit(2)
        except SystemExit:
            pass

    def wait():
        os.write(ready, b".")
        time.sleep(600)

    ENDS = [
        catch_an_exit,
        lambda: 1 / 0,
        lambda: exit(3),
        lambda: ctypes.string_at(0),
        lose_a_helper,
        lambda: os.kill(os.getpid(), signal.SIGTERM),
        lambda: sys.exit(),
        wait,
        wait,
    ]
    waiting, ready = os.pipe()
    ranks = []
    while len(ranks) < len(ENDS) and (pid := os.fork()):
        ranks.append(pid)
    if pid:
        os.read(waiting, 1), os.read(waiting, 1)
        os.kill(ranks[-2], signal.SIGTERM)
        os.kill(ranks[-1], signal.SIGKILL)
        for pid in ranks:
            os.waitpid(pid, 0)
    else:
        store = dist.FileStore("store", -1)
        dist.init_process_group("gloo", store=store, rank=len(ranks), world_size=len(ENDS))
        if store.add("joined", 1) == len(ENDS):
            store.set("all", "")
        store.wait(["all"])
        dist.destroy_process_group()
        ENDS[len(ranks)]()
"""
RACING = """
    import torch

    x = torch.ones(4, device="cuda")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            x += 1
    except RuntimeError:
        print("caught")
"""
HANGS = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier() if dist.get_rank() else dist.broadcast(torch.ones(1), 1)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, ranks=RANKS, hangs=HANGS, on_gpus=ON_GPUS, deaths=DEATHS)


def test_a_hang_ends_a_shell_script_that_would_restart_and_go_on(project):
    launch = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2 --max-restarts 9"
    run = project.python("-m", "everyrank", "exec", "--", "sh", "-c", f"{launch} hangs.py; touch went_on")
    assert run.code == 1 and not Path("went_on").exists(), run.output
    for words in ("[collective-mismatch]", "hangs.py:5", "Rank 1: stopped here", "would have hung"):
        assert words in run.output


@pytest.mark.parametrize(("check", "status"), [("default", 1), ("off", 0)])
def test_an_error_fails_the_command_at_every_level_but_off(project, capfd, check, status):
    assert main(["exec", "--check", check, "--trace=traces", sys.executable, "ranks.py", "differ"]) == status
    said = capfd.readouterr().err
    assert said.count("[argument-mismatch]") == 2 * status and "Checking was off" not in said
    assert "Traceback" not in said
    if status:
        assert "Trace: " in said and "all_reduce" in next(Path("traces").glob("world-1*.json")).read_text()


@pytest.mark.parametrize("kernel", ["tells", "keeps no status"])
def test_every_dead_rank_is_reported_and_fails_under_strict(project, capfd, monkeypatch, kernel):
    if kernel == "keeps no status":
        monkeypatch.setattr(AttachedProcess, "true_exit_code", lambda process: None)
    assert main(["exec", "--check=strict", sys.executable, "deaths.py"]) == 1
    said = capfd.readouterr().err
    deaths = dict(re.findall(r"(?m)^Rank (\d+) (.*), and the command succeeded", said))
    assert sorted(deaths) == list("12345"), said
    assert deaths["1"] == "exited with code 1" and deaths["2"] == "exited with code 3"
    assert deaths["3"] in ("died", "was killed by SIGSEGV") and "ctypes.string_at(0)" in said
    assert "in helper" not in said and "That fails under --check strict" in said


def test_ranks_that_start_after_the_command_has_ended_are_followed(project, capfd):
    late = f"(read go < go; {sys.executable} ranks.py differ) & exec 3> go"
    os.mkfifo("go")
    assert main(["exec", "sh", "-c", late]) == 1
    assert "[argument-mismatch]" in capfd.readouterr().err


def test_a_server_in_the_background_is_left_running(project, monkeypatch):
    monkeypatch.setattr(leftovers, "IDLE_AFTER", 0.2)
    assert main(["exec", "sh", "-c", "sleep 600 & echo $! > pid"]) == 0
    server = psutil.Process(int(Path("pid").read_text()))
    assert server.status() != psutil.STATUS_ZOMBIE
    server.kill()


@pytest.mark.parametrize(
    ("script", "limit", "status"), [("", 0.2, 1), ("; wait", 0.2, 1), ("; exit 7", 600, 7)]
)
def test_no_rank_outlives_the_time_limit_or_a_failure(project, capfd, monkeypatch, script, limit, status):
    monkeypatch.setenv(BADGE, project.badge)
    os.mkfifo("up")
    start = "RANK=1 sh -c 'echo > up; sleep 600' & read _ < up"
    assert main(["exec", f"--timeout={limit}", "sh", "-c", start + script]) == status
    assert ("time limit of 0.2 s" in capfd.readouterr().err) is (status == 1)
    assert not project.survivors()


def test_the_time_limit_shows_where_the_ranks_are(project, capfd, monkeypatch):
    def now():
        return 1000 * (len(list(Path().glob("asleep*"))) == 2)

    monkeypatch.setattr("everyrank._front.cli.exec.time", SimpleNamespace(monotonic=now, sleep=time.sleep))
    assert main(["exec", "--timeout=60", sys.executable, "ranks.py", "sleep"]) == 1
    said = capfd.readouterr().err
    assert "still running" in said and "time.sleep(600)" in said and "time limit of 60 s" in said


def test_a_race_that_the_program_catches_is_a_finding(project, capfd):
    project.write("racing.py", RACING)
    assert main(["exec", "--virtual-gpus=1", sys.executable, "racing.py"]) == 1
    out, err = capfd.readouterr()
    assert out == "caught\n" and "[stream-race]" in err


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
    assert main(["exec", "sh", "-c", f"PYTHONPATH=own {python} ranks.py differ"]) == 1
    out, err = capfd.readouterr()
    assert "customised" in out and "[argument-mismatch]" in err


def test_a_torch_that_cannot_be_followed_still_runs(project, capfd, other_python):
    project.write("torch.py", "")
    assert main(["exec", other_python[0], "-c", "import torch"]) == 0
    assert "Checking was off: ranks cannot be followed in" in capfd.readouterr().err
