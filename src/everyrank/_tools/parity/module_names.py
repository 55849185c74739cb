"""Names each module and weight as a run in one process would, whatever wraps it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from everyrank._core.compat import torch_modules
from everyrank._core.compat.torch_modules import ShardPlacement
from everyrank._rank.inspection.modules import LiveModules, named_modules, unwrapped
from everyrank._tools.parity.pieces import LOOSE


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter or a buffer, under one of its names."""

    module: str
    part: str
    owner: nn.Module | None
    parameter: Any = None
    """What an optimizer would hold. None for a buffer, which its module may replace."""
    flat: tuple[Any, slice, ShardPlacement] | None = None

    def tensor(self) -> torch.Tensor | None:
        if self.flat:
            return torch_modules.flat_shard(self.flat[0])[self.flat[1]]
        found = getattr(self.owner, self.part, None) if self.parameter is None else self.parameter
        return found if isinstance(found, torch.Tensor) else None

    def gradient(self) -> torch.Tensor | None:
        found: torch.Tensor | None = self.parameter.grad
        if found is not None and self.flat and self.parameter is self.flat[0]:
            return found[self.flat[1]]
        return found


class ModuleNames:
    def __init__(self) -> None:
        self.known: dict[int, tuple[str, nn.Module]] = {}
        """By a module's id: its name, and itself without wrappers."""
        self.weights: dict[tuple[str, str], Weight] = {}
        self._roots: list[nn.Module] = []
        self._loose: set[type] = set()

    def discover(self, module: nn.Module) -> None:
        """Names the whole model that this module is part of."""
        # A search takes milliseconds, and some programs make a new loss module for each call.
        self._add(module if type(module) in self._loose else LiveModules().root_of(module))

    def discover_parameters(self, parameters: list[Any]) -> list[Any]:
        """For a model that has not been called through `nn.Module`. Returns those that no module has."""
        if unknown := self._unknown(parameters):
            for root in LiveModules().holding(unknown):
                self._add(root)
        return list(self._unknown(parameters).values())

    def add_loose(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            part = f"parameter{sum(module == LOOSE for module, _ in self.weights)}"
            self.weights[LOOSE, part] = Weight(LOOSE, part, None, parameter)

    def _unknown(self, parameters: list[Any]) -> dict[int, Any]:
        held = {id(weight.parameter) for weight in self.weights.values()}
        return {id(parameter): parameter for parameter in parameters if id(parameter) not in held}

    def _add(self, root: nn.Module) -> None:
        self._roots.append(root)
        kind = type(unwrapped(root))
        if next(root.parameters(), None) is None:
            self._loose.add(kind)
            prefix = kind.__name__
        else:
            # The stages of a pipeline on one rank share their names, as the parts of one model.
            prefix, count = "", 1
            while any((w.module, w.part) in self.weights for w in self._weights(root, prefix)):
                count += 1
                prefix = f"model{count}"
        self.weights.update({(w.module, w.part): w for w in self._weights(root, prefix)})
        for name, module in named_modules(root, prefix):
            self.known.setdefault(id(module), self.known.get(id(unwrapped(module)), (name, module)))

    def _weights(self, root: nn.Module, prefix: str) -> Iterator[Weight]:
        modules = [(name, m) for name, m in named_modules(root, prefix) if id(m) not in self.known]
        names = {id(module): name for name, module in reversed(modules)}
        flattened = {id(shard[3]) for _, module in modules for shard in torch_modules.flat_shards(module)}
        for name, module in modules:
            for owner, part, flat, view, where, placement in torch_modules.flat_shards(module):
                yield Weight(names[id(owner)], part, owner, view, (flat, where, placement))
            for part, parameter in torch_modules.parameters(module).items():
                if id(parameter) not in flattened and not torch_modules.is_flat(parameter):
                    yield Weight(name, part, module, parameter)
            for part in torch_modules.buffers(module):
                yield Weight(name, part, module)
