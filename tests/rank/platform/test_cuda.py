"""CUDA and NCCL. These skip without a GPU; all but the last class need only one."""

import os

import pytest
import torch
import torch.distributed as dist
from support.platforms import call, carry, in_new_interpreter
from torch.nn.parallel import DistributedDataParallel

import everyrank
from everyrank._core.model.spec import WorldSpec
from everyrank._rank import platform
from everyrank._rank.platform.backends import listing
from everyrank._rank.platform.probes import survey_device

BETWEEN_TWO = {"send", "recv", "isend", "irecv", "batch_isend_irecv", "send_object_list", "recv_object_list"}

one_nccl_rank = pytest.mark.ranks(1, device="cuda", backend="nccl")
two_gloo_ranks = pytest.mark.ranks(2, device="cuda", backend="gloo", share_devices=True)


@pytest.fixture
def gpus():
    if reason := platform.missing(WorldSpec(size=1, device="cuda", backend="nccl")):
        pytest.skip(reason)
    return survey_device("cuda").count


def total(world):
    x = torch.tensor([world.rank + 1.0], device=world.device)
    dist.all_reduce(x)
    return x.item()


def check_ddp(world):
    model = DistributedDataParallel(torch.nn.Linear(2, 1).to(world.device), device_ids=[world.device.index])
    model(torch.full((1, 2), float(world.rank + 1), device=world.device)).sum().backward()
    assert model.module.weight.grad.tolist() == [[(world.size + 1) / 2] * 2]


def check_claims(world):
    """Everything that `ranks_need` would let through works."""
    backend, refused = platform.backend_of(world.backend), {}
    ops = set(listing(backend, "ops", "cuda")) - (BETWEEN_TWO if world.size == 1 else set())
    for attempt, names in ((call, ops), (carry, listing(backend, "dtypes", "cuda"))):
        for name in sorted(names):
            try:
                attempt(name, world)
            except (RuntimeError, TypeError) as error:
                refused[name] = str(error)
    assert not refused


@one_nccl_rank
class TestOneNcclRank:
    @pytest.mark.parametrize("again", range(2))
    def test_the_device_is_current_and_bound(self, world, again):
        assert world.device == torch.empty(1, device="cuda").device == torch.device("cuda", 0)
        assert (dist.get_backend(), dist.group.WORLD.bound_device_id) == ("nccl", world.device)
        assert torch.cuda.device_count() == 1
        assert "ACCELERATE_USE_CPU" not in os.environ
        assert total(world) == 1

    def test_ddp(self, world):
        check_ddp(world)

    def test_claims(self, world):
        check_claims(world)

    @pytest.mark.ranks(backend="cpu:gloo,cuda:nccl")
    def test_a_pairing_serves_both_devices(self, world):
        assert dist.get_backend_config() == "cpu:gloo,cuda:nccl"
        dist.all_reduce(torch.ones(1))
        assert total(world) == 1


@two_gloo_ranks
class TestGlooWithCudaTensors:
    def test_all_reduce(self, world):
        assert world.device.type == "cuda"
        assert total(world) == 3

    def test_ddp(self, world):
        check_ddp(world)

    def test_claims(self, world):
        check_claims(world)


@pytest.mark.parametrize("engine", ["fork", "spawn", "pool"])
def test_every_engine(gpus, engine):
    assert [everyrank.run(total, 1, backend="nccl", engine=engine) for _ in range(2)] == [[1], [1]]


def test_auto_finds_the_gpu(gpus):
    assert platform.pairs(["auto"], None) == [("cuda", "nccl")]


def test_more_nccl_ranks_than_cards_share_one(gpus):
    if torch.version.hip:
        pytest.skip("shared GPUs need an NVIDIA card")
    size = gpus + 1
    assert everyrank.run(total, size, backend="nccl", share_devices=True) == [size * (size + 1) / 2] * size


def test_hidden_gpus_are_not_found(gpus):
    with pytest.raises(everyrank.WorldSkipped, match="found 0 with CUDA_VISIBLE_DEVICES=''"):
        everyrank.run(total, 1, backend="nccl", env={"CUDA_VISIBLE_DEVICES": ""})


def test_a_kernels_late_error_fails_the_test_that_launched_it(gpus):
    def index_out_of_range(world):
        # A GPU index is checked by the kernel, after the call has returned.
        torch.ones(2, device=world.device)[torch.tensor([5], device=world.device)]

    with pytest.raises((everyrank.RankFailedError, everyrank.RankCrashedError)):
        everyrank.run(index_out_of_range, 1, device="cuda", backend="gloo")


def test_probing_leaves_cuda_alone_and_ranks_survive_a_parent_that_does_not(gpus):
    in_new_interpreter(
        """
        import torch, everyrank
        from everyrank._rank import platform

        def ones(world):
            return torch.ones(2, device=world.device).sum().item()

        assert platform.pairs(["auto"], None) == [("cuda", "nccl")]
        assert everyrank.run(ones, 1, backend="nccl") == [2]
        assert platform.initialised() is None
        assert torch.cuda.is_available() and not torch.cuda.is_initialized()
        assert platform.initialised() in ("cuda", "rocm")
        torch.ones(1, device="cuda")
        assert everyrank.run(ones, 1, backend="nccl") == [2]
        """
    )


@pytest.mark.ranks("all", device="cuda")
class TestEveryGpu:
    def test_each_rank_has_its_own(self, world):
        seen = [None] * world.size
        dist.all_gather_object(seen, str(torch.cuda.get_device_properties(world.device).uuid))
        assert len(set(seen)) == world.size
        assert world.device.index == int(os.environ["LOCAL_RANK"])

    def test_ddp(self, world):
        check_ddp(world)

    @pytest.mark.ranks(2)
    def test_claims(self, world):
        check_claims(world)
