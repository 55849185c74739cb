"""What a spawned process sees and does. Every test here passes without the flag too."""

import atexit
import ctypes
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.launcher import LaunchConfig, elastic_launch

SPAWN = mp.get_context("spawn")
DRAWN_ON_IMPORT = torch.rand(()).item()
READ_ON_IMPORT = os.environ.get("FLAVOUR")
PATCHED = False
left_open = []


def answer(function, args, queue):
    queue.put(function(*args))


def ask(function, *args):
    queue = SPAWN.SimpleQueue()
    process = SPAWN.Process(target=answer, args=(function, args, queue))
    process.start()
    process.join()
    assert process.exitcode == 0
    return queue.get()


def surroundings():
    return os.environ.get("FLAVOUR"), READ_ON_IMPORT, os.getcwd(), sys.path[0]


@pytest.mark.parametrize("flavour", ["a", "b", "c"])
def test_surroundings_of_the_moment(flavour, monkeypatch, tmp_path):
    monkeypatch.setenv("FLAVOUR", flavour)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert ask(surroundings) == (flavour, flavour, str(tmp_path), str(tmp_path))


def test_removed_and_native_variables(monkeypatch):
    monkeypatch.delenv("EVERYRANK_TEST_SPARE", raising=False)
    os.putenv("NATIVE", "1")
    assert (ask(os.getenv, "EVERYRANK_TEST_SPARE"), ask(os.getenv, "NATIVE")) == (None, "1")
    os.unsetenv("NATIVE")


def state():
    flags = torch.backends.flags_frozen()
    return (
        PATCHED,
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        signal.getsignal(signal.SIGTERM),
        flags,
    )


def test_none_of_the_parents_patches(monkeypatch):
    monkeypatch.setitem(globals(), "PATCHED", True)
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            assert ask(state) == (False, torch.float32, True, signal.SIG_DFL, False)
    finally:
        torch.set_default_dtype(torch.float32)
        signal.signal(signal.SIGTERM, before)


def draws():
    return DRAWN_ON_IMPORT, torch.rand(()).item(), random.random(), numpy.random.rand()


def test_generators_of_its_own():
    torch.manual_seed(0)
    assert [len(set(values)) for values in zip(*(ask(draws) for _ in range(3)), strict=True)] == [3] * 4


def family():
    return os.getppid(), multiprocessing.parent_process().pid, multiprocessing.parent_process().is_alive()


def test_knows_its_parent():
    assert ask(family) == (os.getpid(), os.getpid(), True)
    assert multiprocessing.active_children() == []


def leave(how):
    if how == "raise":
        raise ValueError("on purpose")
    if how == "crash":
        ctypes.string_at(0)
    if how == "sleep":
        time.sleep(600)
    sys.exit(how)


@pytest.mark.parametrize(
    ("how", "code"), [(None, 0), (3, 3), (258, 2), ("words", 1), ("raise", 1), ("crash", -11)]
)
def test_exit_codes(how, code):
    process = SPAWN.Process(target=leave, args=(how,))
    process.start()
    process.join()
    assert process.exitcode == code
    process.close()


def test_timed_join_and_terminate():
    process = SPAWN.Process(target=leave, args=("sleep",))
    process.start()
    process.join(0.05)
    assert process.is_alive()
    process.terminate()
    process.join()
    assert process.exitcode == -signal.SIGTERM


def test_what_cannot_be_pickled_raises_in_the_parent():
    with pytest.raises(TypeError, match="cannot pickle"):
        SPAWN.Process(target=print, args=(threading.Lock(),)).start()


def add_rank(rank, shared, lock, pipes):
    with lock:
        shared += rank + 1
    pipes[-1].send(rank)
    print(f"out {rank}")
    os.write(2, f"err {rank}\n".encode())


def test_shared_tensors_locks_many_pipes_and_output(capfd):
    shared, pipes = torch.zeros(2).share_memory_(), [SPAWN.Pipe() for _ in range(260)]
    mp.spawn(add_rank, (shared, SPAWN.Lock(), [theirs for _, theirs in pipes]), nprocs=2)
    assert shared.tolist() == [3, 3]
    assert {pipes[-1][0].recv(), pipes[-1][0].recv()} == {0, 1}
    out, err = capfd.readouterr()
    assert "out 1" in out and "err 0" in err


def test_pools_and_managers():
    with ProcessPoolExecutor(2, SPAWN) as executor, SPAWN.Pool(1) as pool, SPAWN.Manager() as manager:
        assert list(executor.map(abs, [-1, -2])) == pool.map(abs, [-1, -2]) == list(manager.list([1, 2]))


def untidy(folder):
    left_open.append(open(folder / "open", "w"))  # noqa: SIM115
    left_open[0].write("buffered")
    atexit.register((folder / "atexit").touch)
    threading.Timer(0.05, (folder / "thread").touch).start()
    late = "import sys, time, os\nwhile not os.path.exists('go'): time.sleep(0.01)\nopen('orphan', 'w')"
    subprocess.Popen([sys.executable, "-c", late], cwd=folder)


def test_ends_as_an_interpreter_does(tmp_path):
    process = SPAWN.Process(target=untidy, args=(tmp_path,))
    process.start()
    process.join()
    assert (tmp_path / "open").read_text() == "buffered"
    assert (tmp_path / "atexit").exists() and (tmp_path / "thread").exists()
    (tmp_path / "go").touch()
    deadline = time.monotonic() + 60
    while not (tmp_path / "orphan").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def never_destroys(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1))


def test_one_file_for_many_launches(tmp_path):
    for _ in range(20):
        mp.spawn(never_destroys, (tmp_path / "store",), nprocs=2)
        assert not (tmp_path / "store").exists()


def one_raises(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        raise ValueError("the cause")
    dist.barrier()


def test_the_first_failure_is_the_one_raised(tmp_path):
    with pytest.raises(mp.ProcessRaisedException, match="ValueError: the cause"):
        mp.spawn(one_raises, (tmp_path / "store",), nprocs=2)


def summed():
    dist.init_process_group("gloo")
    total = torch.tensor(int(os.environ["RANK"]) + 1)
    dist.all_reduce(total)
    return total.item()


def test_elastic_launch():
    config = LaunchConfig(
        *(1, 1, 2),
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    assert elastic_launch(config, summed)() == {0: 3, 1: 3}


def test_a_variable_that_torch_read(monkeypatch):
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "INFO")
    assert ask(debug_level) == "INFO"


def debug_level():
    return dist.get_debug_level().name


def test_the_server_is_replaced():
    import psutil

    for child in psutil.Process().children():
        if "everyrank._launch.launchers.forkserver.loop" in " ".join(child.cmdline()):
            child.kill()
            while child.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
    assert ask(Path.cwd) == Path.cwd()
