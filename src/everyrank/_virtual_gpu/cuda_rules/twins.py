"""Lets the rules of `table.py` take part in an operator's native kernel.

``csrc/kernels_cuda_rules.h`` asks once for each operator and dtype, so a call that no rule concerns never
comes to Python. For the others we define a twin of the operator, for which torch converts the arguments.
"""

from __future__ import annotations

import functools
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from importlib import resources
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from everyrank._core.compat.torch_dispatcher import never_compile


class Call:
    """An operator's arguments by name. One that was left at its default, or that it lacks, is None."""

    def __init__(self, operator: Any, arguments: dict[str, Any]):
        self.operator, self.arguments = operator, arguments
        self.name = _family(operator._schema.name)

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @functools.cached_property
    def first(self) -> Tensor:
        """The tensor by whose dtype rules go."""
        leaves = (leaf for value in self.arguments.values() for leaf in tree_leaves(value))
        return next((leaf for leaf in leaves if isinstance(leaf, Tensor)), _NO_TENSOR)

    @property
    def has_out(self) -> bool:
        return any(formal.is_out for formal in self.operator._schema.arguments)

    def run(self, /, **changes: Any) -> Any:
        arguments = self.arguments | changes
        formals = self.operator._schema.arguments
        # A number that torch had wrapped in a tensor has come as a number, and needs another overload.
        unwrapped = any(
            isinstance(formal.type, torch.TensorType)
            and isinstance(arguments[formal.name], int | float | complex)
            for formal in formals
        )
        return (self.operator.overloadpacket if unwrapped else self.operator)(**arguments)


Rule = TypeVar("Rule", bound=Callable[[Call], Any])
Dtypes = Collection[torch.dtype] | None

USE_BLAS: set[str] = set()
ON_DEVICE: dict[str, tuple[str, ...]] = {}
"""Arguments that may not be numbers on the host, of operators that check devices for themselves."""

_CHECKED, _COMPUTED, _USES_BLAS = 1, 2, 4
_NO_TENSOR = torch.empty(0, dtype=torch.float32, device="meta")
_rules: dict[tuple[str, str], list[tuple[Dtypes, Callable[[Call], Any]]]] = defaultdict(list)
_defining = threading.Lock()


def checks(*names: str, dtypes: Dtypes = None) -> Callable[[Rule], Rule]:
    """The rule gets the CUDA tensors at the launch, and raises what CUDA does."""
    return functools.partial(_add, "check", names, dtypes)


def computes(*names: str, dtypes: Dtypes = None) -> Callable[[Rule], Rule]:
    """The rule gets views on the CPU, and gives the results in place of the CPU's kernel."""
    return functools.partial(_add, "compute", names, dtypes)


def _add(kind: str, names: tuple[str, ...], dtypes: Dtypes, rule: Rule) -> Rule:
    for name in names:
        _rules[kind, name].append((dtypes, rule))
    return rule


def install() -> None:
    _define("traits(str name, str overload, ScalarType dtype) -> int", _traits)
    _define("takes_host_number(str name, str overload, int argument) -> int", _takes_host_number)


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("virtual_gpu", "FRAGMENT")


def _define(schema: str, function: Callable[..., Any]) -> None:
    never_compile(function.__code__)
    _library().impl(_library().define(schema), function, "CPU")


def _family(name: str) -> str:
    """A rule for `add` holds for all its overloads, and for `add_`."""
    return name.removeprefix("aten::").removesuffix("_")


def _operator(name: str, overload: str) -> Any:
    return getattr(getattr(torch.ops.aten, name.removeprefix("aten::")), overload or "default")


def _matching(kind: str, family: str, dtype: torch.dtype) -> list[Callable[[Call], Any]]:
    return [rule for dtypes, rule in _rules.get((kind, family), ()) if dtypes is None or dtype in dtypes]


def _traits(name: str, overload: str, dtype: torch.dtype) -> int:
    traits = _USES_BLAS if _family(name) in USE_BLAS else 0
    for kind, trait in (("check", _CHECKED), ("compute", _COMPUTED)):
        if _matching(kind, _family(name), dtype):
            with _defining:
                _define_twin(kind, name, overload)
            traits |= trait
    return traits


@functools.cache
def _define_twin(kind: str, name: str, overload: str) -> None:
    operator = _operator(name, overload)
    formals = [formal.name for formal in operator._schema.arguments]

    def twin(*arguments: Any, **keywords: Any) -> Any:
        call = Call(operator, dict(zip(formals, arguments, strict=False)) | keywords)
        rules = _matching(kind, call.name, call.first.dtype)
        if kind == "compute":
            return rules[0](call)
        for rule in rules:
            rule(call)

    takes, _, gives = str(operator._schema).partition("(")[2].rpartition(" -> ")
    label = f"{kind}_{name.removeprefix('aten::')}_{overload}"
    _define(f"{label}({takes} -> {gives if kind == 'compute' else '()'}", twin)


def _takes_host_number(name: str, overload: str, argument: int) -> int:
    """torch's generated wrappers check the arguments' devices, unless its table of operators says not to."""
    if not name.startswith("aten::"):
        return True
    formal = _operator(name, overload)._schema.arguments[argument]
    full_name = f"{name.removeprefix('aten::')}.{overload}".removesuffix(".")
    entry = re.search(rf"\n- func: {re.escape(full_name)}\((?:.|\n(?!- func))*", _table_of_operators())
    if entry and "device_check: NoCheck" not in entry[0] and "CompositeExplicit" not in entry[0]:
        return bool(formal.kwarg_only)
    return formal.name not in ON_DEVICE.get(_family(name), ())


@functools.cache
def _table_of_operators() -> str:
    return (
        resources.files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    )
