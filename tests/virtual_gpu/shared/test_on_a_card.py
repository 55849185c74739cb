"""What only a real card can show. These skip without one, and `make shared-gpus` runs them."""

import time

import pytest
import torch
import torch.distributed as dist

import everyrank
from everyrank._core.model.spec import WorldSpec
from everyrank._rank import platform
from everyrank._rank.platform import torch_build


@pytest.fixture(autouse=True)
def card():
    if (
        reason := "needs NVIDIA's CUDA"
        if torch_build.fact("hip")
        else platform.missing(WorldSpec(1, "cuda", "nccl"))
    ):
        pytest.skip(reason)


def run(body, size=2, **keywords):
    return everyrank.run(body, size, **{"shared_gpus": size, "timeout": 120, **keywords})


def total(world):
    x = torch.tensor([world.rank + 1.0], device="cuda")
    dist.all_reduce(x)
    return x.item(), x.device.index, torch.cuda.device_count()


@pytest.mark.parametrize("engine", ["fork", "spawn", "pool"])
def test_every_engine(engine):
    assert run(total, 4, engine=engine) == [(10, rank, 4) for rank in range(4)]


def test_each_node_has_its_own():
    assert run(total, 4, shared_gpus=2, nodes=2) == [(10, rank % 2, 2) for rank in range(4)]


def test_the_mask_chooses_among_them():
    assert run(total, shared_gpus=4, env={"CUDA_VISIBLE_DEVICES": "3,1"}) == [(3, 0, 2), (3, 1, 2)]


def test_expandable_segments():
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert run(total, env=env, engine="spawn") == [(3, 0, 2), (3, 1, 2)]


def test_dlpack_keeps_the_device():
    def there_and_back(world):
        return torch.from_dlpack(torch.ones(2, device=world.device)).device.index

    assert run(there_and_back) == [0, 1]


def mixed(world):
    torch.ones(1, device="cuda:0") + torch.ones(1, device="cuda:1")


def out_of_range(world):
    torch.ones(1, device="cuda:2")


def one_device(world):
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    total(world)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (mixed, "same device"),
        (out_of_range, "invalid device ordinal"),
        (one_device, "Duplicate GPU|same GPU"),
    ],
)
def test_mistakes_stay_mistakes(mistake, words):
    with pytest.raises(everyrank.RankFailedError, match=words):
        run(mistake, init=False)


def test_the_card_is_usable_after_ranks_are_stopped_in_a_collective():
    def strand_rank_0(world):
        total(world)
        time.sleep(600) if world.rank else total(world)

    with pytest.raises(everyrank.WorldTimeoutError):
        run(strand_rank_0, timeout=15)
    assert run(total) == [(3, 0, 2), (3, 1, 2)]
