"""`torch.distributed.rpc`. Rank 0 drives; the others leave the body at once and go on serving."""

import threading

import pytest
import torch
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

import everyrank

pytestmark = pytest.mark.ranks(2, device="cpu")


def whose_rank():
    return everyrank.current_world().rank


def test_rpc_sync(world, ranks_rpc):
    peer = (world.rank + 1) % world.size
    assert rpc.rpc_sync(ranks_rpc[peer], whose_rank) == peer


@pytest.mark.ranks(3)
def test_rpc_async(world, ranks_rpc):
    futures = [rpc.rpc_async(worker, whose_rank) for worker in ranks_rpc]
    assert torch.futures.wait_all(futures) == [0, 1, 2]


def test_remote_reference(world, ranks_rpc):
    if world.rank == 0:
        value = rpc.remote(ranks_rpc[1], torch.arange, args=(3,))
        value.rpc_sync().add_(10)
        assert value.owner_name() == "worker1"
        assert value.to_here().tolist() == [10, 11, 12]


def test_distributed_autograd(world, ranks_rpc):
    if world.rank == 0:
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        with dist_autograd.context() as context:
            squares = rpc.rpc_sync(ranks_rpc[1], torch.mul, args=(x, x))
            dist_autograd.backward(context, [squares.sum()])
            assert dist_autograd.get_gradients(context)[x].tolist() == [2.0, 4.0]


def make_weight():
    return torch.tensor([1.0, 2.0], requires_grad=True)


def test_distributed_optimizer(world, ranks_rpc):
    from torch.distributed.optim import DistributedOptimizer

    if world.rank == 0:
        weight = rpc.remote(ranks_rpc[1], make_weight)
        optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=0.25)
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [weight.to_here().square().sum()])
            optimizer.step(context)
        assert weight.to_here().tolist() == [0.5, 1.0]


class ParameterServer:
    def __init__(self):
        self.weight = torch.zeros(2)
        self.lock = threading.Lock()

    def push(self, gradient):
        with self.lock:
            self.weight -= gradient


def train(server, steps):
    for _ in range(steps):
        server.rpc_sync().push(torch.tensor([1.0, whose_rank()]))


@pytest.mark.ranks(3)
def test_parameter_server(world, ranks_rpc):
    if world.rank == 0:
        server = ParameterServer()
        reference = rpc.RRef(server)
        torch.futures.wait_all(
            [rpc.rpc_async(trainer, train, args=(reference, 5)) for trainer in ranks_rpc[1:]]
        )
        assert server.weight.tolist() == [-10.0, -15.0]
