"""A simulated accelerator, ``sim``, and its backend, ``simccl``. Importing this changes nothing in torch."""

from functools import cache


@cache
def load_device() -> None:
    """Make ``torch.device("sim")`` and ``torch.sim`` exist. Starts no runtime."""
    import torch

    torch.utils.rename_privateuse1_backend("sim")
    from simulated_device import runtime

    torch._register_device_module("sim", runtime)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


@cache
def load_backend() -> None:
    """Make ``init_process_group("simccl")`` work."""
    load_device()
    import torch.distributed as dist

    from simulated_device import _C

    def create(store, rank, size, timeout):
        return _C.over(dist.ProcessGroupGloo(store, rank, size, timeout))

    dist.Backend.register_backend("simccl", create, devices=["sim"])
