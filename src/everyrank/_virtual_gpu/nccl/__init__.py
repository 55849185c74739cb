"""The ``nccl`` backend of the virtual GPUs: NCCL's rules and its order of work, carried by gloo."""

from __future__ import annotations

import atexit
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import constants, distributed_c10d

from everyrank._virtual_gpu import native, races
from everyrank._virtual_gpu.nccl import flight_recorder
from everyrank._virtual_gpu.nccl.group import NcclGroup
from everyrank._virtual_gpu.nccl.options import DEFAULT_TIMEOUT, NCCLConfig, Options
from everyrank._virtual_gpu.nccl.queue import QueueObserver, queue

VERSION = (2, 27, 5)
_AT_EXIT = 10.0
"""How many seconds a process that has not destroyed its groups gives their calls."""


def install() -> None:
    races.install(queue)
    backend = _backend_class()
    for module in (torch._C._distributed_c10d, distributed_c10d, dist):
        vars(module).update(ProcessGroupNCCL=backend)
    vars(torch._C._distributed_c10d).update(
        _dump_nccl_trace=flight_recorder.dump, _dump_nccl_trace_json=flight_recorder.dump_json
    )
    for module in (constants, distributed_c10d):
        vars(module).update(default_pg_nccl_timeout=DEFAULT_TIMEOUT)
    vars(distributed_c10d).update(_NCCL_AVAILABLE=True)
    major, minor, patch = VERSION
    vars(torch._C).update(
        _nccl_version=lambda: major << 32 | minor << 16 | patch, _nccl_version_suffix=lambda: b""
    )
    atexit.register(_at_exit)


def set_observer(observer: QueueObserver | None) -> None:
    queue.observer = observer


def drain() -> None:
    """Waits for all calls of this process, and raises if one of them has failed."""
    queue.drain()


def abort() -> None:
    """Ends the calls that are under way, and their communicators, so that no clean-up waits for a peer."""
    queue.abort()


def _backend_class() -> Any:
    """The class is the compiled one itself, since torch keeps only the compiled part of an object."""
    backend = native.checker().ProcessGroupNCCL
    construct = backend.__init__

    def __init__(
        self: Any, store: dist.Store, rank: int, size: int, options: Options | timedelta | None = None
    ) -> None:
        if not torch.cuda.device_count():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        if not isinstance(options, Options):
            timeout, options = options, Options()
            options._timeout = timeout or DEFAULT_TIMEOUT
        construct(self, rank, size, NcclGroup(store, rank, size, options))

    def perform_nocolor_split(self: Any, device: torch.device) -> None:
        self._group.splits += 1

    def _group_end(self: Any) -> None:
        if work := self._group.end_batch():
            work.wait()

    members = {
        "__init__": __init__,
        "__module__": distributed_c10d.__name__,
        "Options": Options,
        "NCCLConfig": NCCLConfig,
        "NCCL_CTA_POLICY_DEFAULT": 0,
        "NCCL_CTA_POLICY_EFFICIENCY": 1,
        "NCCL_CTA_POLICY_ZERO": 2,
        "options": property(lambda self: self._group.options),
        "uid": property(lambda self: self._group.uid),
        "abort": lambda self: self._group.abort(),
        "_shutdown": lambda self: self._group.shutdown(),
        "_is_initialized": lambda self: bool(self._group.communicators),
        "_set_default_timeout": lambda self, timeout: self._group.set_timeout(timeout.total_seconds()),
        "_group_start": lambda self: self._group.start_batch(),
        "_group_end": _group_end,
        "_add_ephemeral_timeout": lambda self, timeout: self._group.extend_timeout(timeout),
        "get_error": lambda self: self._group.error(),
        "comm_split_count": lambda self: self._group.splits,
        "perform_nocolor_split": perform_nocolor_split,
        "get_build_nccl_version": staticmethod(lambda: VERSION),
        "get_runtime_nccl_version": staticmethod(lambda: VERSION),
    }
    for name, member in members.items():
        setattr(backend, name, member)
    return backend


def _at_exit() -> None:
    # A thread that came back from gloo while the interpreter ends would abort the process.
    if not hasattr(sys, "last_value"):
        with suppress(dist.DistBackendError):
            queue.drain(seconds=_AT_EXIT)
    queue.abort()
    for thread in threading.enumerate():
        if thread.name == "everyrank-nccl":
            thread.join(_AT_EXIT)
