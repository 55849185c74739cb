"""Each rank has for itself what a process of its own would have. Barriers make the ranks' changes overlap."""

import logging
import os
import random
import string
import subprocess
import unittest
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import everyrank

pytestmark = pytest.mark.ranks(3, engine="thread", timeout=120)

SETTINGS = {"mode": "plain"}
owner = None
logger = logging.getLogger("separation")
logger.propagate = pytest.version_tuple < (9, 1)


@pytest.fixture(scope="session")
def widest(world):
    total = torch.tensor(1)
    dist.all_reduce(total)
    yield [world.rank, int(total)]
    dist.barrier()


@pytest.fixture
def narrow(widest):
    widest.append("narrow")
    return widest


@pytest.mark.parametrize("again", range(2))
def test_fixtures(world, narrow, request, again):
    dist.barrier()
    assert narrow == [world.rank, 3, "narrow"]
    assert request.getfixturevalue("widest") is narrow
    assert everyrank.current_world() is world


@pytest.mark.parametrize("given", [[torch.ones(1)]], ids=["tensors"])
def test_parameters(given):
    dist.all_reduce(given[0])
    assert given[0] == 3


@pytest.mark.ranks(4, nodes=2, env={"GIVEN": "yes"})
def test_environment(world):
    os.environ["OWN"] = str(world.rank)
    dist.barrier()
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "OWN", "GIVEN")
    expected = [str(world.rank), str(world.rank % 2), "4", str(world.rank), "yes"]
    assert [os.environ[name] for name in names] == expected
    assert subprocess.check_output("echo $" + " $".join(names), shell=True, text=True).split() == expected


@pytest.mark.parametrize("again", range(2))
def test_patches_are_each_ranks_own_and_do_not_last(world, monkeypatch, tmp_path, again):
    global owner
    assert (string.digits, SETTINGS, owner) == ("0123456789", {"mode": "plain"}, None)
    assert torch.get_default_dtype() == torch.float32
    owner = world.rank
    monkeypatch.setattr("string.digits", world.rank)
    monkeypatch.setitem(SETTINGS, "mode", world.rank)
    (tmp_path / str(world.rank)).mkdir()
    monkeypatch.chdir(tmp_path / str(world.rank))
    dtype = (torch.float16, torch.float32, torch.float64)[world.rank]
    torch.set_default_dtype(dtype)
    with mock.patch.dict(SETTINGS, extra=world.rank):
        dist.barrier()
        assert {"mode": world.rank, "extra": world.rank} == SETTINGS
    assert (string.digits, owner, os.path.basename(os.getcwd())) == (world.rank, world.rank, str(world.rank))
    assert torch.ones(1).dtype == dtype


@mock.patch("string.capwords")
def test_a_mock_as_a_decorator(capwords, world):
    string.capwords(world.rank)
    dist.barrier()
    capwords.assert_called_once_with(world.rank)
    assert string.capwords is capwords


def test_output_logs_and_warnings(world, capsys, caplog):
    with pytest.warns(UserWarning) as caught, caplog.at_level(logging.INFO, "separation"):
        dist.barrier()
        print(world.rank)
        logger.info("rank %d", world.rank)
        warnings.warn(f"rank {world.rank}", stacklevel=1)
        dist.barrier()
    assert capsys.readouterr().out == f"{world.rank}\n"
    assert caplog.messages == [str(each.message) for each in caught] == [f"rank {world.rank}"]


class TestAClass:
    @classmethod
    def setup_class(cls):
        cls.of_class = dist.get_rank()

    def setup_method(self):
        self.of_instance = dist.get_rank()

    def test_attributes(self, world):
        dist.barrier()
        assert self.of_class == self.of_instance == world.rank


class TestACase(everyrank.DistributedTestCase):
    @classmethod
    def setUpClass(cls):
        cls.of_class = dist.get_rank()
        cls.addClassCleanup(dist.barrier)

    def setUp(self):
        self.of_instance = dist.get_rank()
        self.addCleanup(dist.barrier)

    def test_attributes(self):
        dist.barrier()
        self.assertEqual((self.of_class, self.of_instance), (self.world.rank,) * 2)

    @unittest.expectedFailure
    def test_a_failure_on_one_rank(self):
        self.assertNotEqual(self.world.rank, 1)


def test_generators(world):
    def draw():
        return torch.rand(1).item(), random.random(), np.random.randn()

    draws = [None] * world.size
    dist.all_gather_object(draws, draw())
    assert len({number for each in draws for number in each}) == 9
    series = []
    for interrupted in (False, True):
        torch.manual_seed(world.rank)
        random.seed(world.rank)
        np.random.seed(world.rank)
        series.append([(draw(), interrupted and dist.barrier())[0] for _ in range(3)])
    assert series[0] == series[1]


def test_a_data_loader_with_a_worker(world):
    loader = torch.utils.data.DataLoader([world.rank] * 2, batch_size=2, num_workers=1)
    assert [batch.tolist() for batch in loader] == [[world.rank] * 2]
