"""The dispatcher's operators, kernels of our own among them, and how to hide those from the compiler."""

from __future__ import annotations

from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist

from everyrank._core.compat.declarations import uses

_C: Any = torch._C
_TAP_KEY = _C.DispatchKey.BackendSelect
_C10D_GLOBALS = vars(dist.distributed_c10d)
_REDUCE_OP = dist.ReduceOp.RedOpType
_libraries: list[Any] = []
"""A library's kernels are removed when it is collected."""

FUNCTIONAL = "_c10d_functional"
"""The namespace of the collectives that return a new tensor."""

uses("torch._C.DispatchKey", "torch.ops._c10d_functional.wait_tensor")


def operator(namespace: str, name: str) -> Any:
    """A dispatcher operator, or None if this version of torch lacks it."""
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name, None), overload or "default", None)


@uses("torch._ops.OpOverload._schema")
def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@uses("torch._ops.OpOverload._handle", "torch._C._DispatchOperatorHandle.redispatch_boxed")
def onward(op: Any) -> Callable[..., Any]:
    """``onward(op)(past_tap(keyset), *args)`` runs the kernel that would have run without ours."""
    handle = getattr(op, "_handle", None)
    return op.redispatch if handle is None else handle.redispatch_boxed  # type: ignore[no-any-return]


def past_tap(keyset: Any) -> Any:
    return keyset.remove(_TAP_KEY)


def intercept(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    """Have `kernel(keyset, *args)` called for an operator: below autograd and modes, above the backends."""
    library = torch.library.Library(namespace, "IMPL")
    library.impl(name, kernel, "BackendSelect", with_keyset=True)
    _libraries.append(library)


@uses("torch.library.Library._destroy")
def stop_intercepting() -> None:
    while _libraries:
        _libraries.pop()._destroy()


def unboxers() -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The functions that give the group and the work for their dispatcher forms."""
    return dist.ProcessGroup.unbox, dist.Work.unbox


@uses("torch._C.ScriptObject._has_method")
def reduce_op_number(boxed: Any, caller: FrameType | None) -> int | None:
    """None where torch does not tell. In old versions only the arguments of a caller in Python do."""
    if boxed._has_method("op"):
        return int(boxed.op())
    if caller is not None and caller.f_code.co_filename.endswith("_ops.py"):  # A functional collective.
        name = next((each for each in caller.f_locals.get("args", ()) if isinstance(each, str)), "")
        kind = dist.ReduceOp.RedOpType.__members__.get(name.upper())
        return None if kind is None else int(kind.value)
    if caller is None or not caller.f_code.co_filename.endswith("distributed_c10d.py"):
        return None
    reduce_op = getattr(caller.f_locals.get("opts"), "reduceOp", None)
    return None if reduce_op is None else int(reduce_op.op.value)


def reduce_op_as_given(caller: FrameType | None) -> object:
    """The reduce op that a function of `torch.distributed` was given, if that function made the call.

    It is cheap to read, where `reduce_op_number` runs a TorchScript method.
    """
    if caller is None or caller.f_globals is not _C10D_GLOBALS:
        return None
    op = caller.f_locals.get("op")
    return op if type(op) is _REDUCE_OP else None


def reduce_op_name(number: int) -> str:
    kinds: Any = dist.ReduceOp.RedOpType
    return str(kinds(number).name)


@uses("torch._C._dynamo.eval_frame.skip_code", until=(2, 6))
@uses(
    "torch._C._dynamo.eval_frame.set_code_exec_strategy",
    "torch._C._dynamo.eval_frame._FrameAction",
    "torch._C._dynamo.eval_frame._FrameExecStrategy",
    since=(2, 13),
)
def never_compile(code: CodeType) -> None:
    """Keep ``torch.compile`` from taking up frames of this code when it runs between two graphs."""
    frames = _C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(action.SKIP, action.SKIP))
    else:
        frames.skip_code(code)


@uses("torch._dynamo.eval_frame.DisableContext._torchdynamo_disable")
def never_inline(function: Callable[..., Any]) -> None:
    """Have ``torch.compile`` treat a function as it would the built-in one that it replaces."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
