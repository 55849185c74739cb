"""What a process has only once must not give a rank a wrong result, or a wrong pass."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel

import everyrank

pytestmark = pytest.mark.ranks(2, engine="thread")

SHARED = torch.nn.Linear(2, 1)


def test_assert_same_refuses_to_compare_a_tensor_with_itself():
    everyrank.assert_same(torch.ones(2))
    with pytest.raises(everyrank.UsageError, match=r"value\.weight is the very same tensor"):
        everyrank.assert_same(SHARED)


def test_each_rank_has_its_own_loss_parallel():
    logits = distribute_tensor(
        torch.ones(4, 4, requires_grad=True), init_device_mesh("cpu", (2,)), [Shard(1)]
    )
    with loss_parallel():
        torch.nn.functional.cross_entropy(logits, torch.zeros(4, dtype=torch.long)).backward()
    assert logits.grad.full_tensor()[0].tolist() == [-0.1875, 0.0625, 0.0625, 0.0625]


def test_the_profiler_is_refused():
    with pytest.raises(everyrank.UsageError, match="profiler"), torch.profiler.profile():
        dist.barrier()
