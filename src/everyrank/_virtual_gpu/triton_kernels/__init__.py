"""Triton's kernels, run by its interpreter on the virtual GPU's own bytes.

Kernels stay ``JITFunction`` objects, as Dynamo and libraries expect, and only their launch changes. The other
modules of this package import Triton, so they wait for the first launch.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.torch_version import TorchVersion

from everyrank._core.system.patching import replace, when_imported, wrap


def install() -> None:
    when_imported("triton.runtime.jit", lambda jit: wrap(jit.JITFunction, "run", _around_run))
    when_imported("triton.runtime.interpreter", _serve_interpreted)
    when_imported("triton.runtime.autotuner", lambda tuning: wrap(tuning.Autotuner, "prune_configs", _tuning))
    when_imported("triton.backends.nvidia.driver", lambda driver: replace(driver, "CudaUtils", _Driver))


def _around_run(plain: Any) -> Any:
    @torch._disable_dynamo
    def run(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
        import triton

        if TorchVersion(triton.__version__) < "3.4":
            raise NotImplementedError(
                f"A virtual GPU needs Triton 3.4 or later to run {kernel.__name__}, not {triton.__version__}."
            )
        from everyrank._virtual_gpu.triton_kernels import front_end, launching

        # Triton chooses its compiler as it makes a device's cache.
        kernel.device_caches[torch.cuda.current_device()]
        kernel.compile = front_end.CheckedKernel
        checked = plain(kernel, *arguments, grid=grid, warmup=True, **keywords)
        if not warmup:
            launching.launch(kernel, grid, arguments, keywords)
        return checked

    return run


def _serve_interpreted(interpreter: Any) -> None:
    """TRITON_INTERPRET=1 makes kernels of another class, which take CPU tensors too."""

    def around(plain: Any) -> Any:
        def run(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
            from triton import JITFunction

            if not any(getattr(each, "is_cuda", False) for each in (*arguments, *keywords.values())):
                return plain(kernel, *arguments, **keywords)
            return JITFunction(kernel.fn).run(*arguments, **keywords)

        return run

    if hasattr(interpreter.InterpretedFunction, "run"):
        wrap(interpreter.InterpretedFunction, "run", around)


def _tuning(plain: Any) -> Any:
    """Times mean nothing, so the first configuration that works is the best.

    It still has its trial, which on a GPU spoils the result of a kernel that lacks ``reset_to_zero``.
    """

    def trial(launch: Any, quantiles: Any) -> list[float]:
        launch()
        return [0.0] * len(quantiles)

    def prune_configs(tuner: Any, keywords: dict[str, Any]) -> Any:
        # Triton's cache on disk also serves real GPUs.
        tuner.do_bench, tuner.cache_results = trial, False
        configs = plain(tuner, keywords)
        for config in configs if len(configs) > 1 else ():
            if math.isfinite(tuner._bench(*tuner.nargs.values(), config=config, **keywords)[0]):
                tuner.pre_hook({**tuner.nargs, **keywords, **config.all_kwargs()}, reset_only=True)
                # Before 3.9 even a lone configuration is timed.
                tuner.do_bench = lambda launch, quantiles: [0.0] * len(quantiles)
                return [config]
        return configs[:1]

    return prune_configs


class _Driver:
    """What Triton asks NVIDIA's driver."""

    def get_device_properties(self, index: int) -> dict[str, int]:
        card: Any = torch.cuda.get_device_properties(index)
        return {
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": card.regs_per_multiprocessor,
            "multiprocessor_count": card.multi_processor_count,
            "warpSize": card.warp_size,
            "sm_clock_rate": card.clock_rate,
            "mem_clock_rate": card.memory_clock_rate,
            "mem_bus_width": card.memory_bus_width,
        }

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Triton's driver function {name} cannot run on a virtual GPU.")
