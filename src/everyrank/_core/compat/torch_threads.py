"""What torch keeps once for a process, and ranks that are threads each need for themselves."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from everyrank._core.compat.declarations import uses

_C: Any = torch._C
_C10D = "torch.distributed.distributed_c10d"
_DTENSOR = "torch.distributed.tensor"
_c10d: Any = import_module(_C10D)

_TABLES = (
    *("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag"),
    *("pg_coalesce_state", "pg_default_device"),
)

SCOPED_GLOBALS = {
    "torch.utils._python_dispatch": (
        "_is_in_torch_dispatch_mode",
        "_is_in_non_infra_torch_dispatch_mode",
        "_is_in_any_mode_without_ignore_compile_internals",
    ),
    f"{_DTENSOR}._random": ("_rng_tracker",),
}
"""By module, what a `with` block sets and puts back. Not every version has each."""

uses("torch.utils._python_dispatch._is_in_non_infra_torch_dispatch_mode")
uses("torch.utils._python_dispatch._is_in_any_mode_without_ignore_compile_internals", since=(2, 13))

REDUCING_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
)
"""Those of ProcessGroup that take a reduce op."""

_UNBOUNDED_CACHES = (
    ("_redistribute", "_gen_transform_infos"),
    ("_redistribute", "_planner_cache"),
    ("_collective_utils", "MeshTopoInfo", "build_from_mesh"),
)

uses("torch.utils._python_dispatch._is_in_torch_dispatch_mode", f"{_DTENSOR}._random._rng_tracker")
uses("torch.distributed.ProcessGroup._reduce_scatter_base", f"{_C10D}._World.pg_config_info")
uses(*(".".join((_DTENSOR, *path)) for path in _UNBOUNDED_CACHES), optional=True)


class GroupTables(threading.local):
    """Takes the place of `distributed_c10d._world`, with tables of groups for each thread."""

    pg_config_info = _c10d._World.pg_config_info

    def begin(self) -> dict[str, Any]:
        vars(self).update({name: {} for name in _TABLES}, default_pg=None, group_count=0, comms=[])
        return vars(self)


@uses(f"{_C10D}._world", "torch._C._distributed_c10d._set_thread_isolation_mode")
@uses("torch.distributed.device_mesh.DeviceMesh._thread_id")
def separate_groups(tables: GroupTables, mesh_owner: Callable[[], object]) -> None:
    tables.begin()
    _c10d._world = tables
    # The C++ tables of groups by name, and of functional collectives in flight.
    _C._distributed_c10d._set_thread_isolation_mode(True)
    # Part of a mesh's hash, so that DTensor's caches never give one rank the plan of another.
    meshes = import_module("torch.distributed.device_mesh")
    meshes.DeviceMesh._thread_id = property(lambda _: mesh_owner(), lambda *_: None)


@uses(f"{_C10D}._new_process_group_helper")
def make_groups_with(make: Callable[..., Any]) -> None:
    """`make` gets torch's own function, and then its arguments."""
    _c10d._new_process_group_helper = functools.partial(make, _c10d._new_process_group_helper)


@uses("torch._C._distributed_c10d._unregister_all_process_groups")
def unregister_groups() -> None:
    """Only this thread's."""
    _C._distributed_c10d._unregister_all_process_groups()


def clear_mesh_caches() -> None:
    """DTensor's caches that have no bound would keep every rank's meshes for as long as the process lives."""
    for module, *path in _UNBOUNDED_CACHES:
        cached: Any = sys.modules.get(f"{_DTENSOR}.{module}")
        for name in path:
            cached = getattr(cached, name, None)
        getattr(cached, "cache_clear", getattr(cached, "clear", lambda: None))()


@uses("torch._C._DisableTorchDispatch", "torch._C.DisableTorchFunction", "torch._C._InferenceMode")
@contextmanager
def unobserved() -> Iterator[None]:
    """Hides a backend's arithmetic from autograd, and from the modes of the rank that happens to run."""
    with _C._DisableTorchDispatch(), _C.DisableTorchFunction(), _C._InferenceMode(True):
        yield


@uses("torch._ops.OpOverload._schema")
def result_count(op: Any) -> int:
    return len(op._schema.returns)


@uses("torch.autograd.profiler.profile._prepare_trace")
def profiler_seam() -> tuple[Any, str]:
    return torch.autograd.profiler.profile, "_prepare_trace"


@uses("torch._dynamo.convert_frame.CatchErrorsWrapper")
def compiler_seam() -> tuple[Any, str] | None:
    """What every frame goes through on its way to be compiled. None until dynamo is imported."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return None if frames is None else (frames.CatchErrorsWrapper, "__call__")


@uses(f"{_DTENSOR}.parallel.loss._enable_custom_loss_ops")
def loss_parallel_seam() -> tuple[Any, str]:
    return import_module(f"{_DTENSOR}.parallel.loss"), "_enable_custom_loss_ops"


@uses(f"{_DTENSOR}.DTensor._op_dispatcher._custom_op_handlers")
def loss_parallel_entries() -> list[tuple[dict[Any, Any], Any]]:
    """The table and the key of each handler that `loss_parallel()` installs."""
    loss = loss_parallel_seam()[0]
    return [(loss.DTensor._op_dispatcher._custom_op_handlers, op) for op in loss.customized_loss_ops]


uses(
    "torch.distributed.ProcessGroup._device_types",
    "torch.distributed.ProcessGroup._get_backend",
    "torch.distributed.ProcessGroup._set_group_desc",
    "torch.distributed.ProcessGroup._set_group_name",
    "torch._C._distributed_c10d.Backend.Options._timeout",
    "torch.distributed.Work._source_rank",
)
uses(
    "torch._C._distributed_c10d.ProcessGroupGloo._set_default_timeout",
    "torch._C._distributed_c10d.ProcessGroupGloo._set_sequence_number_for_group",
    until=(2, 13),
)


class GlooStandIn(dist.ProcessGroup):
    """Has as much of `ProcessGroupGloo`'s interface as torch uses when it makes and describes a group."""

    _device_types = (torch.device("cpu"),)  # type: ignore[assignment]

    def __init__(
        self, store: Any, rank: int, size: int, timeout: timedelta = timedelta(minutes=30), **_: object
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.options: Any = SimpleNamespace(_timeout=timeout)
        self._name = self._description = ""

    @property
    def timeout_seconds(self) -> float:
        return float(self.options._timeout.total_seconds())

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name: Any = property(getGroupName)
    group_desc: Any = property(getGroupDesc)

    def getBackendName(self) -> str:
        # For C++, where DDP would look for a real gloo behind that name.
        return "in-memory"

    def name(self) -> str:
        return "gloo"

    def _get_backend(self, device: object) -> Any:
        return self

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout

    set_timeout = _set_default_timeout

    def _set_sequence_number_for_group(self) -> None:
        pass
