import gc

import pytest
import torch
import torch._dynamo


@pytest.fixture(autouse=True, scope="module")
def quick_comparisons():
    """Small tensors are faster on one thread, and the search for a module's parents skips frozen objects."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    gc.freeze()
    yield
    gc.unfreeze()
    torch.set_num_threads(threads)
