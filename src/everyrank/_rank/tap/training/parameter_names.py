"""Finds an optimizer's parameters their names, and what declares them replicas or shards."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType

import torch
from torch import nn

from everyrank._core.compat import torch_training
from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.ddp_log import DdpLog
from everyrank._rules.advice.observations import Parameter


def describe(
    tensors: Sequence[torch.Tensor], rank: int, wrappers: DdpLog
) -> dict[int, tuple[torch.Tensor, Parameter]]:
    wanted = {id(tensor): tensor for tensor in tensors}
    found: dict[int, Parameter] = {}
    for ddp, members in wrappers.owners():
        wrapped = user_lines.of(ddp).get("made")
        for name, tensor in ddp.module.named_parameters():
            if id(tensor) in wanted:
                equal = (rank,) if name in ddp.parameters_to_ignore else members
                found[id(tensor)] = Parameter(name, (), replicas=equal, wrapped=wrapped)
    if others := wanted.keys() - found.keys():
        found = _undeclared(others, alone=not found) | found
    described, taken = {}, set()
    for place, (key, tensor) in enumerate(wanted.items()):
        known = found.get(key) or Parameter(f"parameter {place} of the optimizer", ())
        shard, replicas = torch_training.layout_of(tensor, rank)
        name = f"{known.name} (parameter {place})" if known.name in taken else known.name
        taken.add(name)
        described[key] = (
            tensor,
            known._replace(
                name=name,
                shape=tuple(tensor.shape),
                shard=shard,
                replicas=replicas or known.replicas,
                constant=digests.is_constant(tensor),
            ),
        )
    return described


def _undeclared(wanted: set[int], *, alone: bool) -> dict[int, Parameter]:
    """An optimizer knows no names. They come from the modules in the user's variables, the largest first."""
    variables = _variables(sys._getframe())
    modules = {id(value): (name, value) for name, value in variables.items() if isinstance(value, nn.Module)}
    for holder in variables.values():
        if not isinstance(holder, nn.Module | type) and type(attributes := _attributes(holder)) is dict:
            for attribute, value in list(attributes.items()):
                if issubclass(type(value), nn.Module):
                    modules.setdefault(id(value), (attribute, value))
    shares = {
        key: sum(id(one) in wanted for one in module.parameters()) for key, (_, module) in modules.items()
    }
    found: dict[int, Parameter] = {}
    for key in sorted(filter(shares.get, modules), key=lambda key: -shares[key]):
        variable, root = modules[key]
        for path, module in root.named_modules(
            prefix="" if alone and shares[key] == len(wanted) else variable
        ):
            made = user_lines.of(module).get("made")
            for name, tensor in module.named_parameters(path, recurse=False):
                found.setdefault(id(tensor), Parameter(name, (), made=made))
    for name, value in variables.items():
        found.setdefault(id(value), Parameter(name, ()))
    return {key: found[key] for key in wanted & found.keys()}


def _variables(innermost: FrameType) -> dict[str, object]:
    variables: dict[str, object] = {}
    for frame in user_lines.in_test(innermost):
        variables = {**frame.f_globals, **torch_training.locals_of(frame), **variables}
    return {name: value for name, value in variables.items() if not issubclass(type(value), type(sys))}


def _attributes(holder: object) -> object:
    # Not getattr, which would run the code of a proxy or a lazy object.
    try:
        return object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return None
