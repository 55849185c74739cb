"""Has Inductor write C++ for a virtual GPU's tensors, as it does for the CPU's."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config, scheduler, utils
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen import common, cpp, wrapper
from torch._inductor.virtualized import V

from everyrank._core.system.patching import replace, wrap
from everyrank._virtual_gpu import kernels

_SETTINGS = {
    # The keys of Inductor's caches hold this, so a real GPU is never given our code.
    "cuda_backend": "cpp",
    # More would start the workers that compile Triton.
    "compile_threads": 1,
    "cpp_wrapper": False,
    "triton.cudagraphs": False,
    # These choose by timing.
    **dict.fromkeys(
        ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning"), False
    ),
    **dict.fromkeys(("benchmark_fusion", "combo_kernels", "shape_padding"), False),
}


def compile_with(compile_fx: Any, *arguments: Any, config_patches: Any = None, **keywords: Any) -> Any:
    """Given patches, torch's function calls itself again without them."""
    _install()
    patches = {**(config_patches or {}), **_SETTINGS}
    if not config_patches and config.cuda_backend == _SETTINGS["cuda_backend"]:
        return compile_fx(*arguments, **keywords)
    # An operator that is made of Triton kernels then stays whole, and runs as it does eagerly.
    whole = (
        {"decompose_custom_triton_ops": False}
        if hasattr(autograd_config, "decompose_custom_triton_ops")
        else {}
    )
    with autograd_config.patch(whole):
        return compile_fx(*arguments, config_patches=patches, **keywords)


@functools.cache
def _install() -> None:
    common.init_backend_registration()
    common.register_backend_for_device("cuda", cpp.CppScheduling, wrapper.PythonWrapperCodegen)
    utils.GPU_TYPES.remove("cuda")
    if hasattr(scheduler.BaseSchedulerNode, "is_cpu"):
        # It asks this before fusions that only Triton's code generator can follow.
        replace(scheduler.BaseSchedulerNode, "is_cpu", lambda node: node.get_device() is not None)
    wrap(scheduler, "device_need_guard", lambda plain: lambda device: device == "cuda" or plain(device))
    replace(torch._C._dynamo.guards, "_empty_strided_cuda", _empty)
    wrap(cpp.KernelGroup, "call_kernel", _called_as_on_the_cpu)
    wrap(AsyncCompile, "cpp_pybinding", _around_loading)


def _empty(sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def _called_as_on_the_cpu(plain: Any) -> Any:
    def call_kernel(*arguments: Any) -> None:
        device, V.graph.current_device = V.graph.current_device, torch.device("cpu")
        try:
            plain(*arguments)
        finally:
            V.graph.current_device = device

    return call_kernel


def _around_loading(plain: Any) -> Any:
    def cpp_pybinding(compiler: Any, types: list[str], source: str) -> Any:
        kernel = plain(compiler, types, source)
        return functools.partial(_launch, kernel.result() if hasattr(kernel, "result") else kernel, types)

    return cpp_pybinding


def _launch(kernel: Any, types: list[str], *arguments: Any) -> None:
    """A kernel takes a pointer to const for each tensor that it only reads."""
    on_gpu = [at for at, each in enumerate(arguments) if isinstance(each, torch.Tensor) and each.is_cuda]
    if not on_gpu:
        return kernel(*arguments)  # type: ignore[no-any-return]
    reads = [at for at in on_gpu if types[at].startswith("const")]
    writes = [at for at in on_gpu if at not in reads]
    # It may run later. A number that comes as a CPU tensor is taken now, as a GPU's launch takes it.
    others = {
        at: each.clone() if isinstance(each, torch.Tensor) else each
        for at, each in enumerate(arguments)
        if at not in on_gpu
    }

    def run(*on_host: torch.Tensor) -> None:
        placed = others | dict(zip(reads + writes, on_host, strict=True))
        kernel(*(placed[at] for at in range(len(types))))

    kernels.launch(
        "a kernel of Inductor's", run, [arguments[at] for at in reads], [arguments[at] for at in writes]
    )
