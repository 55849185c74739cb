"""What the built-in backends can do. `everyrank conform` is the way to check a claim made here."""

from __future__ import annotations

from everyrank._platform import build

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
MPI_OPS = OPS - _COALESCED - {"monitored_barrier"}


def gloo_ops(device: str) -> frozenset[str]:
    if device not in ("cpu", "cuda"):
        return frozenset(op for op in OPS if "object" in op or "barrier" in op)
    ops = OPS
    if build.release() < (2, 8):
        ops -= {"reduce_scatter", "all_to_all"}
    if device == "cuda":
        ops -= {"send", "recv", "isend", "irecv", "batch_isend_irecv"} | _COALESCED
    return ops
