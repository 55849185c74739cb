"""Tests that start a launcher as a subprocess. Those above `test_hang` pass without the flag too."""

import asyncio
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
JOIN = """
import json, os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
HANG = JOIN + "dist.recv(torch.zeros(1), 1 - rank)"


def as_rank():
    return {**os.environ, "LOCAL_RANK": "0"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(*parts):
    Path("job").mkdir(exist_ok=True)
    Path("job/train.py").write_text("\n".join(map(textwrap.dedent, parts)))
    return "job/train.py"


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


SEES = """
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    seen = [total.item(), __name__, __file__, sys.argv, sys.path[0], os.getcwd(), torch.get_num_threads()]
    os.write(1, json.dumps([*seen, sys.stdout.write_through]).encode() + b"\\n")
"""


@pytest.mark.parametrize("how", ["module", "script", "shell", "asyncio", "replaced path", "own environment"])
def test_what_a_rank_sees(how, tmp_path):
    command = [*TORCHRUN, script(JOIN, SEES), "a b"]
    if how == "script":
        command[:3] = [str(Path(sys.executable).with_name("torchrun"))]
    if how == "shell":
        out = run(subprocess.list2cmdline(command) + " && true", shell=True).stdout
    elif how == "asyncio":
        out = asyncio.run(output_of(command))
    elif how == "replaced path":
        out = run(*command, env={**os.environ, "PYTHONPATH": str(tmp_path)}).stdout
    elif how == "own environment":
        out = run(*command, env={k: v for k, v in os.environ.items() if "EVERYRANK_MON" not in k}).stdout
    else:
        out = run(*command).stdout
    argv, file = ["job/train.py", "a b"], tmp_path / "job" / "train.py"
    expected = [3, "__main__", str(file), argv, str(file.parent), str(tmp_path), 1, True]
    assert [json.loads(line) for line in re.findall(r"\[3, .*", out)] == [expected] * 2


def test_a_process_ignores_the_signals_that_its_parent_did():
    path = script("import signal", "print([signal.getsignal(n) == signal.SIG_IGN for n in (1, 2)])")
    assert run(*TORCHRUN[:-1], path).stdout == "[False, False]\n"
    ignoring = f"trap '' HUP INT; exec {sys.executable} {path}"
    assert run("sh", "-c", ignoring, env=as_rank()).stdout == "[True, True]\n"


async def output_of(command):
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    return (await process.communicate())[0].decode()


def test_an_unrelated_command_keeps_its_environment():
    assert run("/usr/bin/env", env={"A": "1"}).stdout == "A=1\n"


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("import sys; sys.exit(258)", 2, ""),
        ("raise SystemExit('why')", 1, "why\n"),
        ("1 / 0", 1, 'Traceback (most recent call last):\n  File "{}", line 1, in <module>\n    1 / 0'),
        ("raise KeyboardInterrupt", -signal.SIGINT, "Traceback"),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM, ""),
        ("import sys; print(input(), file=sys.stderr)", 0, "typed\n"),
        ("import threading, os; threading.Timer(0.05, os.write, (2, b'late')).start()", 0, "late"),
    ],
    ids=["code", "words", "raises", "interrupt", "signal", "input", "thread"],
)
def test_how_a_rank_ends(source, code, words, tmp_path):
    done = run(sys.executable, script(source), env=as_rank(), input="typed\n")
    assert done.returncode == code and done.stderr.startswith(words.format(tmp_path / "job" / "train.py"))


def test_a_module_as_a_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    script("import sys; print(__spec__.name, sys.argv, sys.path[0])")
    out = run(
        sys.executable, "-Bmjob.train" if sys.flags.dont_write_bytecode else "-mjob.train", "x", env=as_rank()
    )
    assert out.stdout == f"job.train {[str(tmp_path / 'job' / 'train.py'), 'x']} {tmp_path}\n"


def test_a_library_that_runs_a_script_as_it_is_imported(tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "tool.py").write_text("pass")
    (packages / "probing.py").write_text(
        "import subprocess, sys; subprocess.run([sys.executable, __file__.replace('probing.py', 'tool.py')])"
    )
    for _ in range(2):
        environment = {**as_rank(), "PYTHONPATH": str(packages)}
        run(sys.executable, script("import probing"), env=environment, check=True, timeout=100)


def test_a_restart():
    body = """
        import os, sys
        open(f"ran{os.environ['TORCHELASTIC_RESTART_COUNT']}", "w")
        sys.exit(3 * (os.environ["RANK"] == "1"))
    """
    done = run(*TORCHRUN, "--max-restarts=1", script(body))
    assert done.returncode == 1 and "exitcode  : 3" in done.stderr
    assert sorted(path.name for path in Path().glob("ran*")) == ["ran0", "ran1"]


def test_a_signal_reaches_the_ranks_through_the_launcher():
    body = """
        signal.signal(signal.SIGTERM, lambda *_: open(f"told{rank}", "w") and sys.exit())
        open(f"ready{rank}", "w")
        time.sleep(600)
    """
    with subprocess.Popen([*TORCHRUN, script(JOIN, body)], stderr=subprocess.DEVNULL) as launcher:
        wait_for(lambda: len(list(Path().glob("ready*"))) == 2)
        launcher.terminate()
    assert launcher.returncode == 1 and len(list(Path().glob("told*"))) == 2


def test_a_kill():
    source = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, script(source)], env=as_rank(), stdout=subprocess.PIPE) as rank:
        pid = int(rank.stdout.readline())
        rank.kill()
    assert rank.returncode == -signal.SIGKILL
    wait_for(lambda: not psutil.pid_exists(pid))


def test_expects_the_hang():
    with subprocess.Popen([*TORCHRUN, script(JOIN, "open('ready', 'w')", HANG[len(JOIN) :])]) as launcher:
        wait_for(Path("ready").exists)
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(2)
        launcher.terminate()


@pytest.mark.parametrize("why", ["flags", "files", "variable", "umask"])
def test_cannot_be_forked(why):
    source = "import os\nos.environ['TORCH_LOGS'] = 'graph'\nimport torch" if why == "variable" else ""
    source += "\nimport os; print(open('/proc/self/cmdline').read().endswith('train.py\\0'))"
    options = {"files": {"pass_fds": os.pipe()}, "umask": {"umask": 0o123}}.get(why, {})
    assert (
        run(sys.executable, *["-O"] * (why == "flags"), script(source), env=as_rank(), **options).stdout
        == "True\n"
    )


def colour(queue):
    queue.put(os.environ.get("COLOUR"))


def test_forkserver_keeps_its_first_environment(monkeypatch):
    context = multiprocessing.get_context("forkserver")
    queue = context.SimpleQueue()
    for value in ("red", "blue"):
        monkeypatch.setenv("COLOUR", value)
        process = context.Process(target=colour, args=(queue,))
        process.start()
        assert queue.get() == "red"
        process.join()


@pytest.mark.parametrize("how", ["run", "asyncio", "system", "lines"])
def test_hang(how):
    command = [*TORCHRUN, "--max-restarts=3", script(HANG)]
    if how == "asyncio":
        asyncio.run(output_of(command))
    elif how == "system":
        os.system(subprocess.list2cmdline(command) + "; sleep 600")
    elif how == "lines":
        list(subprocess.Popen(command, stdout=subprocess.PIPE).stdout)
    else:
        run(*command)


def test_hang_of_ranks_that_a_rank_forks():
    source = f"""
        import multiprocessing, torch, torch.distributed as dist
        def main(rank):
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=2)
            dist.recv(torch.zeros(1), 1 - rank)
        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    run(sys.executable, script(source), env=as_rank())


def test_one_rank_raises():
    body = """
        dist.barrier()
        assert rank == 0
        time.sleep(600)
    """
    run(*TORCHRUN, script(JOIN, body), check=True)


def test_hang_with_this_process_as_a_rank(monkeypatch):
    """As Lightning's re-launch does it."""
    import torch
    import torch.distributed as dist

    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    for name, value in {**shared, "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    subprocess.Popen([sys.executable, script(HANG)], env={**os.environ, "RANK": "1", "LOCAL_RANK": "1"})
    dist.init_process_group("gloo")
    dist.recv(torch.zeros(1), 1)
