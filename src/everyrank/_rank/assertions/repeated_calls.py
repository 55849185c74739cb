"""Calls a function several times from the same starting point, and copies all that each call did."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from everyrank._core.compat import torch_compiler, torch_tensors
from everyrank._core.compat.torch_modes import tree_leaves, tree_map_only
from everyrank._core.model.errors import UsageError
from everyrank._rank.assertions.in_rank import own_calls
from everyrank._rank.assertions.leaves import Leaf, flatten, module_tensors
from everyrank._rank.inspection.tensors import awaited, is_dtensor, tensors_in
from everyrank._rank.worker.world import World


@dataclass(frozen=True)
class Effects:
    output: Any
    unawaited: int
    leaves: dict[str, Leaf]
    """The output, then the arguments and buffers as the call left them, then the gradients."""


class RepeatedCall:
    def __init__(
        self, world: World, args: Sequence[object], kwargs: Mapping[str, object], *, gradients: bool
    ) -> None:
        self._world, self._given, self._gradients = world, (tuple(args), dict(kwargs)), gradients
        self._known: dict[int, tuple[str, torch.Tensor]] = {}
        self._buffers: list[tuple[torch.nn.Module, str, torch.Tensor, torch.Tensor]] = []
        self._modules: dict[torch.nn.Module, str] = {}
        self._met: set[torch.nn.Module] = set()
        self._writes: list[tuple[str, torch.Tensor, int]] = []
        self._old_gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []

    @contextmanager
    def finding_modules(self, fn: object) -> Iterator[None]:
        """A function may reach its modules through a closure or a global, so see which ones it calls."""
        for given in (getattr(fn, "__self__", fn), *tree_leaves(self._given)):
            if isinstance(given, torch.nn.Module):
                self._meet(given)
        with torch.nn.modules.module.register_module_forward_pre_hook(self._meet):
            yield

    def _meet(self, module: torch.nn.Module, *_: object) -> None:
        if module in self._met:
            return
        name = type(module).__name__
        if name in self._modules.values():
            name += f"#{len(self._modules) + 1}"
        self._modules[module] = name
        for path, tensor in module_tensors(module, name):
            self._track(path, tensor)
            if isinstance(tensor, torch.nn.Parameter):
                self._writes.append((path, tensor, torch_tensors.write_count(tensor)))
        for inner in set(module.modules()) - self._met:
            self._met.add(inner)
            for key, buffer in inner.named_buffers(recurse=False):
                self._buffers.append((inner, key, buffer, buffer.detach().clone()))

    def _track(self, path: str, tensor: torch.Tensor) -> None:
        if self._gradients and tensor.requires_grad and tensor.is_leaf and id(tensor) not in self._known:
            self._known[id(tensor)] = path, tensor
            self._old_gradients.append((tensor, tensor.grad))
            tensor.grad = None

    def run(self, fn: Callable[..., Any], *, again: bool = False) -> Effects:
        """Leaves the arguments, the modules and the random generators as it found them.

        `again` keeps the graph behind tensors that `fn` has captured, for the backward pass of a later run.
        """
        storages: dict[int, torch.UntypedStorage] = {}
        copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in copies:
                root = _twin(awaited(tensor), storages).requires_grad_(tensor.requires_grad)
                # Autograd forbids writing to a leaf, and allows it for any other tensor.
                copies[id(tensor)] = root, root if tensor.is_leaf else root.clone()
            return copies[id(tensor)][1]

        args, kwargs = tree_map_only(torch.Tensor, copy, self._given)
        for _, tensor in self._known.values():
            tensor.grad = None
        try:
            with self._same_random_numbers():
                before = torch_compiler.unawaited()
                output = fn(*args, **kwargs)
                outputs = [awaited(tensor) for item in tree_leaves(output) for _, tensor in tensors_in(item)]
                if self._gradients:
                    self._backward(outputs, [root for root, _ in copies.values()], again)
                roots = tree_map_only(torch.Tensor, lambda tensor: copies[id(tensor)][0], self._given)
                with own_calls():
                    leaves = self._observe(output, (args, kwargs), roots)
                return Effects(output, torch_compiler.unawaited() - before, leaves)
        finally:
            with torch.no_grad():
                for module, key, buffer, value in self._buffers:
                    setattr(module, key, buffer.copy_(value))

    def changed_parameter(self) -> str | None:
        """One that a call has written to. Putting it back would not help: an optimizer has state too."""
        return next(
            (path for path, tensor, n in self._writes if torch_tensors.write_count(tensor) != n), None
        )

    def close(self) -> None:
        for tensor, gradient in self._old_gradients:
            tensor.grad = gradient

    @contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        device, state = self._world.device, random.getstate()
        seeded = device.index is not None and hasattr(torch.get_device_module(device), "get_rng_state")
        try:
            with torch.random.fork_rng(
                [device] if seeded else [], device_type=device.type if seeded else "cuda"
            ):
                yield
        finally:
            random.setstate(state)

    def _backward(self, outputs: list[Any], roots: list[torch.Tensor], again: bool) -> None:
        outputs = [tensor for tensor in outputs if tensor.requires_grad]
        if not outputs:
            raise UsageError(
                "gradients=True, but no output requires a gradient. Pass a tensor with requires_grad=True."
            )
        for tensor in _graph_leaves(outputs):
            if not any(tensor is root for root in roots):
                self._track(f"<captured {len(self._known) + 1}>", tensor)
        # Weights of one would hide a gradient that is permuted, or that comes from the wrong rank.
        own, shared = (torch.Generator().manual_seed(seed) for seed in (self._world.rank + 1, 0))
        with own_calls():
            whole = [awaited(tensor.full_tensor()) if is_dtensor(tensor) else tensor for tensor in outputs]
        weights = [
            torch.rand(tensor.shape, generator=shared if is_dtensor(output) else own, device="cpu")
            .add(0.5)
            .to(tensor.device, tensor.dtype)
            for output, tensor in zip(outputs, whole, strict=True)
        ]
        torch.autograd.backward(whole, weights, retain_graph=again)

    def _observe(self, output: object, given: Any, roots: Any) -> dict[str, Leaf]:
        values = {"output": output, **dict(_named(given))}
        for module, name in self._modules.items():
            tensors = module_tensors(module, name)
            values |= {path: tensor for path, tensor in tensors if not isinstance(tensor, torch.nn.Parameter)}
        if self._gradients:
            owners = (*_named(roots), *self._known.values())
            values |= {f"{path}.grad": tensor.grad for path, tensor in owners if tensor.requires_grad}
        leaves = (leaf for path, value in values.items() for leaf in flatten(value, path, whole=True))
        return {leaf.path: leaf.copied() for leaf in leaves}


def _twin(tensor: torch.Tensor, storages: dict[int, torch.UntypedStorage]) -> torch.Tensor:
    """`clone` would make a strided tensor dense and part it from its aliases, which is another program."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return tensor.detach().clone()
    if (key := torch_tensors.storage_key(tensor)) not in storages:
        storages[key] = tensor.untyped_storage().clone()
    twin = (
        tensor.detach()
        .new_empty(0)
        .set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
    )
    twin = twin.conj() if tensor.is_conj() else twin
    if isinstance(tensor, torch.nn.Parameter):
        twin = torch.nn.Parameter(twin, tensor.requires_grad)
    vars(twin).update(vars(tensor))
    return twin


def _named(given: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for kind, values in (("args", enumerate(given[0])), ("kwargs", given[1].items())):
        for key, value in values:
            tensors = [item for item in tree_leaves(value) if isinstance(item, torch.Tensor)]
            for at, tensor in enumerate(tensors):
                yield f"{kind}[{key!r}]" if tensor is value else f"{kind}[{key!r}]<tensor {at}>", tensor


def _graph_leaves(outputs: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    nodes: list[Any] = [tensor.grad_fn for tensor in outputs]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [below for below, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
