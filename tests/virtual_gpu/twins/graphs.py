"""CUDA graphs, on two ranks."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from virtual_gpu.twins.expectations import finds, raises


def _ones():
    return torch.ones(4, device="cuda")


def _captured(function):
    """The graph and the result. Unlike ``torch.cuda.graph``, it raises the first error."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        graph.capture_begin()
        try:
            result = function()
        except RuntimeError as error:
            try:
                graph.capture_end()
            finally:
                raise error
        graph.capture_end()
    return graph, result


def _warmed_up(function):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)


def nothing_runs_until_the_replay_and_numbers_are_frozen():
    x, step, graph = _ones(), torch.tensor(2.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        y = x.mul_(step) + 1
    assert x.tolist() == [1] * 4 and not torch.cuda.is_current_stream_capturing()
    step.fill_(10)
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([4] * 4, [5] * 4)


def a_whole_step_trains_as_it_does_eagerly():
    def train(graphed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)).cuda()
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
        batches = torch.randn(4, 2, 6, 4, device="cuda")[:, dist.get_rank()]
        x = batches[0].clone()
        torch.cuda.manual_seed(dist.get_rank())

        def step():
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            works = [dist.all_reduce(each.grad, async_op=True) for each in model.parameters()]
            for work in works:
                work.wait()
            optimizer.step()
            dist.all_reduce(loss := loss.detach())
            return loss

        _warmed_up(step)
        graph, loss = _captured(step) if graphed else (None, None)
        losses = []
        for batch in batches[1:]:
            x.copy_(batch)
            losses.append((graph.replay() or loss if graph else step()).item())
        return losses, model.state_dict(), torch.rand(4, device="cuda")

    assert_close(train(True), train(False), atol=0, rtol=0)


def one_rank_replays_what_the_other_calls():
    x = _ones()
    dist.all_reduce(x)
    step = _captured(lambda: dist.all_reduce(x))[0].replay if dist.get_rank() else lambda: dist.all_reduce(x)
    for _ in range(3):
        step()
    assert x.tolist() == [16] * 4


def graphed_callables():
    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda()
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(plain), (_ones(),))
    for model in (plain, graphed):
        model(_ones() * 3).sum().backward()
    assert_close(graphed[0].weight.grad, plain[0].weight.grad)


def checkpointing_draws_the_same_mask_in_each_replay():
    if "virtual" not in torch.cuda.get_device_name() and torch.__version__ < "2.10":
        return  # The generator's state cannot be read during a capture.
    x = torch.ones(64, device="cuda", requires_grad=True)

    def step():
        y = checkpoint(nn.functional.dropout, x, use_reentrant=False)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    graph, (y, gradient) = _captured(step)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert torch.equal(y, gradient) and not torch.equal(y, first)


def pinned_memory_is_read_at_the_replay():
    source, target = torch.ones(4).pin_memory(), torch.zeros(4).pin_memory()
    graph, _ = _captured(lambda: target.copy_(source.cuda(non_blocking=True) * 2, non_blocking=True))
    source.fill_(3)
    graph.replay()
    torch.cuda.synchronize()
    assert target.tolist() == [6] * 4


def external_events_order_a_replay_with_other_work():
    if torch.__version__ < "2.8":
        return
    x, host, branch, side = _ones(), torch.zeros(4).pin_memory(), torch.cuda.Stream(), torch.cuda.Stream()
    filled, copied = torch.cuda.Event(external=True), torch.cuda.Event(external=True)

    def work():
        torch.cuda.current_stream().wait_event(filled)
        branch.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(branch):
            host.copy_(x, non_blocking=True)
        copied.record(branch)
        torch.cuda.current_stream().wait_stream(branch)

    filled.record()
    graph, _ = _captured(work)
    for value in (2, 3):
        with torch.cuda.stream(side):
            x.fill_(value)
            filled.record()
        graph.replay()
        copied.synchronize()
        assert host.tolist() == [value] * 4


@finds("freed-in-use")
def an_input_is_rebound(right):
    x, graph = _ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 2  # <-
    x = x.copy_(_ones() * 5) if right else _ones() * 5  # <-
    graph.replay()  # <-
    assert y.tolist() == [10] * 4


@finds("uninitialised")
def a_result_is_used_with_no_replay(right):
    x = _ones()
    graph, y = _captured(lambda: x * 2)  # <-
    if right:
        graph.replay()
    y.sum()  # <-


@finds("stream-race")
def branches_race(right):
    x, branch, graph = _ones(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        branch.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(branch):
            x.add_(1)  # <-
        if right:
            torch.cuda.current_stream().wait_stream(branch)
        x.mul_(2)  # <-
        torch.cuda.current_stream().wait_stream(branch)
    graph.replay()  # <-
    assert x.tolist() == [4] * 4


@raises(RuntimeError, "operation not permitted when stream is capturing")
def item_during_a_capture(right):
    x = _ones()
    _captured(lambda: x.sum() if right else x.sum().item())


@raises(RuntimeError, "operation not permitted when stream is capturing")
def a_mask_during_a_capture(right):
    x = _ones()
    _captured(lambda: x.masked_fill(x > 0, 0) if right else x[x > 0])


@raises(RuntimeError, "captur")
def pageable_memory_during_a_capture(right):
    x, host = _ones(), torch.ones(4, pin_memory=right)
    _captured(lambda: x.add_(1).copy_(host, non_blocking=right))


@raises(RuntimeError, "capturing stream has unjoined work")
def a_collective_that_is_not_awaited(right):
    def reduce():
        work = dist.all_reduce(x, async_op=True)
        return work.wait() if right else None

    dist.all_reduce(x := _ones())
    _captured(reduce)


@raises(RuntimeError, "must be captured on a non-default stream")
def the_default_stream(right):
    _captured(_ones) if right else torch.cuda.CUDAGraph().capture_begin()


@raises(RuntimeError, "without a preceding successful capture")
def a_replay_with_no_capture(right):
    (_captured(_ones)[0] if right else torch.cuda.CUDAGraph()).replay()
