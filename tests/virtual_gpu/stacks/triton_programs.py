"""Triton's kernels, ours and Liger's, against torch's operators on the CPU."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from liger_kernel.transformers import functional as liger
from torch.testing import assert_close
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import rsqrt

import everyrank

FLOATS = [torch.float32, torch.bfloat16]


def random(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def mapped(function, *inputs, dtype=None):
    """Applies a Triton function to tensors of 16 elements."""

    @triton.jit
    def kernel(x, y, out, FUNCTION: tl.constexpr):
        i = tl.arange(0, 16)
        tl.store(out + i, FUNCTION(tl.load(x + i), tl.load(y + i)))

    out = torch.empty(16, dtype=dtype or inputs[0].dtype, device="cuda")
    kernel[(1,)](inputs[0].cuda(), inputs[-1].cuda(), out, function)
    return out.cpu()


@triton.jit
def copy(source, target, pitch, WIDTH: tl.constexpr):
    i = tl.program_id(0) * pitch + tl.arange(0, WIDTH)
    tl.store(target + i, tl.load(source + i))


def test_bfloat16_rounds_as_torch_does():
    @triton.jit
    def arithmetic(x, y):
        return tl.where(x < y, x * y - x, -(x + 3))

    @triton.jit
    def narrowing(x, y):
        return x.to(tl.bfloat16)

    @triton.jit
    def reduced(x, y):
        return x.cumsum(0) * 0 + tl.sum(x)

    x, y = random(16, dtype=torch.bfloat16), random(16, dtype=torch.bfloat16, seed=1)
    assert torch.equal(mapped(arithmetic, x, y), torch.where(x < y, x * y - x, -(x + 3)))
    for exact in (random(16), torch.arange(250, 266)):
        assert torch.equal(mapped(narrowing, exact, dtype=torch.bfloat16), exact.bfloat16())
    assert_close(mapped(reduced, x), x.sum().expand(16))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float16])
def test_a_product_summed_by_atomics(dtype):
    @triton.jit
    def product(a, b, out, K):
        i = tl.arange(0, 16)
        k = 16 * tl.program_id(0) + i
        part = tl.dot(tl.load(a + i[:, None] * K + k), tl.load(b + k[:, None] * 16 + i))
        tl.atomic_add(out + i[:, None] * 16 + i, part.to(out.dtype.element_ty))

    a, b, out = (
        random(16, 32, dtype=dtype),
        random(32, 16, dtype=dtype),
        torch.zeros(16, 16, dtype=dtype).cuda(),
    )
    product[(2,)](a.cuda(), b.cuda(), out, 32)
    assert_close(out.cpu(), a[:, :16] @ b[:16] + a[:, 16:] @ b[16:])


def test_pythons_words_have_tritons_meaning():
    @triton.jit
    def logic(x, y):
        return tl.where((x > 0 and y > 0) or not x > -1, max(x, y), min(x, y, 0.0)) + (0 < x < y)

    @triton.jit
    def loop(x, y):
        for i in range(-3, 0):
            x += (i // 2).to(tl.float32)
        return x

    x, y = random(16), random(16, seed=1)
    chosen = torch.where((x > 0) & (y > 0) | (x <= -1), x.maximum(y), x.minimum(y).clamp(max=0))
    assert_close(mapped(logic, x, y), chosen + ((x > 0) & (x < y)))
    assert_close(mapped(loop, x), x - 2)


def test_a_reduction_of_the_users_own():
    @triton.jit
    def log_add(a, b):
        return max(a, b) + libdevice.log1p(tl.exp(-tl.abs(a - b)))

    @triton.jit
    def scanned(x, y):
        return tl.associative_scan(x, 0, log_add)

    assert_close(mapped(scanned, random(16)), random(16).logcumsumexp(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice_against_pythons_math(dtype):
    x, y = (random(16, dtype=dtype, seed=seed).sigmoid() for seed in (0, 1))
    unary = (
        "acos asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor isinf isnan lgamma log log10 log1p"
    )
    for name in [*f"{unary} log2 sin sinh sqrt tan tanh trunc".split(), "atan2", "fmod", "pow", "remainder"]:
        function, binary = (
            getattr(libdevice, name),
            tl.constexpr(name in ("atan2", "fmod", "pow", "remainder")),
        )

        @triton.jit
        def applied(x, y):
            return function(x, y) if binary else function(x)  # noqa: B023

        pairs = zip(x.tolist(), y.tolist(), strict=True)
        expected = [getattr(math, name)(*pair[: 1 + binary.value]) for pair in pairs]
        assert_close(mapped(applied, x, y), torch.tensor(expected, dtype=dtype), msg=name)


def test_libdevice_by_name_and_on_bits():
    @triton.jit
    def root(x, y):
        return rsqrt(x) + libdevice.round(x) + libdevice.float2int_rd(-x)

    @triton.jit
    def bits(x, y):
        return libdevice.popc(libdevice.float_as_int(x))

    x = torch.arange(16) + 0.5
    assert_close(mapped(root, x), x.rsqrt())
    assert mapped(bits, -x).tolist() == [(n % 2**32).bit_count() for n in (-x).view(torch.int32).tolist()]


def test_what_cannot_run_is_refused_by_name():
    @triton.jit
    def assembly(x, y):
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    @triton.jit
    def rounded_up(x, y):
        return libdevice.add_ru(x, y)

    with pytest.raises(NotImplementedError, match="inline assembly of the Triton kernel kernel"):
        mapped(assembly, random(16))
    with pytest.raises(NotImplementedError, match="__nv_fadd_ru"):
        mapped(rounded_up, random(16))


def test_what_a_gpu_refuses():
    x = torch.ones(8, device="cuda")
    for elsewhere in (x.cpu(), x.to("cuda:1")):
        with pytest.raises(ValueError, match=r"\(source\) cannot be accessed from Triton"):
            copy[(1,)](elsewhere, x, 0, 8)
    with pytest.raises(KeyError, match="warps"):
        copy[(1,)](x, x, 0, 8, warps=4)
    with pytest.raises(RuntimeError, match="invalid argument"):
        copy[(1, 65536)](x, x, 0, 8)


EPSILON = 1e-5


def test_what_tritons_compiler_refuses():
    @triton.jit
    def reads_a_global(x, y):
        return x + EPSILON

    @triton.jit
    def changes_a_type_in_a_loop(x, y):
        total = 0.0
        for _ in range(2):
            total += x
        return total

    @triton.jit
    def has_float8_on_an_a100(x, y):
        return x.to(tl.float8e4nv).to(tl.float32)

    for function in (reads_a_global, changes_a_type_in_a_loop, has_float8_on_an_a100):
        with pytest.raises(triton.CompilationError):
            mapped(function, random(16))


def test_a_kernel_that_is_warmed_up_and_asked_about():
    source, target = torch.ones(8, device="cuda"), torch.zeros(8, device="cuda")
    kernel = copy.warmup(source, target, 0, WIDTH=8, num_warps=16, grid=(1,))
    kernel._init_handles()
    assert (kernel.n_regs, kernel.metadata.num_warps) == (128, 16) and not target.any()
    kernel[(1, 1, 1)](source, target, 0, 8)
    assert target.all()


def _behind_a_late_collective(world):
    host, x = dist.new_group(backend="gloo"), torch.ones(8, device="cuda")
    y = torch.zeros_like(x)
    dist.all_reduce(x)
    if world.rank:
        dist.barrier(host)
    dist.all_reduce(x)
    copy[(1,)](x, y, 0, 8)
    if not world.rank:
        dist.barrier(host)
    return y.tolist()


def test_the_host_goes_on_while_a_kernel_waits_for_a_collective():
    assert list(everyrank.run(_behind_a_late_collective, 2, virtual_gpus=2)) == [[4] * 8] * 2


def test_memory_outside_the_tensors():
    short, long = torch.ones(8, device="cuda"), torch.zeros(2**18, device="cuda")
    with pytest.raises(RuntimeError, match=r"illegal memory access.*\n.*copy writes outside") as caught:
        copy[(1,)](long, short, 0, 16)
    assert "tl.store(target + i" in "".join(str(entry.statement) for entry in caught.traceback)
    copy[(1,)](short, long, 0, 16)
    assert long[:8].eq(1).all() and long[8:16].isnan().all()


@pytest.mark.parametrize(
    ("other", "races"),
    [
        (lambda source, target: source.sum(), False),
        (lambda source, target: target[:, 4:].zero_(), False),
        (lambda source, target: source[:, 4:].zero_(), False),
        (lambda source, target: target[3, 3].clone(), True),
        (lambda source, target: source[1].zero_(), True),
    ],
)
def test_the_race_checker_gets_the_very_bytes(other, races):
    source, target, side = (
        torch.ones(4, 8, device="cuda"),
        torch.zeros(4, 8, device="cuda"),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        copy[(4,)](source, target, 8, 4)
    with (
        pytest.raises(RuntimeError, match=r"(?s)stream-race.*Triton kernel copy") if races else nullcontext()
    ):
        other(source, target)
        torch.cuda.synchronize()
    torch.cuda.synchronize()


def test_a_kernel_in_a_cuda_graph():
    source, target, graph = (
        torch.ones(8, device="cuda"),
        torch.zeros(8, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        copy[(1,)](source, target, 0, 8)
    assert not target.any()
    source.fill_(2)
    graph.replay()
    assert target.eq(2).all()


def test_a_table_of_pointers():
    @triton.jit
    def firsts(table, out):
        row = tl.program_id(0)
        tl.store(out + row, tl.load(tl.load(table + row).to(tl.pointer_type(tl.float32))))

    tensors, out = [torch.full((1,), n + 0.5, device="cuda") for n in range(3)], torch.empty(3, device="cuda")
    firsts[(3,)](torch.tensor([each.data_ptr() for each in tensors], device="cuda"), out)
    assert out.tolist() == [0.5, 1.5, 2.5]


@pytest.mark.parametrize(("reset", "expected"), [(["out"], [8, 16]), (None, [16, 24])])
def test_autotuning_takes_the_first_that_compiles_and_tries_it(reset, expected):
    @triton.autotune([triton.Config({"N": n}) for n in (4, 8, 16)], key=[], reset_to_zero=reset)
    @triton.jit
    def add(out, N: tl.constexpr):
        tl.static_assert(N > 4)
        tl.atomic_add(out, N)

    out = torch.zeros((), dtype=torch.int32, device="cuda")
    for total in expected:
        add[lambda meta: (1,)](out)
        assert out.item() == total


def test_the_driver_describes_the_card():
    driver = triton.runtime.driver.active
    assert driver.get_current_target().arch == 80
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == 108


def test_a_kernel_inside_compiled_code():
    @torch.compile(fullgraph=True)
    def twice(x):
        out = torch.empty_like(x)
        copy[(2,)](x, out, 8, 8)
        return out * 2

    assert_close(twice(random(16).cuda()).cpu(), random(16) * 2)


TARGETS = torch.tensor([3, -100, 0, 39, 7, 7])


def rotated(x, angles):
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


def angles_for(x):
    return random(1, 6, 4).repeat(1, 1, 2).to(x)


LIGER = {
    "rms_norm": (
        [(6, 40), (40,)],
        lambda x, w: liger.liger_rms_norm(x, w, 1e-6, in_place=False),
        lambda x, w: F.rms_norm(x, (40,), w, 1e-6),
    ),
    "layer_norm": (
        [(6, 40), (40,), (40,)],
        lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-6),
        lambda x, w, b: F.layer_norm(x, (40,), w, b, 1e-6),
    ),
    "swiglu": ([(6, 40), (6, 40)], liger.liger_swiglu, lambda a, b: F.silu(a) * b),
    "geglu": ([(6, 40), (6, 40)], liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b),
    "softmax": ([(6, 40)], liger.liger_softmax, lambda x: x.softmax(-1)),
    "rope": (
        [(1, 2, 6, 8), (1, 2, 6, 8)],
        lambda q, k: torch.cat(liger.liger_rope(q, k, angles_for(q).cos(), angles_for(q).sin())),
        lambda q, k: torch.cat([rotated(q, angles_for(q)), rotated(k, angles_for(q))]),
    ),
    "cross_entropy": (
        [(6, 40)],
        lambda x: liger.liger_cross_entropy(x, TARGETS.cuda(), label_smoothing=0.1, softcap=5.0),
        lambda x: F.cross_entropy(5 * (x / 5).tanh(), TARGETS, label_smoothing=0.1),
    ),
    "fused_linear_cross_entropy": (
        [(6, 8), (40, 8)],
        lambda x, w: liger.liger_fused_linear_cross_entropy(x, w, TARGETS.cuda()),
        lambda x, w: F.cross_entropy(x @ w.T, TARGETS),
    ),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", LIGER)
def test_liger_against_float64(name, dtype):
    shapes, fused, plain = LIGER[name]

    def results(function, *where):
        leaves = [
            random(*shape, dtype=dtype, seed=n).to(*where).requires_grad_() for n, shape in enumerate(shapes)
        ]
        # Liger writes over its inputs.
        out = function(*(leaf.clone() for leaf in leaves))
        kept = out.detach().clone()
        out.backward(random(*out.shape, dtype=dtype, seed=9).to(out))
        return [each.cpu().double() for each in (kept, *(leaf.grad for leaf in leaves))]

    for got, expected in zip(results(fused, "cuda"), results(plain, torch.float64), strict=True):
        assert (got - expected).norm() < (1e-5 if dtype is torch.float32 else 2e-2) * expected.norm()
