"""Finds the state of a rank's training, and names it alike in every run."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Sampler
from torch.utils.weak import WeakIdKeyDictionary

from everyrank._core.compat import torch_modules, torch_training
from everyrank._core.system import frames, inherited_heap
from everyrank._rank.inspection.modules import joined, named_modules, named_tensors, unwrapped
from everyrank._rank.inspection.tensors import attribute, tensors_in
from everyrank._tools.parity.shards import shard_of
from everyrank._tools.resume import readings
from everyrank._tools.resume.trace import Key, Kind, Origin

SLOW_SCHEDULERS = {
    lr_scheduler.StepLR: ("last_epoch",),
    lr_scheduler.MultiStepLR: ("last_epoch",),
    lr_scheduler.ReduceLROnPlateau: ("best", "num_bad_epochs", "cooldown_counter"),
}
"""What these have lost may not show in the learning rate for many steps."""
_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")
_DEEPEST = 3
_SMALL = 2**16

Found = Iterator[tuple[Key, object]]


class Models:
    """Every module that is alive. A search of the heap would give them in no fixed order."""

    def __init__(self, tell: Callable[[Origin], None]) -> None:
        self._tell = tell
        self._new: Any = WeakIdKeyDictionary()
        """The line at which each was made, until it has a name."""
        self._roots: Any = WeakIdKeyDictionary()
        """The prefix of each."""
        self._schedulers: list[weakref.ref[Any]] = []

    def made(self, module: nn.Module) -> None:
        self._new[module] = frames.user_line()

    def scheduler_made(self, scheduler: object) -> None:
        self._schedulers.append(weakref.ref(scheduler))

    def name_new(self, called: nn.Module | None) -> None:
        """The model that is called first has the plain names, as in a comparison for parity."""
        if called is not None and not self._roots:
            self._new.setdefault(called, "")
        if len(self._new_roots()) + len(self._roots) > 1 and self._new_roots():
            # A discarded model is gone in some runs and not in others.
            inherited_heap.collect_new()
        roots = self._new_roots()
        roots.sort(key=lambda root: all(inner is not called for _, inner in named_modules(root)))
        for root in roots:
            taken = {name for _, name, _, _ in self._tensors()}
            prefixes = itertools.chain([""], (f"model{count}" for count in itertools.count(2)))
            prefix = next(p for p in prefixes if taken.isdisjoint(dict(named_tensors(root, p))))
            self._roots[root] = prefix
            if prefix:
                line = self._new.get(unwrapped(root))
                kind = type(unwrapped(root)).__name__
                self._tell(Origin(prefix, f"the {kind} made at {line}" if line else f"a {kind}"))
        self._new.clear()

    def _new_roots(self) -> list[nn.Module]:
        new = [module for module in self._new if torch_modules.is_built(module)]
        if not new:
            return []
        parents = [*new, *(inner for root in self._roots for _, inner in named_modules(root))]
        held = {id(child) for parent in parents for child in torch_modules.children(parent).values()}
        return [module for module in new if id(module) not in held and has_tensors(module)]

    def _tensors(self) -> Iterator[tuple[Kind, str, torch.Tensor, nn.Module]]:
        seen = set()
        for root, prefix in list(self._roots.items()):
            for path, module in named_modules(root, prefix):
                caches = torch_modules.unsaved_buffers(module)
                for name, tensor in (
                    torch_modules.parameters(module) | torch_modules.buffers(module)
                ).items():
                    if id(tensor) not in seen:
                        seen.add(id(tensor))
                        is_weight = name in torch_modules.parameters(module)
                        kind = Kind.WEIGHT if is_weight else Kind.CACHE if name in caches else Kind.BUFFER
                        yield kind, joined(path, name), tensor, root

    def buffers(self) -> Found:
        """Apart from those that DDP is about to overwrite with another rank's."""
        overwritten = {
            id(tensor)
            for root in self._roots
            for _, ddp in named_modules(root)
            if isinstance(ddp, DistributedDataParallel)
            and ddp.will_sync_module_buffers()
            and dist.get_rank(ddp.process_group)
            for tensor in ddp.modules_buffers
        }
        for kind, name, tensor, root in self._tensors():
            if kind is not Kind.WEIGHT and id(tensor) not in overwritten:
                yield Key(Kind.COPY if kind is Kind.BUFFER and self._roots[root] else kind, name), tensor

    def weights(self, *, plain_only: bool = False) -> dict[str, torch.Tensor]:
        return {
            name: tensor
            for kind, name, tensor, root in self._tensors()
            if kind is Kind.WEIGHT and not (plain_only and self._roots[root])
        }

    def modes(self) -> Found:
        for root in (root for root, prefix in self._roots.items() if not prefix):
            for path, module in named_modules(root):
                yield Key(Kind.MODE, joined(path, "training")), module.training

    def schedulers(self) -> Found:
        alive = [scheduler for reference in self._schedulers if (scheduler := reference()) is not None]
        for kind, names in SLOW_SCHEDULERS.items():
            for at, scheduler in enumerate(one for one in alive if isinstance(one, kind)):
                for name in names:
                    key = Key(Kind.SCHEDULER, f"{numbered(kind.__name__, at)}.{name}")
                    yield key, attribute(scheduler, name)


def has_tensors(module: nn.Module) -> bool:
    return next(named_tensors(module), None) is not None


def numbered(word: str, at: int) -> str:
    return f"{word}{at + 1}" if at else word


def held_by(optimizer: Any, title: str, names: dict[int, str]) -> dict[str, torch.Tensor]:
    """A tensor that no module has, such as a master copy, goes by its place."""
    held = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return {names.get(id(tensor), f"{title}.parameter{at}"): tensor for at, tensor in enumerate(held)}


def optimizer_state(optimizer: Any, title: str, held: dict[str, torch.Tensor]) -> Found:
    for at, group in enumerate(optimizer.param_groups):
        for name, value in group.items():
            if name not in ("params", "initial_lr") and not isinstance(value, bool):
                kind = Kind.SCHEDULE if name in _SCHEDULED else Kind.OPTIMIZER
                path = f"{title}.{numbered('group', at)}.{name}" if at else f"{title}.{name}"
                yield from ((Key(kind, leaf), one) for leaf, one in _leaves(value, path))
    for name, tensor in held.items():
        for part, value in (optimizer.state.get(tensor) or {}).items():
            yield from ((Key(Kind.OPTIMIZER, leaf), one) for leaf, one in _leaves(value, f"{name}.{part}"))


def _leaves(value: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, tuple | list):
        for at, item in enumerate(value):
            yield from _leaves(item, f"{path}.{at}")
    elif isinstance(value, int | float):
        yield path, value
    else:
        yield from tensors_in(value, path)


def variables() -> Iterator[tuple[str, object]]:
    """Of the user's functions that are running, and the attributes of the user's objects among them."""
    seen: set[int] = set()
    for frame in reversed(list(frames.user_frames(sys._getframe()))):
        for name, value in (frame.f_globals | torch_training.locals_of(frame)).items():
            yield from _with_attributes(name, value, seen, _DEEPEST)


def _with_attributes(name: str, value: object, seen: set[int], depth: int) -> Iterator[tuple[str, object]]:
    if id(value) in seen and type(value) not in (int, float):
        return
    seen.add(id(value))
    yield name, value
    kind = type(value)
    code = getattr(kind.__init__, "__code__", None)
    is_users = code is not None and frames.kinds[code.co_filename] == frames.USER
    if depth and (is_users or issubclass(kind, DataLoader | Sampler)):
        for part, inner in list((attribute(value, "__dict__") or {}).items()):
            if not part.startswith("_") or not issubclass(kind, nn.Module):
                yield from _with_attributes(f"{name}.{part}", inner, seen, depth - 1)


def own_generators(found: list[tuple[str, object]]) -> Iterator[tuple[str, Callable[[], object]]]:
    for name, value in found:
        if (get_state := readings.state_getter(value)) is not None:
            yield name, get_state


def small_values(found: list[tuple[str, object]]) -> Iterator[tuple[str, object]]:
    for name, value in found:
        is_small = type(value) is torch.Tensor and value.numel() <= _SMALL and not value.requires_grad
        if is_small or type(value) is float or (type(value) is int and value.bit_length() <= 64):
            yield name, value


def loose_copies(found: list[tuple[str, object]], weights: dict[str, torch.Tensor]) -> Found:
    """The tensors of each list or dict that has one for every weight, as an average kept by hand does.

    Also each vector that is as long as all weights together.
    """
    trained = [weight for weight in weights.values() if weight.requires_grad]
    built = [weight for weight in trained if not nn.parameter.is_lazy(weight)]
    shapes, flat = {tuple(weight.shape) for weight in built}, (sum(weight.numel() for weight in built),)
    for name, value in found:
        if type(value) is torch.Tensor and value.shape == flat and flat not in shapes:
            yield Key(Kind.LOOSE_COPY, name), value
        if not shapes or not issubclass(type(value), list | dict):
            continue
        items: Any = value
        first = next(iter(dict.values(items)) if isinstance(items, dict) else list.__iter__(items), None)
        if issubclass(type(first), torch.Tensor) and len(trained) <= len(items) <= 4 * len(weights):
            tensors = dict(tensors_in(value, name))
            is_copy = _addresses(tensors).isdisjoint(_addresses(weights))
            if is_copy and shapes <= {tuple(tensor.shape) for tensor in tensors.values()}:
                yield from ((Key(Kind.LOOSE_COPY, path), tensor) for path, tensor in tensors.items())


def _addresses(tensors: dict[str, torch.Tensor]) -> set[int]:
    return {shard.tensor.data_ptr() for shard in map(shard_of, tensors.values()) if shard is not None} - {0}
