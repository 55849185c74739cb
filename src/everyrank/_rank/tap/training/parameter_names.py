"""Finds parameters their names, and the modules that hold them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from everyrank._core.compat import torch_modules, torch_training
from everyrank._rank.inspection.modules import LiveModules, joined, named_modules
from everyrank._rank.inspection.tensors import attribute
from everyrank._rank.tap.training import user_lines
from everyrank._rank.tap.training.ddp_log import DdpLog
from everyrank._rules.advice.observations import Place


class Named(NamedTuple):
    name: str
    module: nn.Module | None = None
    variable: str = ""
    """What the user calls the whole model."""
    replicas: tuple[int, ...] | None = None
    wrapped: Place = None


def find(wanted: Mapping[int, torch.Tensor], among: int, rank: int, wrappers: DdpLog) -> dict[int, Named]:
    """By id, in the order of each model's parameters. Those that have no name are left out.

    They are `among` so many that are trained together.
    """
    found: dict[int, Named] = {}
    for ddp, members in wrappers.owners():
        wrapped = user_lines.of(ddp).get("made")
        ignored = torch_training.ignored_by(ddp)
        for key, name, module in _parameters(ddp.module, ""):
            if key in wanted:
                found.setdefault(
                    key, Named(name, module, "", (rank,) if key in ignored else members, wrapped)
                )
    if len(found) == len(wanted):
        return found
    variables = _variables()
    _name_by(_modules_in(variables), wanted, among, found)
    for name, value in variables.items():
        if id(value) in wanted:
            found.setdefault(id(value), Named(name))
    # FSDP frees the parameters that it gathers, and those are in no module.
    rest = [key for key, tensor in wanted.items() if key not in found and _may_be_in_a_module(tensor)]
    if rest:
        _name_by(((type(root).__name__, root) for root in LiveModules().holding(rest)), wanted, among, found)
    return found


def _may_be_in_a_module(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and torch_training.local_tensor(tensor) is not None


def _name_by(
    models: Iterable[tuple[str, nn.Module]],
    wanted: Mapping[int, torch.Tensor],
    among: int,
    found: dict[int, Named],
) -> None:
    """The largest model comes first. Its variable is part of the names, unless it has all the parameters."""
    missing = wanted.keys() - found.keys()
    shares = [
        (len(missing.intersection(key for key, _, _ in _parameters(root, ""))), variable, root)
        for variable, root in models
    ]
    for share, variable, root in sorted(shares, key=lambda entry: -entry[0]):
        for key, name, module in _parameters(root, "" if share == among else variable) if share else ():
            if key in missing:
                found.setdefault(key, Named(name, module, variable))


def _parameters(root: nn.Module, prefix: str) -> Iterator[tuple[int, str, nn.Module]]:
    for path, module in named_modules(root, prefix):
        for name, tensor in torch_modules.parameters(module).items():
            yield id(tensor), joined(path, name), module


def _modules_in(variables: Mapping[str, object]) -> Iterable[tuple[str, nn.Module]]:
    """Those that a variable holds, and then those that an attribute of a variable holds."""
    named = list(variables.items())
    for holder in variables.values():
        if (
            not issubclass(type(holder), nn.Module | type)
            and type(own := attribute(holder, "__dict__")) is dict
        ):
            named += own.items()
    modules: dict[int, tuple[str, nn.Module]] = {}
    for name, value in named:
        if issubclass(type(value), nn.Module) and torch_modules.is_built(value):  # type: ignore[arg-type]
            modules.setdefault(id(value), (name, value))  # type: ignore[arg-type]
    return modules.values()


def _variables() -> dict[str, object]:
    variables: dict[str, object] = {}
    for frame in user_lines.in_test(sys._getframe().f_back):
        variables = {**frame.f_globals, **torch_training.locals_of(frame), **variables}
    return {name: value for name, value in variables.items() if not issubclass(type(value), type(sys))}
