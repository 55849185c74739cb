"""One suite, whose source is the same for every engine."""

import gc
import os
import random
import socket
import subprocess
import sys
import threading
import weakref
from gc import collect

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank._core.model.engines import ENGINES


def on_every_engine(test):
    engines = [pytest.param(name, marks=pytest.mark.ranks(engine=name)) for name in ENGINES]
    return pytest.mark.parametrize("engine", engines)(test)


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.fixture(scope="session")
def unpicklable_total(world):
    total = torch.tensor(world.rank + 1)
    dist.all_reduce(total)
    return threading.Lock(), total.item()


@pytest.fixture(scope="module")
@everyrank.once
def pytest_process():
    return os.getpid()


@on_every_engine
def test_fixtures_run_in_the_ranks(world, engine, unpicklable_total, pytest_process, tmp_path):
    assert everyrank.current_world() is world
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size())
    assert (world.device, world.backend, world.group) == (torch.device("cpu"), "gloo", dist.group.WORLD)
    assert unpicklable_total[1] == 3
    assert gathered(pytest_process) == [pytest_process] * 2
    assert len({pytest_process, *gathered(os.getpid())}) == (2 if engine == "thread" else 3)
    assert gathered(tmp_path) == [tmp_path] * 2
    assert tmp_path.is_dir()


@on_every_engine
@pytest.mark.ranks(4, nodes=2, env={"FLAVOUR": "plain"})
def test_ranks_have_what_torchrun_gives(world, engine):
    expected = {
        "RANK": world.rank,
        "LOCAL_RANK": world.rank % 2,
        "GROUP_RANK": world.rank // 2,
        "WORLD_SIZE": 4,
        "LOCAL_WORLD_SIZE": 2,
        "GROUP_WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "FLAVOUR": "plain",
    }
    assert {name: os.environ[name] for name in expected} == {name: str(v) for name, v in expected.items()}
    assert dist.is_torchelastic_launched()
    assert torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"])
    assert len(set(gathered(hash("text")))) == 1
    for draw in (torch.rand(()).item(), random.random(), numpy.random.random()):
        assert len(set(gathered(draw))) == 4
    child = [sys.executable, "-S", "-c", "import os; print(os.environ['RANK'])"]
    assert int(subprocess.check_output(child)) == world.rank


@on_every_engine
@pytest.mark.ranks(init=False, same_seed=True)
def test_the_group_can_be_made_again_and_on_a_port_of_the_tests(world, engine, monkeypatch):
    assert world.group is None
    # torch 2.6 can deadlock when a group is freed just after a collective.
    groups = []
    for _ in range(3):
        dist.init_process_group("gloo")
        groups.append(world.group)
        assert len(set(gathered(torch.rand(()).item()))) == 1
        # Bound with address reuse and never listening, it keeps the port for the store alone.
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = gathered(holder.getsockname()[1])[0]
        dist.destroy_process_group()
    monkeypatch.setenv("MASTER_PORT", str(port))
    dist.init_process_group("gloo")
    assert gathered(world.rank) == [0, 1]
    holder.close()


def test_nothing_leaks_into_the_pytest_process():
    everyrank.run(lambda world: os.environ.update(LEAK="1"), 2, env={"FLAVOUR": "plain"})
    assert not {"RANK", "MASTER_ADDR", "MASTER_PORT", "FLAVOUR", "LEAK"} & set(os.environ)
    assert not dist.is_initialized()


class Cycle:
    def __init__(self):
        self.itself = self


MADE_AT_IMPORT = {(engine, rank): Cycle() for engine in ENGINES for rank in range(2)}
KEPT_SINCE_IMPORT = Cycle()


@on_every_engine
def test_the_collector_frees_what_an_import_made(world, engine):
    reference = weakref.ref(MADE_AT_IMPORT.pop((engine, world.rank)))
    collect()
    assert reference() is None


@on_every_engine
def test_a_search_for_live_objects_finds_what_an_import_made(world, engine):
    assert any(each is KEPT_SINCE_IMPORT for each in gc.get_objects())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.ranks(1, engine="fork")
def test_a_leak_shows_in_resident_memory(world):
    torch.ones(8192)
    before = psutil.Process().memory_info().rss
    leaked = [torch.ones(8192) for _ in range(200)]
    assert psutil.Process().memory_info().rss - before > 0.8 * sum(each.nbytes for each in leaked)


@on_every_engine
@pytest.mark.ranks(3)
def test_a_store_of_ones_own(world, engine):
    """The server waits for its clients, and rank 0 for the server."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = gathered(listener.getsockname()[1])[1]
        serving = {"is_master": True, "master_listen_fd": listener.detach()} if world.rank == 1 else {}
    store = dist.TCPStore("127.0.0.1", port, 3, use_libuv=torch.__version__ >= "2.7", **serving)
    store.set(f"of {world.rank}", str(world.rank))
    assert int(store.get(f"of {(world.rank + 1) % 3}")) == (world.rank + 1) % 3
    dist.barrier()
