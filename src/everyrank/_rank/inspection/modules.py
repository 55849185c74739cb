"""Names modules and their tensors as the bare model would, whatever wraps it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from everyrank._core.compat import torch_modules, torch_tensors
from everyrank._core.system import inherited_heap

WRAPPER = "<wrapper>"
"""The last word in the name of a wrapper, which may hold tensors of its own."""


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def unwrapped(module: nn.Module) -> nn.Module:
    while (name := torch_modules.wrapped_child(module)) is not None:
        module = torch_modules.children(module)[name]
    return module


def named_modules(
    module: nn.Module, path: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """A module comes once for each name that it has, and before its wrappers."""
    above = (*above, id(module))
    children = {name: c for name, c in torch_modules.children(module).items() if id(c) not in above}
    if (inside := torch_modules.wrapped_child(module)) in children:
        yield from named_modules(children.pop(inside), path, above)
        path = joined(path, WRAPPER)
    yield path, module
    for name, child in children.items():
        yield from named_modules(child, joined(path, name), above)


def named_tensors(module: nn.Module, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Every parameter and buffer. `state_dict()` leaves some out, and its hooks may communicate."""
    for inner_path, inner in named_modules(module, path):
        for name, tensor in (torch_modules.parameters(inner) | torch_modules.buffers(inner)).items():
            yield joined(inner_path, name), tensor


def live(*bases: type) -> list[Any]:
    """This process's objects of these classes."""
    found = inherited_heap.new_objects()
    kinds = {kind for kind in set(map(type, found)) if issubclass(kind, bases)}
    found = [each for each in found if type(each) in kinds]
    return [each for each in found if not issubclass(type(each), torch.Tensor) or torch_tensors.claim(each)]


class LiveModules:
    """All the modules of this process. Neither a module nor a parameter knows what holds it.

    The search takes milliseconds, and the result keeps them alive, so use it and let it go.
    """

    def __init__(self, among: Iterable[object] | None = None) -> None:
        """`among` is a result of `live`, for a caller that has one."""
        found = live(nn.Module) if among is None else among
        self._modules = [
            each for each in found if isinstance(each, nn.Module) and torch_modules.is_built(each)
        ]
        self._parents: dict[int, list[nn.Module]] = defaultdict(list)
        for parent in self._modules:
            for child in torch_modules.children(parent).values():
                self._parents[id(child)].append(parent)

    def roots(self) -> list[nn.Module]:
        """Those that no other holds."""
        return [module for module in self._modules if not self._parents[id(module)]]

    def root_of(self, module: nn.Module) -> nn.Module:
        """The largest model that holds it."""
        above = [module]
        for found in above:
            above += [parent for parent in self._parents[id(found)] if all(parent is not a for a in above)]
        return max(above, key=lambda root: sum(1 for _ in named_modules(root)))

    def holding(self, parameters: Collection[int]) -> list[nn.Module]:
        """The largest models that hold the parameters with these ids, in the order of the ids."""
        owners = {
            id(own): module for module in self._modules for own in torch_modules.parameters(module).values()
        }
        roots: dict[int, nn.Module] = {}
        for key in parameters:
            if key in owners:
                root = self.root_of(owners.pop(key))
                roots[id(root)] = root
                for _, tensor in named_tensors(root):
                    owners.pop(id(tensor), None)
        return list(roots.values())
