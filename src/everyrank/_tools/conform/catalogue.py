"""Every case, as data.

An operation is run with every dtype, and with every reduce op that the dtype has. Everything else varies one
at a time from the plain float32 case, so that a failure names its own cause.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from everyrank._tools.conform.cases import Case

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
DTYPES = (*FLOATS, "float8_e4m3fn", "complex64", *INTEGERS)
NO_DTYPE = "none"

REDUCE_OPS = {
    **dict.fromkeys(FLOATS, ("sum", "product", "min", "max", "avg")),
    "complex64": ("sum", "avg"),
    **dict.fromkeys(INTEGERS, ("sum", "product", "min", "max", "band", "bor", "bxor")),
}
LAYOUTS = ("empty", "scalar", "large", "offset", "transposed", "strided")
WAYS = ("root", "wait", "future", "many", "group", *LAYOUTS)

# A world's own start and end are graded too, but are nothing that a rank could run as a case.
START, END = "init_process_group", "destroy_process_group"

_BLOCKING = ("sync",)
_WAITING = ("sync", "wait", "late-wait", "many")
_ASYNC = ("wait", "future", "late-wait", "late-future", "many")
_MATRICES = ("large", "offset", "transposed", "strided")


@dataclass(frozen=True)
class Operation:
    dtypes: tuple[str, ...] = DTYPES
    reduces: bool = False
    rooted: bool = False
    paired: bool = False
    """It is made of sends and receives, so it needs two ranks, and they make different calls."""
    modes: tuple[str, ...] = ("sync", *_ASYNC)
    """The first is the plain one."""
    layouts: tuple[str, ...] = LAYOUTS
    variants: tuple[str, ...] = ("",)
    groups: bool = True
    once: bool = False
    """It waits for real time to pass, so it is run at one world size only."""


_MOVE = Operation()
_REDUCE = Operation(reduces=True)
_ROOTED = Operation(rooted=True)
_PAIRED = Operation(paired=True, modes=_BLOCKING)
_SCENARIO = Operation(dtypes=("",), modes=("",), layouts=())
_SINGLE = replace(_SCENARIO, dtypes=("float32",))
_OBJECTS = replace(_SCENARIO, layouts=("empty", "large"), rooted=True)
_DIRECT = Operation(modes=("wait", "future"), layouts=(), variants=("one-tensor", "two-tensors"))
_FUNCTIONAL = Operation(
    modes=("wait", "late-wait", "many"), layouts=("empty", "offset", "transposed", "strided")
)
_AUTOGRAD = Operation(dtypes=FLOATS, modes=("",), layouts=())

DDP = (
    "default", "buckets", "bucket-views", "static-graph", "allreduce-hook", "fp16-hook", "own-hook",
    "no-sync", "unused", "sparse", "buffers", "checkpoint",
)  # fmt: skip
INVALID = (
    "broadcast-root", "reduce-root", "gather-root", "scatter-root", "all_reduce-bitwise-float",
    "all_gather-list-length", "all_gather-dtype", "all_gather_into_tensor-size",
    "all_gather_into_tensor-dtype", "reduce_scatter-list-length", "reduce_scatter_tensor-size",
    "all_to_all-list-length", "all_to_all_single-indivisible", "all_to_all_single-split-sum",
    "all_to_all_single-split-count",
)  # fmt: skip
TIMEOUTS = ("all_reduce-group", "recv-group", "all_reduce-wait")

# A family is what the pytest suite runs together, in one world for each size.
FAMILIES: dict[str, dict[str, Operation]] = {
    "collectives": {
        "broadcast": _ROOTED,
        "all_reduce": _REDUCE,
        "reduce": replace(_REDUCE, rooted=True),
        "all_gather": _MOVE,
        "all_gather_into_tensor": _MOVE,
        "gather": _ROOTED,
        "scatter": _ROOTED,
        "reduce_scatter": _REDUCE,
        "reduce_scatter_tensor": _REDUCE,
        "all_to_all": _MOVE,
        "all_to_all_uneven": Operation(layouts=_MATRICES),
        "all_to_all_single": _MOVE,
        "all_to_all_single_uneven": Operation(layouts=_MATRICES),
        "barrier": Operation(dtypes=("",), rooted=True, modes=("sync", "wait", "future"), layouts=()),
        "sparse_all_reduce": Operation(
            dtypes=("float32", "float64", "int64"),
            modes=("sync", "wait", "late-wait"),
            layouts=("empty",),
            variants=("elements", "rows"),
        ),
        "in_flight": replace(_SINGLE, variants=("forwards", "backwards", "two-groups"), groups=False),
    },
    "coalesced": {
        "all_reduce_coalesced": replace(_REDUCE, modes=_WAITING),
        "all_gather_coalesced": Operation(modes=_WAITING),
        "all_gather_into_tensor_coalesced": Operation(modes=_WAITING),
        "reduce_scatter_tensor_coalesced": replace(_REDUCE, modes=_WAITING),
    },
    "pairs": {
        "send_recv": _PAIRED,
        "isend_irecv": replace(_PAIRED, modes=_ASYNC),
        "batch_isend_irecv": replace(_PAIRED, modes=("wait", "late-wait", "many")),
        "send_recv_tags": replace(_SINGLE, paired=True),
        "recv_from_any": replace(_SINGLE, paired=True, rooted=True),
    },
    "direct": {
        "group.broadcast": replace(_DIRECT, rooted=True),
        "group.allreduce": replace(_DIRECT, dtypes=tuple(REDUCE_OPS)),
        "group.allgather": _DIRECT,
    },
    "objects": {
        "all_gather_object": replace(_OBJECTS, rooted=False),
        "gather_object": _OBJECTS,
        "broadcast_object_list": _OBJECTS,
        "scatter_object_list": _OBJECTS,
        "send_recv_object_list": replace(_OBJECTS, rooted=False, paired=True),
    },
    "functional": {
        "functional.broadcast": replace(_FUNCTIONAL, rooted=True),
        "functional.all_reduce": replace(_FUNCTIONAL, reduces=True),
        "functional.all_gather": _FUNCTIONAL,
        "functional.reduce_scatter": replace(_FUNCTIONAL, reduces=True),
        "functional.all_to_all": replace(_FUNCTIONAL, layouts=("offset", "transposed", "strided")),
        # In a subgroup torch itself takes the wrong rank for the root, whatever the backend.
        "autograd.broadcast": replace(_AUTOGRAD, rooted=True, groups=False),
        "autograd.all_reduce": _AUTOGRAD,
        "autograd.all_gather": _AUTOGRAD,
        "autograd.reduce_scatter": _AUTOGRAD,
        "autograd.all_to_all": _AUTOGRAD,
    },
    "ddp": {"ddp": replace(_SINGLE, variants=DDP)},
    "errors": {
        "invalid_argument": replace(_SCENARIO, variants=INVALID, groups=False),
        "timeout": replace(_SCENARIO, variants=TIMEOUTS, groups=False, paired=True, once=True),
    },
}
OPERATIONS = {name: operation for family in FAMILIES.values() for name, operation in family.items()}


def groups_of(group: str, size: int) -> list[list[int]]:
    """The members of each group that a case runs in. In neither subgroup is a rank's number its own."""
    ranks = list(range(size))
    return {"subgroup": [ranks[1:]], "halves": [ranks[::2], ranks[1::2]]}.get(group, [ranks])


def catalogue(sizes: Sequence[int]) -> list[Case]:
    """Every case, in the order in which they are run."""
    smallest = min((size for size in sizes if size > 1), default=None)
    return [
        case
        for size in sizes
        for name, operation in OPERATIONS.items()
        if (size > 1 or not operation.paired) and (size == smallest or not operation.once)
        for case in _cases(name, operation, size)
    ]


def _cases(name: str, operation: Operation, size: int) -> Iterator[Case]:
    plain = Case(
        name,
        size,
        operation.dtypes[0],
        variant="sum" if operation.reduces else operation.variants[0],
        root="root0" if operation.rooted else "",
        mode=operation.modes[0],
        group="world" if operation.groups else "",
        layout="plain" if operation.layouts else "",
    )
    for dtype in operation.dtypes:
        for variant in REDUCE_OPS.get(dtype, ()) if operation.reduces else operation.variants:
            yield replace(plain, dtype=dtype, variant=variant, column=dtype or NO_DTYPE)
    for root in _roots(operation, size)[1:]:
        yield replace(plain, root=root, column="root")
    for mode in operation.modes[1:]:
        # The last rank is the late one, and whether anybody must wait for it depends on the root.
        ends = _roots(operation, size)
        for root in dict.fromkeys((ends[0], ends[-1])):
            yield replace(plain, mode=mode, root=root, column=mode.removeprefix("late-"))
    for group in ("subgroup", "halves") if operation.groups else ():
        fewest = min(map(len, groups_of(group, size)))
        if fewest >= (2 if operation.paired else 1):
            for root in _roots(operation, fewest):
                yield replace(plain, group=group, root=root, column="group")
            if operation.reduces:
                # An average must divide by the size of the group, not of the world.
                yield replace(plain, group=group, variant="avg", column="group")
    for layout in operation.layouts:
        yield replace(plain, layout=layout, column=layout)


def _roots(operation: Operation, members: int) -> list[str]:
    return [f"root{rank}" for rank in range(members)] if operation.rooted else [""]
