import pytest
import torch

from everyrank._rank.tap.training import digests


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
@pytest.mark.parametrize("shape", [(3, 5), (45, 45), (301, 257)])
def test_a_digest_follows_the_values_and_not_the_layout(shape, dtype):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert digests.of(tensor) == digests.of(tensor.T.contiguous().T) != digests.of(tensor + 1)
    assert len(digests.sample(tensor)) <= 2048 * dtype.itemsize


def test_a_tensor_without_data_has_no_sample():
    freed = torch.ones(8)
    freed.untyped_storage().resize_(4)
    without = (freed, torch.ones(8, device="meta"), torch.ones(8).to_sparse())
    assert [digests.sample(tensor) for tensor in without] == [None] * 3
