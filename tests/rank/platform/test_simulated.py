"""The accelerator path, on the simulated device."""

import os

import pytest
import torch
import torch.distributed as dist
from support.platforms import in_new_interpreter, needs_sim

import everyrank
from everyrank._rank import platform

pytestmark = needs_sim


def placement(world):
    x = torch.tensor([world.rank + 1.0], device="sim")
    dist.all_reduce(x)
    assert x.device == world.device
    return world.device.index, torch.sim.physical_index(), x.item()


@pytest.mark.parametrize("engine", ["fork", "spawn"])
def test_each_rank_gets_its_own_device_within_the_visible_ones(monkeypatch, engine):
    monkeypatch.setenv("SIM_VISIBLE_DEVICES", "3,1")
    assert everyrank.run(placement, "all", device="sim", engine=engine) == [(0, 3, 3), (1, 1, 3)]
    assert platform.initialised() != "sim" and not hasattr(torch, "sim")


def test_sharing_is_asked_for(monkeypatch):
    monkeypatch.setenv("SIM_VISIBLE_DEVICES", "2")
    with pytest.raises(
        everyrank.WorldSkipped, match="needs 2 sim devices, found 1 with SIM_VISIBLE_DEVICES='2'"
    ):
        everyrank.run(placement, 2, device="sim")
    assert everyrank.run(placement, 2, device="sim", share_devices=True) == [(0, 2, 3), (0, 2, 3)]


@pytest.mark.ranks(2, backend="cpu:gloo,sim:simccl")
def test_a_pairing_serves_both_devices(world):
    assert (world.backend, world.device.type) == ("cpu:gloo,sim:simccl", "sim")
    assert world.device.index == int(os.environ["LOCAL_RANK"])
    for device in ("cpu", "sim"):
        x = torch.ones(1, device=device)
        dist.all_reduce(x)
        assert x.item() == 2


@pytest.mark.ranks(2, device="sim", init=False)
def test_a_test_may_make_the_group_itself(world):
    dist.init_process_group()
    assert placement(world)[2] == 3


@pytest.mark.ranks(2, device="sim")
def test_fsdp_and_unused_parameters(world):
    fully_shard = pytest.importorskip("torch.distributed.fsdp").fully_shard
    data = torch.full((1, 2), world.rank + 1.0, device=world.device)
    sharded = fully_shard(torch.nn.Linear(2, 2).to(world.device))
    sharded(data).sum().backward()
    assert sharded.weight.grad.full_tensor().tolist() == [[1.5, 1.5]] * 2

    layer = torch.nn.Linear(2, 2)
    layer.unused = torch.nn.Parameter(torch.ones(1))
    ddp = torch.nn.parallel.DistributedDataParallel(layer.to(world.device), find_unused_parameters=True)
    ddp(data).sum().backward()
    assert (layer.weight.grad.tolist(), layer.unused.grad) == ([[1.5, 1.5]] * 2, None)


def test_the_checker_sees_a_vendors_backend():
    def disagree(world):
        dist.all_reduce(
            torch.ones(2, device=world.device), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank]
        )

    with pytest.raises(everyrank.RankFailedError) as caught:
        everyrank.run(disagree, 2, device="sim")
    assert [finding.grade for finding in caught.value.findings] == ["error"]


def test_an_error_that_surfaces_at_synchronize_fails_the_rank():
    def queue_bad_work(world):
        def synchronize(index):
            raise RuntimeError(f"a kernel on device {index} failed")

        if world.rank == 1:
            torch.accelerator.synchronize = synchronize

    with pytest.raises(everyrank.RankFailedError, match="a kernel on device 1 failed"):
        everyrank.run(queue_bad_work, 2, device="sim")


def test_a_device_that_only_torch_knows_and_a_parent_that_has_touched_it():
    in_new_interpreter(
        """
        import os, sys
        import torch
        import everyrank, simulated_device
        from everyrank._rank import platform
        from everyrank._core.model.spec import WorldSpec

        assert "simulated_device._C" not in sys.modules
        published = platform.vendors._published
        platform.vendors._published = lambda group: {}
        simulated_device.load_backend()
        assert platform.pairs(["auto"], None) == platform.pairs(None, ["simccl"]) == [("sim", "simccl")]
        assert platform.all_ranks("sim") == 4
        assert platform.initialised() is None

        device = platform.enter(WorldSpec(device="sim", backend="simccl"), 2)
        assert device == torch.empty(1, device="sim").device == torch.device("sim:2")
        assert platform.initialised() == "sim"
        if os.fork() == 0:
            try:
                torch.empty(1, device="sim")
            except RuntimeError as error:
                os._exit(7 * ("forked" in str(error)))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

        platform.vendors._published = published
        platform.probes._survey_device.cache_clear()
        ones = lambda world: torch.ones(3, device=world.device).sum().item()
        assert everyrank.run(ones, 2, device="sim") == [3, 3]
        """
    )
