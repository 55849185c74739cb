"""Tests whose rank 1 dies in a subprocess. All pass without the flag."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

RANK = """
import ctypes, os, sys, time, torch.distributed as dist
rank, how = int(os.environ["RANK"]), sys.argv[1]
restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
dist.init_process_group("gloo", f"file://{os.getcwd()}/store{restarts}", rank=rank, world_size=2)
dist.barrier()
dist.destroy_process_group()
if rank == 1 and restarts == "0":
    exec(how)
"""
TORCHRUN = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node=2"
WAITS = "print(flush=True); time.sleep(600)"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rank.py").write_text(RANK)


def start(how, **options):
    command = [sys.executable, "rank.py", how]
    return [subprocess.Popen(command, env={**os.environ, "RANK": rank}, **options) for rank in "01"]


@pytest.mark.parametrize(
    "how", ["1/0", "ctypes.string_at(0)", "os.kill(os.getpid(),9)"], ids=["raise", "crash", "kill"]
)
def test_overlooked_in_a_shell(how):
    script = f"for r in 0 1; do RANK=$r {sys.executable} rank.py '{how}' & done; wait"
    assert subprocess.run(script, shell=True).returncode == 0


def test_overlooked_popen():
    for rank in start("1/0"):
        rank.wait()
    assert subprocess.call("false") == 1


def test_overlooked_in_a_pipe():
    subprocess.run(f"{TORCHRUN} rank.py 1/0 | cat", shell=True, check=True)


def test_expected_popen():
    assert [rank.wait() for rank in start("1/0")] == [0, 1]


def test_expected_of_a_launcher():
    with pytest.raises(subprocess.CalledProcessError):
        subprocess.run(f"{TORCHRUN} rank.py 1/0", shell=True, check=True)


def test_expected_and_restarted():
    subprocess.run(f"{TORCHRUN} --max-restarts=1 rank.py 1/0", shell=True, check=True)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGABRT], ids=["kill", "abort"])
def test_ended_by_the_test(number):
    first, second = start(WAITS, stdout=subprocess.PIPE)
    while second.stdout.readline().strip():
        pass
    second.send_signal(number)
    first.communicate(), second.communicate()


def test_ended_by_its_launcher():
    launcher = """if True:
        import os, subprocess, sys
        command = [sys.executable, "rank.py", "open('up', 'w').close(); time.sleep(600)"]
        os.mkfifo("up")
        ranks = [subprocess.Popen(command, env=dict(os.environ, RANK=rank)) for rank in "01"]
        open("up").close(), ranks[0].wait(), ranks[1].kill(), ranks[1].wait()
    """
    subprocess.run([sys.executable, "-c", launcher], check=True)
