"""Digests of tensors on a GPU find the same bugs, and neither cause a race nor hide one."""

import pytest
import torch
from support.training import DDP, F, batches, findings, mlp, nn, sgd, update


def codes(program, *args, **keywords):
    return {one.code for one in findings(program, *args, device="cuda", virtual_gpus=2, **keywords)}


def trains(world, bug):
    torch.manual_seed(0 if bug == "same-randomness" else world.rank)
    model = DDP(mlp(nn.Dropout()).to(world.device))
    optimizer = sgd(model, momentum=0.9)
    for x, y in batches(0 if bug == "same-batches" else world.rank):
        forward = model.module if bug == "replicas-drift" else model
        update(optimizer, F.mse_loss(forward(x.to(world.device)), y.to(world.device)))


@pytest.mark.parametrize("bug", [None, "replicas-drift", "same-batches", "same-randomness"])
def test_a_bug_on_the_gpu(bug):
    assert codes(trains, bug) == {bug} - {None}


def reads_weights_on_another_stream(world, waits):
    weight, side = nn.Parameter(torch.ones(4, device=world.device)), torch.cuda.Stream()
    weight.grad = torch.ones_like(weight)
    torch.cuda.synchronize()
    torch.optim.SGD([weight]).step()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        weight.detach().sum()
    torch.cuda.synchronize()


def test_the_copy_after_a_step_does_not_hide_a_race():
    racing = codes(reads_weights_on_another_stream, False, ignore="advice")
    assert racing and codes(reads_weights_on_another_stream, False) == racing
    assert not codes(reads_weights_on_another_stream, True)


def updates_an_idle_weight_on_another_stream(world):
    idle, side = nn.Parameter(torch.ones(4, device=world.device)), torch.cuda.Stream()
    optimizer = torch.optim.SGD([idle])
    torch.cuda.synchronize()
    with torch.cuda.stream(side), torch.no_grad():
        idle.add_(1)
    # It has no gradient, so the step does not read it, and only our digest does.
    optimizer.step()
    torch.cuda.synchronize()


def test_a_digest_is_no_race():
    assert not codes(updates_an_idle_weight_on_another_stream)
