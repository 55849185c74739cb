"""Virtual GPUs: torch's own ``cuda`` device, served from host memory.

Importing this package does not import torch.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from everyrank._core.model.errors import UsageError
from everyrank._core.model.variables import VIRTUAL_GPUS, renumbered
from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._core.system import start_hook
from everyrank._virtual_gpu import build, management
from everyrank._virtual_gpu.reporting import set_reporter

__all__ = ["begin_rank", "build", "child_environment", "install", "installed", "set_reporter", "unobserved"]

_hardware: VirtualHardware | None = None


def installed() -> int:
    """How many virtual GPUs this process's node has. It is 0 before `install`."""
    return _hardware.gpus if _hardware else 0


def install(*hardware: object) -> None:
    """Gives this process GPUs for good, by the fields of a `VirtualHardware`. It starts no thread.

    A second call changes nothing, unless it asks for other hardware: then it is a `begin_rank`.
    """
    wanted = VirtualHardware.checked(*hardware)
    # In a child interpreter this import is what installs, so it comes before any look at our state.
    import torch  # noqa: F401

    if wanted != _hardware:
        begin_rank(*wanted)


def begin_rank(*hardware: object) -> None:
    """Installs if need be, and gives CUDA the state of a new process, even in a fork of one that used it.

    CUDA_VISIBLE_DEVICES is read when CUDA is next used. Tensors and generators that exist stay as they are.
    """
    global _hardware
    wanted = VirtualHardware.checked(*hardware)
    import torch

    from everyrank._virtual_gpu import (
        attention,
        compiling,
        cuda_rules,
        cudart,
        extensions,
        graphs,
        kernel_rules,
        kernels,
        libraries,
        memory_counts,
        nccl,
        operators,
        placement,
        races,
        refusals,
        runtime,
        triton_kernels,
    )
    from everyrank._virtual_gpu.management import nvml

    if _hardware is None:
        if torch.version.hip or torch.cuda.is_initialized():
            raise UsageError(
                "Virtual GPUs cannot take the place of real ones in a process that has used them, or in a "
                "ROCm build of torch. Ask for them before CUDA is first used, with a CPU or a CUDA build."
            )
        for part in (
            kernel_rules,
            cuda_rules,
            runtime,
            memory_counts,
            operators,
            attention,
            extensions,
            refusals,
            kernels,
            graphs,
            compiling,
            placement,
            nccl,
            triton_kernels,
            cudart,
            nvml,
            libraries,
        ):
            part.install()
    _hardware = wanted
    runtime.reset(wanted)
    attention.reset(wanted.card)
    placement.reset()
    races.reset()


@contextmanager
def unobserved() -> Iterator[None]:
    """Lets this thread look at tensors without causing or hiding a race.

    Kernels and copies inside wait for the NCCL calls that write their data. They count as no access, and
    ``item()`` or a copy to the host does not wait for its stream. Events and collectives count as always.
    """
    if not installed():
        yield
        return
    from everyrank._virtual_gpu import native

    before = native.checker().set_observed(False)
    try:
        yield
    finally:
        native.checker().set_observed(before)


def child_environment(hardware: VirtualHardware, environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What to add to `environ`, so that each Python started with it has these GPUs once it imports torch."""
    added = hardware.variables() | start_hook.variables(environ) | management.variables(environ)
    return added | renumbered(VIRTUAL_GPUS, hardware.gpus, environ)


def install_from_environment() -> None:
    """What a child interpreter does after it has imported torch."""
    if (hardware := VirtualHardware.inherited(os.environ)) is not None:
        install(*hardware)
