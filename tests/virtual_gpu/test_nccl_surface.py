"""The less used parts of ``ProcessGroupNCCL``. The expectations are from torch's source, not a card."""

import json
import pickle
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="virtual GPUs need Linux")
c10d = torch._C._distributed_c10d
has_errors = pytest.mark.skipif(not hasattr(c10d, "ErrorType"), reason="this torch has no get_error")


def backend():
    return dist.group.WORLD._get_backend(torch.device("cuda"))


@pytest.mark.ranks(2, virtual_gpus=2)
def test_results_timing_and_the_flight_recorder():
    dist.group.WORLD._enable_collectives_timing()
    dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(minutes=1))
    x = torch.ones(3, device="cuda")
    work = dist.all_reduce(x, async_op=True)
    assert c10d.WorkResult(work.get_future_result().wait()) == c10d.WorkResult.SUCCESS
    work.wait()
    assert x.tolist() == [2] * 3 and work._get_duration() >= 0
    last = pickle.loads(c10d._dump_nccl_trace())["entries"][-1]
    assert (last["profiling_name"], last["input_sizes"], last["state"]) == (
        "nccl:all_reduce",
        [[3]],
        "completed",
    )
    assert json.loads(c10d._dump_nccl_trace_json(onlyActive=True))["entries"] == []


@has_errors
@pytest.mark.ranks(1, virtual_gpus=2, env={"TORCH_NCCL_NAN_CHECK": "1"})
def test_a_nan_is_found_where_the_host_next_waits():
    dist.all_reduce(torch.tensor([torch.inf], device="cuda"))
    torch.cuda.synchronize()
    assert backend().get_error() == c10d.ErrorType.SUCCESS
    with pytest.raises(RuntimeError, match=r"all_reduce failed: .*device-side assert.*NaN"):
        dist.all_reduce(torch.tensor([torch.nan], device="cuda"))
        torch.cuda.synchronize()
    assert backend().get_error() == c10d.ErrorType.COMM_ERROR


@pytest.mark.ranks(2, virtual_gpus=2, env={"TORCH_NCCL_NAN_CHECK": "1"})
def test_a_nan_that_is_only_overwritten_is_none(world):
    x = torch.tensor([torch.nan if world.rank else 1], dtype=torch.float32, device="cuda")
    dist.broadcast(x, 0)
    assert x.item() == 1


@pytest.mark.ranks(2, virtual_gpus=2)
def test_dcps_stager_registers_shared_memory():
    staging = pytest.importorskip("torch.distributed.checkpoint.staging")
    if not hasattr(staging, "DefaultStager"):
        pytest.skip("this torch has no DefaultStager")
    stager = staging.DefaultStager()
    state = {"w": torch.arange(4.0, device="cuda")}
    staged = stager.stage(state).result()["w"]
    assert staged.tolist() == [0, 1, 2, 3] and staged.is_pinned() and staged.is_shared()
    stager.close()


@pytest.mark.ranks(1, virtual_gpus=2)
def test_registering_twice_is_an_error():
    cudart, x = torch.cuda.cudart(), torch.zeros(1024)
    torch.cuda.check_error(cudart.cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    with pytest.raises(torch.cuda.CudaError, match="already mapped"):
        torch.cuda.check_error(cudart.cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    assert x.is_pinned()
    assert [int(cudart.cudaHostUnregister(x.data_ptr())) for _ in range(2)] == [0, 713] and not x.is_pinned()


@pytest.mark.ranks(2, virtual_gpus=2)
def test_unwritten_integers_add_nothing(world):
    """Accelerate's `gather_tensor_shape` counts on the zeros of fresh memory."""
    for dtype in (torch.int32, torch.int64):
        sizes = torch.empty(1024, dtype=dtype, device="cuda")
        if world.rank == 0:
            sizes[:3] = torch.tensor([3, 0x0B0B0B0B, 7])
        dist.all_reduce(sizes)
        assert sizes[:5].tolist() == [3, 0x0B0B0B0B, 7, 0, 0]


@pytest.mark.ranks(2, virtual_gpus=2, init=False)
def test_groups_that_share_their_options_keep_their_members(world):
    torch.cuda.set_device(world.rank)
    dist.init_process_group("nccl")
    options = dist.ProcessGroupNCCL.Options()
    both = dist.new_group([0, 1], pg_options=options)
    for rank in range(2):
        dist.new_group([rank], pg_options=options)
    x = torch.ones(1, device="cuda")
    dist.all_reduce(x, group=both)
    assert x.item() == 2
