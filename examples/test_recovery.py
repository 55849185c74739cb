"""Training is killed at each step in turn, resumes from its checkpoint, and ends as if undisturbed."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import everyrank

STEPS = 4


def train(world, folder):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # A checkpoint's metadata is written last, so one that has it is whole.
    first = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    if first:
        dcp.load(saved := state(), checkpoint_id=folder / str(first))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    for step in range(first, STEPS):
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(step * world.size + world.rank))
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        dcp.save(state(), checkpoint_id=folder / str(step + 1))
    return first, int(os.environ["TORCHELASTIC_RESTART_COUNT"]), model.module.state_dict()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return everyrank.run(train, 2, args=(tmp_path_factory.mktemp("undisturbed"),))[0][2]


@pytest.mark.parametrize("step", range(STEPS))
def test_recovery(step, undisturbed, tmp_path):
    # DDP makes one all_reduce in each step of this model.
    fault = everyrank.Fault("kill", rank=1, op="all_reduce", at=step + 1, restart="all")
    for resumed_at, restarts, weights in everyrank.run(train, 2, args=(tmp_path,), faults=fault):
        assert (resumed_at, restarts) == (step, 1)
        torch.testing.assert_close(weights, undisturbed, rtol=0, atol=0)
