"""Gives worlds and processes their virtual GPUs. Until one is asked for, none of their code is imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.variables import VIRTUAL_GPU_IGNORE
from everyrank._core.model.virtual_hardware import VirtualHardware

_VISIBLE = "CUDA_VISIBLE_DEVICES"

_built = False


def build(uncaptured: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
    """Compiles the native part unless it is cached, and shows the progress."""
    global _built
    if _built:
        return
    from everyrank._virtual_gpu.build import ensure_built

    def tell(line: str) -> None:
        with uncaptured():
            print(f"everyrank: {line}", file=sys.stderr, flush=True)

    ensure_built(tell)
    _built = True


def environment(hardware: VirtualHardware | None, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ`, so that each Python that is started with it has this hardware."""
    if hardware is None:
        return {}
    from everyrank import _virtual_gpu

    return _virtual_gpu.child_environment(hardware, environ)


def begin_rank(spec: WorldSpec) -> None:
    if spec.virtual is not None:
        added = environment(spec.virtual, os.environ)
        os.environ.update(added, **({_VISIBLE: spec.env[_VISIBLE]} if _VISIBLE in spec.env else {}))
        begin()


def ignoring(check: str, ignore: Iterable[str]) -> dict[str, str]:
    """The variable by which processes that have no supervisor obey these settings."""
    return {VIRTUAL_GPU_IGNORE: "all" if check == "off" else " ".join(ignore)}


def end_job(*, healthy: bool) -> None:
    """Waits for this rank's NCCL calls. After a failure it ends them, since their peers may never come."""
    if installed():
        from everyrank._virtual_gpu import nccl

        if healthy:
            nccl.drain()
        else:
            nccl.abort()
        forget_accesses()


def gloo_groups() -> list[object]:
    """Those that carry this rank's NCCL calls."""
    if not installed():
        return []
    from everyrank._virtual_gpu.nccl import communicator

    return list(communicator.gloo_groups)


def forget_accesses() -> None:
    """The next test in this process is told of a race again, and is not blamed for the last one's work."""
    if installed():
        from everyrank._virtual_gpu import races

        races.reset()


def begin() -> None:
    """Gives CUDA the state of a new process, with the GPUs that the environment names."""
    if (hardware := VirtualHardware.inherited(os.environ)) is not None:
        from everyrank import _virtual_gpu

        _virtual_gpu.begin_rank(*hardware)


def installed() -> bool:
    package = sys.modules.get("everyrank._virtual_gpu")
    return package is not None and bool(package.installed())
