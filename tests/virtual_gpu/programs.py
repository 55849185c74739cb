"""Small CUDA programs and what they must do. test_device.py runs them on virtual GPUs, and on real ones.

Nothing here knows everyrank.
"""

import copy
import io
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
MIXED = "Expected all tensors to be on the same device"


@pytest.fixture(autouse=True)
def fresh():
    torch.cuda.set_device(0)
    torch.manual_seed(0)


def first(result):
    return result[0] if isinstance(result, tuple) else result


def assert_like_cpu(module, *inputs):
    """In the output, and in every gradient and buffer."""
    seen = []
    for device in ("cpu", "cuda"):
        twin = copy.deepcopy(module).to(device)
        moved = [each.detach().to(device).requires_grad_(each.is_floating_point()) for each in inputs]
        output = first(twin(*moved))
        assert output.device.type == device
        output.sin().sum().backward()
        seen.append([output, *(each.grad for each in (*moved, *twin.parameters())), *twin.buffers()])
    assert_close(seen[1], seen[0], check_device=False, atol=2e-3, rtol=2e-3)


# Tensors


def test_a_tensor_is_on_the_gpu():
    x = torch.arange(6.0, device="cuda").view(2, 3)
    assert (x.is_cuda, x.device, x.type()) == (True, torch.device("cuda:0"), "torch.cuda.FloatTensor")
    assert (x @ x.T).tolist() == [[5, 14], [14, 50]]
    assert repr(x[0]) == "tensor([0., 1., 2.], device='cuda:0')"
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        x.numpy()


def test_a_copy_shares_nothing_and_a_view_does():
    host = torch.zeros(4)
    x = host.cuda()
    x[1:3].add_(1)
    x.cpu().add_(5)
    assert (host.tolist(), x.tolist()) == ([0] * 4, [0, 1, 1, 0])


def test_out_arguments_and_resizing():
    out = torch.empty(0, device="cuda")
    view = out.view(-1)
    assert torch.add(torch.ones(2, 3, device="cuda"), 1, out=out) is out
    assert out.tolist() == [[2] * 3] * 2
    assert view.untyped_storage().data_ptr() == out.data_ptr()
    assert out.resize_(1000)[:6].tolist() == [2] * 6
    assert (out.set_().shape, out.untyped_storage().device.type) == ((0,), "cuda")


def test_overlapping_arguments_are_refused():
    x = torch.ones(8, device="cuda")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])


def test_lazy_conjugates():
    x = torch.tensor([[1 + 2j]], device="cuda")
    assert ((x.conj() @ x).item(), x.conj().cpu().item(), x.conj().imag.item()) == (5, 1 - 2j, -2)


def test_storages():
    x = torch.ones(4, device="cuda")
    storage = x.untyped_storage()
    storage.resize_(0)
    assert storage.size() == 0
    storage.resize_(16)
    assert x.fill_(3).tolist() == [3] * 4
    assert torch.UntypedStorage(8, device="cuda").device == torch.device("cuda:0")
    assert copy.deepcopy(x).tolist() == [3] * 4


def test_legacy_types():
    assert torch.ones(2).type(torch.cuda.FloatTensor).is_cuda
    made = torch.cuda.LongTensor([1, 2])
    assert (made.tolist(), made.dtype, made.is_cuda) == ([1, 2], torch.long, True)
    assert isinstance(made, torch.cuda.LongTensor) and not isinstance(made, torch.cuda.FloatTensor)
    assert torch.cuda.FloatTensor(2, 3).shape == made.new(2, 3).shape == (2, 3)


def test_sparse_gradients():
    assert_like_cpu(nn.Embedding(9, 3), torch.tensor([1, 1, 4]))
    layer = nn.Embedding(9, 3, sparse=True).cuda()
    before = layer.weight.detach().clone()
    for _ in range(2):
        layer(torch.tensor([1, 1, 4], device="cuda")).sum().backward()
    gradient = layer.weight.grad
    assert gradient.is_sparse and gradient.is_cuda
    assert gradient.coalesce().values().tolist() == [[4] * 3, [2] * 3]
    assert torch.equal(gradient.cpu().cuda().to_dense(), gradient.to_dense())
    torch.optim.SGD(layer.parameters(), lr=1).step()
    assert_close(before - layer.weight, gradient.to_dense())
    torch.optim.SparseAdam(layer.parameters()).step()


# What CUDA refuses, and what it lets pass


@pytest.mark.parametrize(
    "mix",
    [
        lambda gpu, cpu: gpu + cpu,
        lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
        lambda gpu, cpu: gpu @ cpu,
        lambda gpu, cpu: torch.cat([gpu, cpu]),
        lambda gpu, cpu: F.embedding(cpu.long(), gpu),
        lambda gpu, cpu: gpu.gather(0, cpu.long()),
        lambda gpu, cpu: gpu.index_put_((gpu.long()[0],), cpu),
        lambda gpu, cpu: torch._foreach_add_([gpu], [cpu]),
    ],
)
def test_the_cpu_and_a_gpu_do_not_mix(mix):
    with pytest.raises(RuntimeError, match=MIXED):
        mix(torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


def test_numbers_and_indices_may_be_on_the_cpu():
    x = torch.arange(3.0, device="cuda")
    assert (x * torch.tensor(2.0)).tolist() == [0, 2, 4]
    assert x[torch.tensor([2, 0])].tolist() == [2, 0]
    x[torch.tensor([True, False, False])] = 7
    assert x.tolist() == [7, 1, 2]
    assert torch.zeros(2).fill_(x[0]).tolist() == [7, 7]
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        torch.ones(3)[torch.tensor([0], device="cuda")]


@two_gpus
def test_two_gpus_do_not_mix():
    a, b = torch.ones(2, device="cuda:0"), torch.ones(2, device="cuda:1")
    for other in (b, b.sum()):
        with pytest.raises(RuntimeError, match=MIXED):
            a + other
    assert (a.to(b.device) + b).device == b.device


def test_an_index_out_of_range():
    count = torch.cuda.device_count()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(count)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1).to(count)
    assert torch.cuda.current_device() == 0


def test_integers_have_no_matrix_product():
    x = torch.ones(2, 2, dtype=torch.long, device="cuda")
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        x @ x


def test_an_operator_that_only_the_cpu_has():
    with torch.library._scoped_library("programs", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "CPU")
        with pytest.raises(NotImplementedError, match="programs::twice"):
            torch.ops.programs.twice(torch.ones(1, device="cuda"))


class OnTheGpu(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.ones(1).cuda()


def test_a_forked_worker_cannot_use_cuda():
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        list(DataLoader(OnTheGpu(), num_workers=1, multiprocessing_context="fork"))


# Devices, streams and events


@two_gpus
def test_the_current_device():
    with torch.cuda.device(1):
        assert torch.ones(1).cuda().device.index == torch.accelerator.current_device_index() == 1
        assert torch.ones(1, device="cuda:0").exp().device.index == 0
    assert torch.cuda.current_device() == 0
    torch.accelerator.set_device_index(1)
    assert torch.empty(1, device="cuda").device.index == 1


def test_questions_about_the_device():
    assert torch.cuda.is_available() and torch.backends.cuda.is_built() and torch.version.cuda
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == torch.cuda.device_count()
    assert torch.get_device_module() is torch.cuda
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == torch.cuda.get_device_properties(0).total_memory
    assert torch.cuda.get_device_name() and not torch.cuda.is_current_stream_capturing()
    with torch.cuda.nvtx.range("a range"):
        torch.cuda.synchronize()


@two_gpus
def test_visible_devices_are_read_at_the_first_use():
    code = (
        "import os, torch; os.environ['CUDA_VISIBLE_DEVICES'] = '1,99,0'; torch.ones(1).cuda();"
        "del os.environ['CUDA_VISIBLE_DEVICES'];"
        "print(torch.cuda.device_count(), torch.cuda.get_device_properties(0).uuid)"
    )
    environment = {**os.environ, "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "FASTEST_FIRST")}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["1", str(torch.cuda.get_device_properties(1).uuid)]


def test_streams():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    assert main == torch.cuda.default_stream() != side
    assert (main.priority, side.priority, len({main, side, torch.cuda.current_stream()})) == (0, -1, 2)
    x = torch.ones(3, device="cuda")
    side.wait_stream(main)
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        assert torch.accelerator.current_stream().stream_id == side.stream_id
        y = x * 2
    main.wait_stream(side)
    y.record_stream(main)
    assert torch.cuda.current_stream() == main and y.tolist() == [2] * 3


def test_events():
    start, end, untimed = torch.cuda.Event(True), torch.cuda.Event(True), torch.cuda.Event()
    assert start.query()
    for event in (start, untimed, end):
        event.record()
    end.synchronize()
    assert end.query() and start.elapsed_time(end) >= 0
    with pytest.raises((RuntimeError, ValueError)):
        start.elapsed_time(untimed)


def test_backward_runs_on_the_stream_of_its_forward():
    side, seen = torch.cuda.Stream(), []
    with torch.cuda.stream(side):
        x = torch.ones(2, device="cuda", requires_grad=True)
        y = x * 2
        y.register_hook(lambda _: seen.append(torch.cuda.current_stream()))
        loss = y.sum()
    torch.cuda.current_stream().wait_stream(side)
    loss.backward()
    assert seen == [side] and x.grad.tolist() == [2, 2]


def test_pinned_memory():
    assert not torch.ones(2).is_pinned()
    assert torch.ones(2).pin_memory()[1:].is_pinned() and torch.empty(2, pin_memory=True).is_pinned()
    (batch,) = DataLoader([torch.ones(2)], pin_memory=True)
    back = (batch.cuda(non_blocking=True) * 2).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert batch.is_pinned() and back.is_pinned() and back.tolist() == [[2, 2]]


def test_memory_is_counted():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    x = torch.empty(1000, device="cuda")
    y = x.neg()
    assert torch.cuda.memory_allocated() - before == 2 * 4096
    del x, y
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 2 * 4096)
    assert "Allocated memory" in torch.cuda.memory_summary()
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        torch.empty(1 << 42, device="cuda")
    assert torch.cuda.memory_allocated() == before


# Random numbers


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(64, device="cuda"),
        lambda: torch.randperm(64, device="cuda"),
        lambda: F.dropout(torch.ones(64, device="cuda")),
        lambda: torch.multinomial(torch.ones(64, device="cuda"), 32),
        lambda: torch.randn_like(torch.ones(64, device="cuda")),
    ],
)
def test_a_gpu_has_its_own_generator(draw):
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    one, two = draw(), draw()
    assert torch.equal(host, torch.get_rng_state()) and not torch.equal(one, two) and len(state) == 16
    torch.cuda.set_rng_state(state)
    assert torch.equal(draw(), one)


@two_gpus
def test_equal_seeds_give_equal_numbers_on_two_gpus():
    assert torch.equal(torch.rand(8, device="cuda:0").cpu(), torch.rand(8, device="cuda:1").cpu())


def test_generators_as_arguments():
    generator = torch.Generator("cuda").manual_seed(0)
    assert isinstance(generator, torch.Generator) and generator.device.type == "cuda"
    assert torch.equal(torch.rand(8, device="cuda", generator=generator), torch.rand(8, device="cuda"))
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.rand(1, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator but found 'cuda'"):
        torch.rand(1, generator=generator)


def test_checkpointing_draws_the_same_mask_again():
    x = torch.ones(64, device="cuda", requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y)


# Models


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), (2, 4, 8, 8)),
        (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 5, 5)),
        (lambda: nn.ConvTranspose1d(4, 2, 3), (2, 4, 5)),
        (lambda: nn.LSTM(4, 3, 2, bidirectional=True), (5, 2, 4)),
        (lambda: nn.LSTM(4, 6, 2, batch_first=True, proj_size=3), (5, 2, 4)),
        (lambda: nn.GRU(4, 3), (5, 2, 4)),
        (lambda: nn.GRU(4, 3, 2), (5, 4)),
        (lambda: nn.GRU(4, 3, bias=False), (5, 2, 4)),
        (lambda: nn.RNN(4, 3), (5, 2, 4)),
        (lambda: nn.Sequential(nn.RMSNorm(4), nn.GroupNorm(1, 5)), (2, 5, 4)),
        (lambda: nn.TransformerEncoderLayer(16, 2, 8, 0.0), (5, 2, 16)),
    ],
)
def test_a_layer_computes_what_the_cpu_does(make, shape):
    assert_like_cpu(make(), torch.randn(shape))


@pytest.mark.parametrize(
    ("backend", "dtype", "masked"),
    [
        (SDPBackend.FLASH_ATTENTION, torch.half, False),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float, False),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float, True),
    ],
)
def test_fused_attention(backend, dtype, masked):
    inputs = [torch.randn(2, 3, 5, 8, device="cuda", dtype=dtype, requires_grad=True) for _ in range(3)]
    options = {"attn_mask": torch.randn(5, 5, device="cuda")} if masked else {"is_causal": True}
    seen = []
    for each in (backend, SDPBackend.MATH):
        with sdpa_kernel(each):
            output = F.scaled_dot_product_attention(*inputs, **options)
        assert ("ScaledDotProduct" in output.grad_fn.name()) == (each == backend)
        seen.append((output, torch.autograd.grad(output.sin().sum(), inputs)))
    assert_close(*seen, atol=1e-2, rtol=1e-2)


def test_attention_that_no_fused_kernel_serves():
    query, key, bias = (torch.randn(shape) for shape in ((1, 4, 5, 8), (1, 2, 5, 8), (5, 5)))
    seen = []
    for device in ("cpu", "cuda"):
        inputs = [each.to(device, copy=True).requires_grad_() for each in (query, key, key, bias)]
        output = F.scaled_dot_product_attention(*inputs, enable_gqa=True)
        seen.append((output, torch.autograd.grad(output.sin().sum(), inputs)))
    assert_close(*seen, check_device=False, atol=1e-3, rtol=1e-3)
    ones = torch.ones(1, 1, 64, 8, device="cuda")
    dropped = F.scaled_dot_product_attention(ones, ones, ones, dropout_p=0.5)
    assert dropped.std() > 0.01 and abs(dropped.mean() - 1) < 0.1


def test_fourier_transforms_and_their_gradients():
    start, seen = (torch.randn(10, 10, dtype=torch.cfloat), torch.randn(10, dtype=torch.cfloat)), []
    for device in ("cpu", "cuda"):
        spectrum, window = inputs = [each.to(device, copy=True).requires_grad_() for each in start]
        signal = torch.istft(spectrum, 10, win_length=8, window=window[:8], return_complex=True)
        seen.append((signal, torch.autograd.grad(signal.abs().sum(), inputs)))
    assert_close(*seen, check_device=False, atol=1e-3, rtol=1e-3)


def test_packed_sequences_and_dropout_between_layers():
    layer, x, seen = nn.LSTM(4, 3, 2, bidirectional=True), torch.randn(5, 3, 4), []
    for device in ("cpu", "cuda"):
        moved = x.to(device, copy=True).requires_grad_()
        output, state = layer.to(device)(
            nn.utils.rnn.pack_padded_sequence(moved, [2, 5, 3], enforce_sorted=False)
        )
        seen.append((output.data, state, torch.autograd.grad(output.data.sum() + state[1].sum(), moved)))
    assert_close(*seen, check_device=False, atol=1e-3, rtol=1e-3)
    layer.dropout = 0.5
    with torch.inference_mode():
        (_, (one, _)), (_, (other, _)) = layer(moved), layer(moved)
    assert torch.equal(one[:2], other[:2]) and not torch.equal(one[2:], other[2:])


def test_ctc_loss():
    scores, targets = torch.randn(6, 1, 4).log_softmax(2), torch.tensor([[1, 2]])
    lengths = torch.tensor([6]), torch.tensor([2])
    assert_close(
        F.ctc_loss(scores.cuda(), targets.cuda(), *lengths).cpu(), F.ctc_loss(scores, targets, *lengths)
    )


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("way", ["foreach", "fused"])
def test_optimizers(kind, way):
    start, ends = torch.randn(5), []
    for device, options in (("cpu", {}), ("cuda", {way: True})):
        weight = nn.Parameter(start.to(device, copy=True))
        optimizer = kind([weight], lr=0.1, **options)
        for _ in range(3):
            weight.grad = weight.detach().cos()
            optimizer.step()
        ends.append(weight.cpu())
    assert_close(*ends)


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_and_a_scaler_that_skips_an_overflow(fused):
    model, scaler = nn.Linear(4, 4).cuda(), torch.amp.GradScaler(init_scale=2.0**30, backoff_factor=2.0**-25)
    optimizer, stepped = torch.optim.AdamW(model.parameters(), fused=fused), []
    for _ in range(2):
        before = model.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            hidden = model(torch.ones(2, 4, device="cuda"))
            output = hidden.log_softmax(1)
        assert (hidden.dtype, output.dtype) == (torch.half, torch.float)
        scaler.scale(output[:, 0].sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        stepped.append(not torch.equal(before, model.weight))
    assert (stepped, scaler.get_scale()) == ([False, True], 32)


@two_gpus
def test_saving_and_loading():
    x = torch.arange(3.0, device="cuda:1")
    torch.save(x, file := io.BytesIO())
    for place, expected in ((None, "cuda:1"), ("cpu", "cpu"), ({"cuda:1": "cuda:0"}, "cuda:0")):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert (str(loaded.device), loaded.tolist()) == (expected, [0, 1, 2])
    assert_close(pickle.loads(pickle.dumps(x)), x)


@two_gpus
@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_data_parallel(source):
    model, x = nn.Linear(3, 2).cuda(), torch.randn(5, 3, device=source)
    expected = torch.autograd.grad(model(x.cuda()).square().sum(), list(model.parameters()))
    devices = []
    model.register_forward_hook(lambda module, inputs, output: devices.append(output.device.index))
    nn.DataParallel(model, [0, 1])(x).square().sum().backward()
    assert sorted(devices) == [0, 1]
    assert_close((model.weight.grad, model.bias.grad), expected)


def test_compile_with_the_default_backend():
    model, x = nn.TransformerEncoderLayer(16, 2, 8, 0.0).cuda(), torch.randn(5, 2, 16, device="cuda")
    seen = []
    for each in (model, torch.compile(model, fullgraph=True)):
        output = each(x)
        seen.append((output, torch.autograd.grad(output.sin().sum(), list(model.parameters()))))
    assert_close(*seen, atol=1e-3, rtol=1e-3)


def test_the_profiler():
    with torch.profiler.profile() as profile:
        torch.ones(2, device="cuda").exp()
    assert "aten::exp" in profile.key_averages().table()
