"""The numbers and the memory of CUDA's own kernels, against float64 on the CPU. test_device.py runs them.

Nothing here knows everyrank.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

FLASH, EFFICIENT, CUDNN = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
)
MiB = 1 << 20


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_like_float64(function, *shapes, dtype=torch.half, reference=None):
    """In the result, and in the gradient of each input."""
    starts, seen = [torch.randn(shape).to(dtype) for shape in shapes], []
    for compute, place in ((function, ("cuda", dtype)), (reference or function, ("cpu", torch.double))):
        inputs = [each.to(*place).requires_grad_() for each in starts]
        output = compute(*inputs)
        assert output.dtype == place[1]
        seen.append((output, torch.autograd.grad(output.sin().sum(), inputs)))
    limit = {torch.float: 1e-4, torch.half: 2e-2, torch.bfloat16: 1e-1}[dtype]
    assert_close(*seen, check_device=False, check_dtype=False, atol=limit, rtol=limit)


def written_out(query, key, value, bias=0, visible=None):
    key, value = (each.repeat_interleave(query.size(1) // each.size(1), 1) for each in (key, value))
    scores = query @ key.mT / math.sqrt(query.size(3)) + bias
    return (scores if visible is None else scores.masked_fill(~visible, -math.inf)).softmax(3) @ value


def peak_of(action):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


# Attention


@pytest.mark.parametrize(
    ("backend", "groups", "keys", "width", "causal"),
    [
        (FLASH, 2, 5, 8, True),
        (FLASH, 1, 9, 8, False),
        (EFFICIENT, 4, 9, 8, True),
        (EFFICIENT, 4, 9, 16, True),
        (CUDNN, 2, 5, 8, True),
        (CUDNN, 4, 9, 16, False),
    ],
)
def test_each_kernel_with_grouped_heads_and_other_sizes(backend, groups, keys, width, causal):
    def attend(*inputs):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=groups < 4)

    visible = torch.ones(5, keys, dtype=torch.bool).tril(0 if causal else keys)
    shapes = (2, 4, 5, 8), (2, groups, keys, 8), (2, groups, keys, width)
    assert_like_float64(attend, *shapes, reference=lambda *inputs: written_out(*inputs, visible=visible))


def test_the_gradient_of_a_bias():
    attend = sdpa_kernel(EFFICIENT)(F.scaled_dot_product_attention)
    assert_like_float64(attend, *[(2, 2, 5, 8)] * 3, (1, 2, 5, 5), dtype=torch.float, reference=written_out)


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_a_causal_mask_from_the_end(dtype):
    visible = torch.ones(3, 7, dtype=torch.bool).tril(4)
    assert_like_float64(
        lambda *inputs: F.scaled_dot_product_attention(*inputs, causal_lower_right(3, 7)),
        *((1, 2, 3, 8), (1, 2, 7, 8), (1, 2, 7, 8)),
        dtype=dtype,
        reference=lambda *inputs: written_out(*inputs, visible=visible),
    )


@pytest.mark.parametrize("backend", [FLASH, EFFICIENT, CUDNN])
def test_backward_drops_what_forward_dropped(backend):
    def attend(*inputs):
        torch.cuda.manual_seed(1)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, dropout_p=0.25)

    # With the identity for values, the output is the weights themselves.
    zeros = torch.zeros(1, 2, 16, 16, device="cuda", dtype=torch.half)
    kept = attend(zeros, zeros, zeros + torch.eye(16).to(zeros)).cpu() != 0
    assert 0.65 < kept.float().mean() < 0.85

    def reference(query, key, value):
        return ((query @ key.mT / 4).softmax(3) * kept / 0.75) @ value

    assert_like_float64(attend, *[zeros.shape] * 3, reference=reference)
    with sdpa_kernel(backend):
        ones = zeros + 1
        assert not torch.equal(*(F.scaled_dot_product_attention(ones, ones, ones, None, 0.25) for _ in "ab"))


@pytest.mark.parametrize("backend", [FLASH, EFFICIENT])
def test_each_replay_of_a_graph_drops_anew(backend):
    graph, ones = torch.cuda.CUDAGraph(), torch.ones(1, 2, 16, 16, device="cuda", dtype=torch.half)
    with torch.inference_mode(), sdpa_kernel(backend), torch.cuda.graph(graph):
        output = F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5)
    first, second = [(graph.replay(), output.float().cpu())[1] for _ in range(2)]
    assert not first.equal(second) and 0.8 < first.mean() < 1.2


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 0), (1, 2)])
def test_packed_documents(window):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    starts = torch.tensor([0, 3, 10, 11], device="cuda", dtype=torch.int32)
    document, distance = torch.tensor([0] * 3 + [1] * 7 + [2]), torch.arange(11) - torch.arange(11)[:, None]
    behind, ahead = (11 if size < 0 else size for size in window)
    visible = (document == document[:, None]) & (-behind <= distance) & (distance <= ahead)

    def reference(*inputs):
        return written_out(*(each.transpose(0, 1)[None] for each in inputs), visible=visible)[0].transpose(
            0, 1
        )

    assert_like_float64(
        lambda *inputs: varlen.varlen_attn(*inputs, starts, starts, 7, 7, window_size=window),
        *[(11, 2, 8)] * 3,
        reference=reference,
    )


def test_a_document_longer_than_the_longest():
    query = torch.ones(129, 1, 8, device="cuda", dtype=torch.half)
    starts = torch.tensor([0, 129], device="cuda", dtype=torch.int32)
    with pytest.raises(RuntimeError, match="129 queries, which is more than max_seqlen_q"):
        torch.ops.aten._flash_attention_forward(*[query] * 3, starts, starts, 64, 129, 0.0, False, False)


@pytest.mark.parametrize("dtype", [torch.half, torch.float])
def test_jagged_tensors(dtype):
    def attend(*values):
        starts = torch.tensor([0, 3, 8], device="cuda")
        jagged = (torch.nested.nested_tensor_from_jagged(each, starts).transpose(1, 2) for each in values)
        return F.scaled_dot_product_attention(*jagged, is_causal=True).transpose(1, 2).values()

    def reference(*values):
        visible = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5)).tril().bool()
        return written_out(*(each.transpose(0, 1)[None] for each in values), visible=visible)[0].transpose(
            0, 1
        )

    assert_like_float64(attend, *[(8, 2, 8)] * 3, dtype=dtype, reference=reference)


def test_compiled_flex_attention_holds_no_scores():
    mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 512, 512)
    compiled, visible = torch.compile(flex_attention), torch.ones(512, 512, dtype=torch.bool).tril()

    def check(attend):
        assert_like_float64(
            lambda *inputs: attend(*inputs, block_mask=mask),
            *[(1, 4, 512, 16)] * 3,
            reference=lambda *inputs: written_out(*inputs, visible=visible),
        )

    check(compiled)
    scores = 4 * 512 * 512 * 4
    assert peak_of(lambda: check(compiled)) < scores < peak_of(lambda: check(flex_attention))


def test_compiled_flex_attention_in_a_cuda_graph():
    documents, query = torch.arange(16, device="cuda") // 5, torch.randn(1, 2, 16, 16, device="cuda")
    mask = create_block_mask(lambda b, h, query, key: documents[query] == documents[key], None, None, 16, 16)
    compiled, graph = torch.compile(flex_attention, dynamic=False), torch.cuda.CUDAGraph()

    def step():
        leaf = query.detach().requires_grad_()
        return torch.autograd.grad(compiled(leaf, leaf, leaf, block_mask=mask).square().sum(), leaf)

    step()
    with torch.cuda.graph(graph):
        gradient = step()
    query.normal_()
    graph.replay()
    assert_close(gradient, step())


@pytest.mark.parametrize(("dtype", "groups"), [(torch.float, 4), (torch.bfloat16, 2)])
def test_attention_with_dropout_holds_no_scores(dtype, groups):
    query = torch.randn(1, 4, 1024, 16, device="cuda", dtype=dtype, requires_grad=True)

    def step():
        key = query[:, :groups]
        F.scaled_dot_product_attention(query, key, key, dropout_p=0.1, enable_gqa=groups < 4).sum().backward()

    assert peak_of(step) < 3 * MiB


# Kernels that the CPU lacks, or has in another form


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, weight, bias: F.layer_norm(x, (6,), weight, bias), [(3, 6), 6, 6]),
        (lambda x: F.layer_norm(x, (6,)), [(3, 6)]),
        (lambda x, weight: F.rms_norm(x, (2, 6), weight, 1e-3), [(3, 2, 6), (2, 6)]),
        (lambda x, weight: F.batch_norm(x, None, None, weight, training=True), [(9, 4), 4]),
        (lambda x: F.avg_pool3d(x, 2), [(1, 2, 4, 4, 4)]),
        (lambda x: F.interpolate(x, 2, mode="bicubic", antialias=True), [(1, 1, 4, 4)]),
        (lambda x: F.multi_margin_loss(x, torch.tensor([0, 2], device=x.device)), [(2, 3)]),
    ],
)
def test_kernels_in_half_precision(function, shapes, dtype):
    assert_like_float64(function, *shapes, dtype=dtype)


def test_batch_norm_in_half_precision_keeps_its_statistics():
    x, norm = torch.randn(64, 4).half(), torch.nn.BatchNorm1d(4, momentum=1).cuda().half()
    norm(x.cuda())
    assert_close(
        (norm.running_var.cpu(), norm.running_mean.cpu()), torch.var_mean(x, 0), atol=1e-2, rtol=1e-2
    )


def test_a_recurrent_module_on_packed_sequences():
    gru, x = (
        torch.nn.GRU(4, 4).eval(),
        torch.nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)]),
    )
    expected = gru(x)[1]
    state = gru.cuda()(x.cuda())[1]
    assert_close(state.cpu(), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        state.sum().backward()
    gru.train()(x.cuda())[1].sum().backward()


def test_integers_that_are_counted_and_divided():
    x = torch.tensor([1, 2, 2, 7], device="cuda")
    assert_close(x.histc(4, 0, 4).cpu(), torch.tensor([0, 1, 2, 0]))
    assert ((x // 2).tolist(), (x % 2).tolist()) == ([0, 1, 1, 3], [1, 0, 0, 1])
    assert torch.where(x > 1, 12 // (x - 1), 0).tolist() == [0, 12, 12, 2]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="out_dtype came later")
def test_a_product_that_adds_up_in_float32():
    x, total = torch.randn(4, 4).bfloat16(), torch.randn(4, 4)
    expected, x, total = 0.5 * total + 2 * x.float() @ x.float(), x.cuda(), total.cuda()
    assert torch.addmm(total, x, x, out_dtype=torch.float, beta=0.5, alpha=2, out=total) is total
    assert_close(total.cpu(), expected)


def test_a_warning_in_place_of_the_error_for_determinism():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
            torch.ones(4, device="cuda").histc(2, 0, 2)
    finally:
        torch.use_deterministic_algorithms(False)


# The caching allocator


def raw(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_the_allocators_figures_add_up():
    torch.cuda.empty_cache()
    chance, kept, start = random.Random(0), [], torch.cuda.memory_stats()
    for _ in range(300):
        if kept and chance.random() < 0.45:
            kept.pop(chance.randrange(len(kept)))
        else:
            kept.append(raw(int(2 ** chance.uniform(0, 25))))
        now = torch.cuda.memory_stats()
        requested, allocated, split, reserved = (
            now[f"{name}_bytes.all.current"]
            for name in ("requested", "allocated", "inactive_split", "reserved")
        )
        assert requested - start["requested_bytes.all.current"] == sum(map(len, kept))
        assert requested <= allocated <= reserved - split
    kept.clear()
    torch.cuda.empty_cache()
    for name in ("allocated", "reserved", "inactive_split"):
        assert torch.cuda.memory_stats()[f"{name}_bytes.all.current"] == start[f"{name}_bytes.all.current"]


def test_a_recorded_stream_holds_a_block_until_its_work_is_over():
    torch.cuda.empty_cache()
    x, side = raw(64 * MiB), torch.cuda.Stream()
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
    x.record_stream(side)
    del x
    kept = [raw(64 * MiB)]
    assert torch.cuda.memory_reserved() == reserved + 64 * MiB
    side.synchronize()
    kept.append(raw(64 * MiB))
    assert torch.cuda.memory_reserved() == reserved + 64 * MiB
