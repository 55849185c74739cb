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
