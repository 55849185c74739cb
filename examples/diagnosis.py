"""A training loop that would hang for half an hour, and what everyrank says about it."""

import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import everyrank


def validate(model):
    return model(torch.randn(8, 3)).mean()


def fit(world):
    model = DistributedDataParallel(torch.nn.BatchNorm1d(3))
    if world.rank == 0:
        validate(model)
    dist.barrier()


if __name__ == "__main__":
    # The first call waits for torch's import, so keep that out of the time.
    everyrank.run(lambda world: None, 4)
    began = time.perf_counter()
    try:
        everyrank.run(fit, 4)
    except everyrank.WorldError as error:
        print(
            f"\nThis mistake is planted. After {time.perf_counter() - began:.2f} s everyrank says:\n\n{error}"
        )
    else:
        raise SystemExit("The mistake went unnoticed.")
