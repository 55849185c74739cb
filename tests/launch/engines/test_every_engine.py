"""One suite, whose source is the same for every engine."""

import os
import random
import socket
import subprocess
import sys
import threading

import numpy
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
