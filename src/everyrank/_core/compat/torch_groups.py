"""Process groups, their works and their stores."""

from __future__ import annotations

import re
import sys
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from everyrank._core.compat.declarations import uses

_C: Any = torch._C
_USUAL_NAME = re.compile(r"[0-9]+|[0-9a-f]{40}")
_C10D = "torch.distributed.distributed_c10d"


def _c10d() -> Any:
    return dist.distributed_c10d


@uses(f"{_C10D}._world.pg_group_ranks")
def group_members(group: Any) -> tuple[int, ...] | None:
    """The world's numbers for a group's ranks, if it was made from the default group in the usual way."""
    members = _c10d()._world.pg_group_ranks.get(group)
    # Libraries that build a group on a store of their own choose its name, and number its ranks from 0.
    if members is None or not _USUAL_NAME.fullmatch(group.group_name):
        return None
    return tuple(sorted(members, key=members.get))


@uses(f"{_C10D}._world.pg_names")
def registered_name(group: Any) -> str:
    return str(_c10d()._world.pg_names.get(group, group.group_name))


def members_being_split_off(caller: FrameType) -> tuple[int, ...]:
    """For the function that registers a group. Empty unless `split_group` or `shrink_group` made it."""
    names = caller.f_locals
    return tuple(names.get("rank_mapping") or names.get("global_ranks_in_my_group") or ())


@uses(f"{_C10D}._get_default_group", f"{_C10D}._get_split_source")
@uses(f"{_C10D}._use_torchcomms_enabled", since=(2, 13))
def new_group_splits(backend: str) -> bool:
    """Whether `new_group` splits the default group's communicator, as NCCL does once it has a `device_id`."""
    c10d = _c10d()
    default = c10d._get_default_group()
    device = getattr(default, "bound_device_id", None)
    if not device or getattr(c10d, "_use_torchcomms_enabled", bool)():
        return False
    asked = c10d.BackendConfig(backend).get_device_backend_map().get(device.type)
    same = asked == backend_names(default).get(device.type)
    return same and hasattr(c10d._get_split_source(default), "perform_nocolor_split")


@uses(f"{_C10D}._world.pg_backend_config")
def backend_names(group: Any) -> dict[str, str]:
    """The backend's name for each type of device."""
    config = str(_c10d()._world.pg_backend_config.get(group, ""))
    return dict(pair.split(":", 1) for pair in config.split(",") if ":" in pair)


@uses("torch.distributed.ProcessGroup._get_backend", "torch._C._distributed_c10d.Backend.Options._timeout")
def group_timeout(group: Any, device: torch.device) -> float | None:
    try:
        return float(group._get_backend(device).options._timeout.total_seconds())
    except (AttributeError, RuntimeError):
        return None


@uses(
    f"{_C10D}._update_default_pg",
    f"{_C10D}._new_process_group_helper",
    f"{_C10D}._register_process_group",
    f"{_C10D}._unregister_process_group",
)
def group_seams() -> dict[str, tuple[Any, str]]:
    """Functions that torch looks up by name at each call, so replacing them works whatever users imported."""
    return {
        "default_changed": (_c10d(), "_update_default_pg"),
        "made": (_c10d(), "_new_process_group_helper"),
        "registered": (_c10d(), "_register_process_group"),
        "destroyed": (_c10d(), "_unregister_process_group"),
    }


@uses("torch._C._distributed_c10d.ProcessGroupGloo._set_default_timeout", until=(2, 13))
def timeout_setters() -> list[tuple[Any, str]]:
    module = _C._distributed_c10d
    owners = [
        getattr(module, name, None)
        for name in ("ProcessGroup", "Backend", "ProcessGroupGloo", "ProcessGroupNCCL")
    ]
    names = ("set_timeout", "_set_default_timeout")
    return [(owner, name) for owner in owners if owner is not None for name in names if name in vars(owner)]


@uses(
    "torch.distributed._broadcast_coalesced",
    "torch.distributed._verify_params_across_processes",
    "torch._C._distributed_c10d.Reducer._rebuild_buckets",
    "torch._C._distributed_c10d.Reducer._delay_all_reduce",
)
def blocking_helpers() -> list[tuple[Any, str]]:
    """DDP's functions in C++ that make collectives and wait for them before they return."""
    reducer = _C._distributed_c10d.Reducer
    places = [
        (dist, "_broadcast_coalesced"),
        (dist, "_verify_params_across_processes"),
        (reducer, "_rebuild_buckets"),
        (reducer, "_delay_all_reduce"),
    ]
    return [(owner, name) for owner, name in places if hasattr(owner, name)]


@uses("torch._C.Future")
def future_class() -> Any:
    """The class of what ``Work.get_future`` returns."""
    return _C.Future


@uses("torch._C._distributed_c10d._create_work_from_future")
def finished_work(results: list[torch.Tensor]) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(results)
    return _C._distributed_c10d._create_work_from_future(future)


@uses("torch.distributed.Work._source_rank")
def sender_of(work: Any) -> int:
    """The rank, within the group, that a finished receive from any rank heard from."""
    return int(work._source_rank())


@uses("torch._C._distributed_rpc._is_current_rpc_agent_set", optional=True)
def serves_rpc() -> bool:
    """Whether threads that Python does not know of may run functions at a peer's request."""
    rpc = getattr(_C, "_distributed_rpc", None)
    return rpc is not None and bool(rpc._is_current_rpc_agent_set())


@uses("torch.distributed._functional_collectives")
def functional_collective(name: str, *args: Any) -> Any:
    """Calls one of the collectives that return a new tensor."""
    import torch.distributed._functional_collectives as functional

    return getattr(functional, name)(*args)


@uses(f"{_C10D}._coalescing_manager")
def coalescing(group: Any, async_op: bool) -> Any:
    """A context whose collectives are made as one when it ends. Its value has a ``wait``."""
    return _c10d()._coalescing_manager(group, async_ops=async_op)


@uses(f"{_C10D}._get_default_store")
def default_store() -> Any:
    """The store on which the default group's members met."""
    return _c10d()._get_default_store()


@uses(f"{_C10D}._world.pg_names")
def group_names() -> dict[dist.ProcessGroup, str]:
    """A copy, with every group that this rank belongs to."""
    return dict(_c10d()._world.pg_names)


@uses(f"{_C10D}._world.group_count")
def groups_made() -> int:
    """The count from which the next group takes its name."""
    return int(_c10d()._world.group_count)


@uses("torch.distributed.rendezvous._create_c10d_store")
def store_seam() -> tuple[Any, str]:
    """The function through which env:// and tcp:// get their store."""
    # The package's attribute of this name is a function, so ask for the module.
    return sys.modules["torch.distributed.rendezvous"], "_create_c10d_store"


def store_classes() -> tuple[type, ...]:
    """Not `Store` itself, whose C++ would take a wrapper for a subclass's method, and call it again."""
    return dist.TCPStore, dist.FileStore, dist.PrefixStore
