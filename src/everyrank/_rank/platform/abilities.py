"""What the built-in backends can do. `everyrank conform` is the way to check a claim made here."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from everyrank._rank.platform import throwaway, torch_build
from everyrank._rank.platform.network import loopback_defaults

_TO_ONE_PEER = frozenset(
    {"send", "recv", "isend", "irecv", "batch_isend_irecv", "send_object_list", "recv_object_list"}
)
_COALESCED = frozenset({"all_gather_coalesced", "all_reduce_coalesced"})

OPS = (
    frozenset(
        {
            "all_gather",
            "all_gather_into_tensor",
            "all_gather_object",
            "all_reduce",
            "all_to_all",
            "all_to_all_single",
            "barrier",
            "broadcast",
            "broadcast_object_list",
            "gather",
            "gather_object",
            "monitored_barrier",
            "reduce",
            "reduce_scatter",
            "reduce_scatter_tensor",
            "scatter",
            "scatter_object_list",
        }
    )
    | _TO_ONE_PEER
    | _COALESCED
)

COMMON_DTYPES = frozenset(
    {"bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
    | {"complex64", "complex128"}
)

GPU_OPS = OPS - {"monitored_barrier", "all_gather_coalesced"}
MPI_DTYPES = frozenset({"uint8", "int8", "int16", "int32", "int64", "float32", "float64"})


def mpi_ops(device: str) -> frozenset[str]:
    ops = OPS - _COALESCED - {"monitored_barrier"}
    # Measured on torch 2.6. On a later one a test runs, and fails if they are still missing.
    if torch_build.release() <= (2, 6):
        ops -= {"all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor"}
    return ops


def gloo_ops(device: str) -> frozenset[str]:
    if device == "cpu":
        return OPS - _not_yet_in_gloo()
    if device == "cuda":
        on_the_cpu_only = {"send", "recv", "isend", "irecv", "batch_isend_irecv"}
        return OPS - _not_yet_in_gloo() - on_the_cpu_only - {"all_gather_coalesced", "all_reduce_coalesced"}
    return frozenset(op for op in OPS if "object" in op or "barrier" in op)


def gloo_dtypes(device: str) -> frozenset[str]:
    return COMMON_DTYPES - _not_yet_in_gloo()


@cache
def _not_yet_in_gloo() -> frozenset[str]:
    """torch 2.6 lacks these and 2.13 has them. For the releases between, gloo itself is asked."""
    if torch_build.release() >= (2, 13):
        return frozenset()
    try:
        return frozenset(throwaway.ask(try_gloo, "", loopback_defaults()))
    except throwaway.NoAnswer:
        return frozenset()  # The test then runs, and shows what is wrong.


def try_gloo(_: str) -> list[str]:
    """Which of gloo's later additions a group of one refuses."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    x = torch.ones(2)
    trials: dict[str, Callable[[], object]] = {
        "reduce_scatter": lambda: dist.reduce_scatter(x.clone(), [x]),
        "all_to_all": lambda: dist.all_to_all([x.clone()], [x]),
        "complex64": lambda: dist.broadcast(x.to(torch.complex64), 0),
        "complex128": lambda: dist.broadcast(x.to(torch.complex128), 0),
    }
    refused = []
    for name, trial in trials.items():
        try:
            trial()
        except RuntimeError:
            refused.append(name)
    return refused
