"""Programs for one process, about what a kernel really reads and writes."""

import torch
from torch import nn
from virtual_gpu.twins.expectations import finds


def _together(first, second):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first()
    second()
    torch.cuda.synchronize()


def _on_gpu(*values):
    return torch.tensor(values, device="cuda")


@finds("stream-race")
def rows_by_index(right):
    cache, new = torch.zeros(4, 2, device="cuda"), torch.ones(2, 2, device="cuda")
    written, read = _on_gpu(3, 1), _on_gpu(0, 2 if right else 3)
    _together(
        lambda: cache.index_copy_(0, written, new),  # <-
        lambda: nn.functional.embedding(read, cache),  # <-
    )


@finds("stream-race")
def batch_norm_writes_its_statistics(right):
    norm, x = nn.BatchNorm1d(2).cuda().train(not right), torch.ones(4, 2, device="cuda")
    _together(
        lambda: norm.running_mean.clone(),  # <-
        lambda: norm(x),  # <-
    )


@finds("stream-race")
def a_fused_optimizer_writes_gradients_only_to_unscale(right):
    weight = nn.Parameter(torch.ones(4, device="cuda"))
    optimizer, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler(enabled=not right)
    scaler.scale(weight.sum()).backward()
    _together(
        lambda: weight.grad.norm(),  # <-
        lambda: scaler.step(optimizer),  # <-
    )


@finds("uninitialised")
def a_layer_left_as_to_empty_made_it(right):
    layer = nn.Linear(8, 8, device="meta").to_empty(device="cuda")  # <-
    nn.init.zeros_(layer.bias)
    if right:
        nn.init.normal_(layer.weight)
    layer(torch.ones(8, device="cuda"))  # <-


@finds("uninitialised")
def unwritten_memory_is_moved_and_cast(right):
    x = torch.empty(4, 8, device="cuda")  # <-
    x[:3] = 1
    flat = torch.cat([x.flatten(), x[0]]).half().view(5, 8)
    flat[2 if right else 3].sum()  # <-


def what_ignores_its_input_may_get_unwritten_memory():
    x = torch.ones(1, 4, 4, device="cuda")
    assert torch.baddbmm(torch.empty_like(x), x, x, beta=0).sum().item() == 64
    assert torch.where(x > 0, x, torch.empty_like(x)).cummax(1).values.sum().item() == 16
    assert torch.add(x, x, out=torch.empty_like(x)).sum().item() == 32
    first = _on_gpu(0)
    assert torch.empty_like(x).index_reduce_(0, first, x, "amax", include_self=False).sum().item() == 16
    assert (
        torch.empty_like(x).scatter_reduce(0, first.expand_as(x), x, "sum", include_self=False).sum().item()
        == 16
    )
    weight = nn.Parameter(x)
    weight.grad = x.clone()
    torch.optim.SGD([weight], momentum=0.9, fused=True).step()
