"""The ways in which a kernel can run agree, and what it is taken to touch is what it does touch."""

import random
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from everyrank import _virtual_gpu

pytestmark = pytest.mark.ranks(1, virtual_gpus=1, init=False, timeout=300)


def tensors(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def with_gradient(op, sample):
    x = sample.input
    differentiable = op.supports_autograd and isinstance(x, torch.Tensor) and x.is_floating_point()
    x = x.detach().requires_grad_() if differentiable else x
    results = tensors(op(x, *sample.args, **sample.kwargs))
    if followed := [each for each in results if each.requires_grad and differentiable]:
        ones = list(map(torch.ones_like, followed))
        results += tensors(torch.autograd.grad(followed, x, ones, allow_unused=True))
    return [each.detach() for each in results]


def test_every_operator_gives_in_a_replay_what_it_gives_at_once():
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    torch.cuda.set_stream(torch.cuda.Stream())
    compared, differing = 0, []
    for op in op_db:
        if any(word in op.name for word in ("empty", "resize", "sparse", "jiterator")):
            continue
        if op.name == "linalg.ldl_solve" and torch.__version__ < "2.7":
            continue  # Its capture corrupts the heap.
        try:
            sample = next(
                each for each in op.sample_inputs("cuda", torch.float32) if tensors(each.input)[0].numel() > 1
            )
            torch.cuda.set_sync_debug_mode("error")
            # OpInfo sets this seed around random operators.
            torch.manual_seed(42)
            expected = [each.clone() for each in with_gradient(op, sample)]
        except Exception:  # It waits for the device, or does not take float32.
            continue
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        torch.manual_seed(42)
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = with_gradient(op, sample)
        graph.replay()
        compared += 1
        try:
            assert_close(results, expected, atol=0, rtol=0, equal_nan=True, check_stride=False)
        except AssertionError:
            differing.append(op.full_name)
    assert not differing and compared > 450


def picking(rng, x):
    """A function that writes ones to some elements of a tensor like `x`, on whichever device."""
    dim = rng.randrange(-3, 3)

    def indices(bound, *shape):
        return torch.tensor([rng.randrange(bound) for _ in range(torch.Size(shape).numel())]).view(shape)

    rows, elements = indices(x.size(dim), 1), indices(x.size(dim), 2, 1, 2)
    first, last = indices(x.size(0), 2, 1) - x.size(0), indices(x.size(2), 2)
    return rng.choice(
        [
            ((rows,), lambda x, one, rows: x.index_fill_(dim, rows, 1)),
            ((elements,), lambda x, one, elements: x.scatter_(dim, elements, 1)),
            ((first, last), lambda x, one, first, last: x.__setitem__((first, slice(None), last), one)),
            ((last,), lambda x, one, last: x[1:, ::2].__setitem__((..., last), one)),
        ]
    )


def test_two_writes_by_index_race_exactly_when_they_share_an_element():
    from everyrank._virtual_gpu import races

    _virtual_gpu.set_reporter((found := []).append)
    rng, seen = random.Random(0), set()
    one, streams = torch.ones((), device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    for _ in range(300):
        order = rng.sample(range(3), 3)
        x, writers = torch.zeros(3, 4, 5, device="cuda").permute(order), torch.zeros(3, 4, 5).permute(order)
        writes = [picking(rng, x) for _ in streams]
        on_gpu = [[each.cuda() for each in indices] for indices, _ in writes]
        torch.cuda.synchronize()
        races.reset()
        found.clear()
        for stream, (indices, write), moved in zip(streams, writes, on_gpu, strict=True):
            write(own := torch.zeros_like(writers), torch.ones(()), *indices)
            writers += own
            with torch.cuda.stream(stream):
                write(x, one, *moved)
        torch.cuda.synchronize()
        assert bool(found) == (writers.max().item() == 2)
        seen.add(bool(found))
    assert seen == {False, True}


def test_the_host_races_exactly_with_the_pinned_bytes_that_are_unfinished():
    from everyrank._virtual_gpu import races

    _virtual_gpu.set_reporter((found := []).append)
    rng, seen, x = random.Random(0), set(), torch.ones(4000, device="cuda")

    def part():
        return slice(start := rng.randrange(3000), start + rng.choice((1, 30, 1000)))

    for _ in range(300):
        host, copies, events = torch.zeros(4000, pin_memory=True), [], []
        for _ in range(4):
            copies.append((at := part(), to_host := rng.random() < 0.5))
            (host if to_host else x)[at].copy_((x if to_host else host)[at], non_blocking=True)
            events.append(torch.cuda.current_stream().record_event())
        events[finished := rng.randrange(3)].synchronize()
        used, writes = part(), rng.random() < 0.5
        host[used].zero_() if writes else host[used].sum()
        unfinished = [at for at, to_host in copies[finished + 1 :] if to_host or writes]
        assert bool(found) == any(at.start < used.stop and used.start < at.stop for at in unfinished)
        seen.add(bool(found))
        races.reset()
        found.clear()
    assert seen == {False, True}


def test_a_foreign_kernel_is_checked_and_captured():
    from everyrank._virtual_gpu import kernels

    def double_the_first_row(x):
        return [], [x[0].mul_(2)]

    _virtual_gpu.set_reporter((found := []).append)
    x, y, graph = torch.ones(2, 2, device="cuda"), torch.empty(2, 2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kernels.launch_traced("traced", double_the_first_row, [x])
        kernels.launch("plain", lambda x, y: torch.add(x, 1, out=y), [x], [y])
    graph.replay()
    graph.replay()
    assert y.tolist() == [[5, 5], [2, 2]]
    with torch.cuda.stream(torch.cuda.Stream()):
        kernels.launch_traced("traced", double_the_first_row, [x])
    x[1].sum()
    assert not found
    x[0].sum()
    assert "traced writes it" in str(*found)


def test_skipped_kernels_take_the_memory_that_computed_ones_do():
    from everyrank._virtual_gpu import hollow

    def train():
        torch.cuda.reset_peak_memory_stats()
        model = nn.Sequential(nn.Embedding(99, 64), nn.Linear(64, 512), nn.GELU(), nn.LayerNorm(512)).cuda()
        optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(64, device="cuda")
        for _ in range(2):
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()
        return torch.cuda.max_memory_allocated(), tokens.sum().item()

    train()
    computed = train()
    hollow.begin()
    assert train() == computed
    # Computing this product would take hours.
    large = torch.ones(1 << 15, 1 << 15, device="cuda")
    assert (large @ large).shape == large.shape


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_products_of_16_bits_are_those_of_float64_rounded(dtype):
    a, image = torch.randn(8, 300).to(dtype), torch.randn(2, 3, 6, 6).to(dtype)
    for compute, x in (
        (lambda x: x @ x.T, a),
        (lambda x: x[:, :8].clone().addmm_(x, x.T), a),
        (lambda x: torch.mm(x, x.T, out=x.new_empty(0)), a),
        (lambda x: nn.functional.conv2d(x, x[..., :3, :3]), image),
    ):
        assert_close(compute(x.cuda()).cpu(), compute(x.double()).to(dtype))


@pytest.mark.ranks(2, virtual_gpus=2, init=True, check="strict")
def test_parallel_training_with_every_kernel_queued_that_can_be(monkeypatch):
    from virtual_gpu.twins import training

    monkeypatch.setattr(sys.modules["everyrank._virtual_gpu.nccl.queue"], "_PATIENCE", 0)
    for program in (training.ddp, training.fsdp2, training.tensor_parallelism, training.pipelining):
        program()
