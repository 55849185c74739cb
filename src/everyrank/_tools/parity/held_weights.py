"""Names each module and weight as a run in one process would, and reaches them without holding them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from everyrank._core.compat import deepspeed_shards, torch_modules
from everyrank._core.compat.torch_modules import FlatPart
from everyrank._rank.inspection.modules import LiveModules, joined, named_modules, unwrapped
from everyrank._tools.parity.pieces import LOOSE
from everyrank._tools.parity.shards import Shard, flat_shard, shard_of


class Master(NamedTuple):
    """An optimizer's own copy of a parameter, or of a part of it."""

    tensor: torch.Tensor
    at: int
    """Where in the flattened tensor it begins."""
    span: range
    """Which elements of this rank's flattened parameter it has."""

    def part(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().reshape(-1)[self.at : self.at + len(self.span)]


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer, under one of its names."""

    module: str
    part: str
    holder: Callable[[], Any]
    """The module through which it is reached, or for a loose parameter the optimizer."""
    is_buffer: bool = False
    flat: FlatPart | None = None
    pinned: Any = field(default=None, repr=False)
    """The parameter, where its holder cannot be asked for it. It goes when the holder does."""
    paired: Master | None = field(default=None, repr=False)

    @contextmanager
    def ending(self, holder: object) -> Iterator[None]:
        """For a last look as its holder dies, when the collector may have cleared the weak reference."""
        self.holder = lambda: holder
        try:
            yield
        finally:
            self.holder, self.pinned, self.paired = lambda: None, None, None

    def tensor(self) -> Any:
        """Of a parameter, what the model would give an optimizer. None if it is out of reach."""
        if self.pinned is not None or (holder := self.holder()) is None:
            return self.pinned
        if self.flat:
            return torch_modules.flat_view(torch_modules.flat_parameter(holder), self.flat)
        if self.is_buffer:
            return torch_modules.buffers(holder).get(self.part)
        found = torch_modules.parameters(holder).get(self.part)
        # `functional_call` puts other tensors in their place for a while.
        return found if isinstance(found, nn.Parameter) else None

    def values(self) -> Shard | None:
        if (tensor := self.tensor()) is None:
            return None
        if self.flat:
            elements = torch_modules.flat_shard(torch_modules.flat_parameter(self.holder())).detach()
            return flat_shard(elements[self.flat.where], self.flat.shape, self.flat.first)
        partition = deepspeed_shards.partition(tensor)
        return shard_of(tensor) if partition is None else flat_shard(*partition)

    def master(self) -> Master | None:
        if self.paired or (tensor := self.tensor()) is None:
            return self.paired
        declared = deepspeed_shards.master(tensor)
        return declared and Master(*declared)

    def stepped(self) -> Any:
        """The tensor that an optimizer holds."""
        master = self.master()
        return self.tensor() if master is None else master.tensor

    def own_gradient(self) -> Shard | None:
        if self.is_buffer or (tensor := self.tensor()) is None or (gradient := tensor.grad) is None:
            return None
        if not self.flat and deepspeed_shards.partition(tensor) is None:
            return shard_of(gradient)
        if self.flat and torch_modules.is_flat(tensor):
            gradient = gradient.detach()[self.flat.where]
        values, shard = self.values(), shard_of(gradient)
        # Until it is reduced, it has the size of the whole parameter.
        if values is None or shard is None or shard.tensor.numel() != values.tensor.numel():
            return None
        return values._replace(tensor=shard.tensor.reshape(values.tensor.shape))

    def masters_gradient(self) -> Shard | None:
        master = self.master()
        if master is None or (whole := shard_of(master.tensor.grad)) is None or not (values := self.values()):
            return None
        gradient = master.part(whole.tensor)
        if len(gradient) < values.tensor.numel():
            return Shard(gradient, values.placement, master.span)
        return Shard(gradient.view(values.tensor.shape), values.placement)

    def gradient(self) -> Shard | None:
        """As an optimizer gets it."""
        return self.own_gradient() if self.master() is None else self.masters_gradient()


class ModuleNames:
    def __init__(self) -> None:
        self._known: dict[int, tuple[str, Callable[[], Any]]] = {}
        self._taken: set[str] = set()
        self._without_parameters: weakref.WeakSet[type] = weakref.WeakSet()
        self._loose = itertools.count()

    def name_of(self, module: nn.Module) -> str | None:
        name, reference = self._known.get(id(module), (None, None))
        return name if reference is not None and reference() is module else None

    def discover(self, module: nn.Module) -> list[Weight]:
        """Names the whole model that this module is part of."""
        # A search takes milliseconds, and some programs make a new loss module for each call.
        return self._add(
            module if type(module) in self._without_parameters else LiveModules().root_of(module)
        )

    def discover_holders(self, parameters: Collection[int]) -> list[Weight]:
        """For models that have not been called through `nn.Module`."""
        return [weight for root in LiveModules().holding(parameters) for weight in self._add(root)]

    def loose(self, parameter: Any, optimizer: object) -> Weight:
        return Weight(LOOSE, f"parameter{next(self._loose)}", weakref.ref(optimizer), pinned=parameter)

    def _add(self, root: nn.Module) -> list[Weight]:
        weights = self.new_weights(root)
        if has_parameters(root):
            prefix = self.claim(weights, "model", first="")
        else:
            self._without_parameters.add(kind := type(unwrapped(root)))
            prefix = kind.__name__
        for weight in weights:
            weight.module = joined(prefix, weight.module).rstrip(".")
        for name, module in named_modules(root, prefix):
            if self.name_of(module) is None:
                self._known[id(module)] = name, weakref.ref(module)
        return weights

    def claim(self, weights: Collection[Weight], word: str, first: str) -> str:
        """The first prefix with which the names are free. So a rank's stages of a pipeline share one."""
        prefixes = itertools.chain([first], (f"{word}{count}" for count in itertools.count(2)))
        while True:
            prefix = next(prefixes)
            names = {joined(prefix, joined(weight.module, weight.part)) for weight in weights}
            if names.isdisjoint(self._taken):
                self._taken |= names
                return prefix

    def new_weights(self, root: nn.Module) -> list[Weight]:
        """Those of its modules that have no name yet, by their names within it."""
        modules = [(name, module) for name, module in named_modules(root) if self.name_of(module) is None]
        return list(_weights(modules))


def has_parameters(root: nn.Module) -> bool:
    return any(torch_modules.parameters(module) for _, module in named_modules(root))


def _weights(modules: list[tuple[str, nn.Module]]) -> Iterator[Weight]:
    flattened: dict[int, dict[str, tuple[Callable[[], Any], FlatPart]]] = {}
    sharded: dict[int, Any] = {}
    for _, module in modules:
        sharded.update(torch_modules.sharded_parameters(module))
        if (flat := torch_modules.flat_parameter(module)) is not None:
            for owner, part, where in torch_modules.flat_parts(flat):
                flattened.setdefault(id(owner), {})[part] = weakref.ref(module), where
    for name, module in modules:
        own = flattened.get(id(module), {})
        for part, (wrapper, where) in own.items():
            yield Weight(name, part, wrapper, flat=where)
        for part, parameter in torch_modules.parameters(module).items():
            if part not in own and not torch_modules.is_flat(parameter):
                yield Weight(name, part, weakref.ref(module), pinned=sharded.get(id(parameter)))
        for part in torch_modules.buffers(module):
            yield Weight(name, part, weakref.ref(module), is_buffer=True)
