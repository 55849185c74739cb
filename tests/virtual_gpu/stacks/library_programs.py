"""NVML, and the extensions of DeepSpeed and flash_attn, each through the library's own Python."""

import subprocess
import sys

import flash_attn
import pynvml
import pytest
import torch
import torch.nn.functional as F
from deepspeed.ops import adam, lamb, op_builder
from torch.testing import assert_close


def test_nvml_agrees_with_torch():
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetCount() == 2
    card, handle = torch.cuda.get_device_properties(1), pynvml.nvmlDeviceGetHandleByIndex(1)
    assert pynvml.nvmlDeviceGetName(handle) == card.name
    assert pynvml.nvmlDeviceGetCudaComputeCapability(handle) == (card.major, card.minor)
    assert pynvml.nvmlDeviceGetUUID(handle) == f"GPU-{card.uuid}"
    by_uuid = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{card.uuid}")
    by_bus = pynvml.nvmlDeviceGetHandleByPciBusId(f"0000:{card.pci_bus_id:02x}:00.0")
    assert pynvml.nvmlDeviceGetIndex(by_uuid) == pynvml.nvmlDeviceGetPciInfo(by_bus).bus == 1
    held = torch.ones(1 << 20, device="cuda:1")
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    assert (memory.free, memory.total) == torch.cuda.mem_get_info(1) and memory.used >= held.nbytes
    assert torch.cuda.device_memory_used(1) == memory.used
    assert "no processes" in torch.cuda.list_gpu_processes(1)
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        pynvml.nvmlDeviceGetHandleByIndex(2)
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetFanSpeed(handle)
    assert torch.cuda.temperature() == torch.cuda.power_draw() == torch.cuda.clock_rate() == 0


def test_nvml_in_a_program_that_does_not_import_torch():
    code = "from pynvml import *; nvmlInit(); print(nvmlDeviceGetCount())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2\n"


@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize("corrected", [True, False])
def test_deepspeeds_adam_against_the_formula(decoupled, corrected):
    exact = torch.randn(5, dtype=torch.float64)
    weight, mean, square = exact.float().cuda().requires_grad_(), 0, 0
    optimizer = adam.FusedAdam([weight], 0.1, corrected, adam_w_mode=decoupled, weight_decay=0.3)
    for step in (1, 2, 3):
        weight.grad = torch.randn(5, device="cuda")
        gradient = weight.grad.cpu() + (0 if decoupled else 0.3 * exact)
        optimizer.step()
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        first, second = (1 - 0.9**step, 1 - 0.999**step) if corrected else (1, 1)
        exact -= 0.1 * (mean / first / ((square / second).sqrt() + 1e-8) + (0.3 * exact if decoupled else 0))
    assert_close(weight.cpu(), exact.float())


def test_deepspeeds_other_extensions_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="DeepSpeed's CUDA extension fused_lamb cannot run"):
        lamb.FusedLamb([torch.ones(1, device="cuda", requires_grad=True)])
    with pytest.raises(NotImplementedError, match="DeepSpeed's CUDA extension dc cannot run"):
        op_builder.DeepCompileBuilder().load()


def attention(q, k, v, window):
    """Causal, with the last query in line with the last key. The heads come after the positions."""
    ahead = torch.arange(k.size(-3)) - torch.arange(k.size(-3) - q.size(-3), k.size(-3))[:, None]
    q, k, v = (each.transpose(-3, -2) for each in (q, k, v))
    mask = (ahead <= 0) & (ahead >= -window)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(-3, -2)


def ends(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device="cuda")


FLASH = {
    "grouped heads and a window": (
        [(2, 5, 4, 12), (2, 7, 2, 12), (2, 7, 2, 12)],
        lambda *qkv: flash_attn.flash_attn_func(*qkv, causal=True, window_size=(2, 0)),
        lambda *qkv: attention(*qkv, 2),
    ),
    "packed": (
        [(2, 6, 3, 2, 8)],
        lambda qkv: flash_attn.flash_attn_qkvpacked_func(qkv, causal=True),
        lambda qkv: attention(*qkv.unbind(2), 9),
    ),
    "documents": (
        [(8, 2, 8)] * 3,
        lambda *qkv: flash_attn.flash_attn_varlen_func(*qkv, ends(0, 3, 8), ends(0, 3, 8), 5, 5, causal=True),
        lambda *qkv: torch.cat([attention(*(x[part] for x in qkv), 9) for part in (slice(3), slice(3, 8))]),
    ),
}


@pytest.mark.parametrize("name", FLASH)
def test_flash_attn_against_float64(name):
    shapes, fused, plain = FLASH[name]
    inputs = [torch.randn(shape).half() for shape in shapes]

    def results(function, where):
        leaves = [each.to(where).requires_grad_() for each in inputs]
        out = function(*leaves)
        return [each.cpu().double() for each in (out, *torch.autograd.grad(out.sin().sum(), leaves))]

    assert_close(results(fused, "cuda"), results(plain, torch.float64), atol=1e-2, rtol=1e-2)


def test_what_flash_attn_cannot_do():
    q = torch.ones(1, 4, 1, 8, device="cuda")
    with pytest.raises(RuntimeError, match="only support fp16 and bf16"):
        flash_attn.flash_attn_func(q, q, q)
    with pytest.raises(NotImplementedError, match="flash_attn with softcap cannot run"):
        flash_attn.flash_attn_func(*[q.half()] * 3, softcap=30.0)
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache cannot run"):
        flash_attn.flash_attn_with_kvcache(*[q.half()] * 3)
