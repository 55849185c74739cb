"""Follows each trained tensor to the end of its training, and then takes a digest of all its elements.

It holds them weakly, so the end may be the death of their module or their optimizer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import TensorWeakRef, WeakIdKeyDictionary

from everyrank._core.compat import torch_modules, torch_training
from everyrank._rank.inspection.modules import named_tensors
from everyrank._rank.tap.training import digests, parameter_names, user_lines
from everyrank._rank.tap.training.ddp_log import DdpLog
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rules.advice.observations import End, Parameter, Place, Updates

_MOST = 100_000

_optimizers: Any = WeakIdKeyDictionary()
"""A pooled rank may have made one in an earlier test."""


def made(optimizer: Optimizer) -> None:
    _optimizers[optimizer] = None
    user_lines.note(optimizer, "made")


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return list(vars(optimizer).get("param_groups", ()))


def tensors_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [tensor for group in groups_of(optimizer) for tensor in group["params"]]


@dataclass(slots=True)
class Stepping:
    """What the weights of one optimizer share."""

    updates: Updates


@dataclass(eq=False, slots=True)
class Weight:
    parameter: Parameter
    reference: TensorWeakRef | None
    in_a_module: bool
    began_infinite: bool
    """As a mask may, which is then no mistake."""
    stepping: Stepping | None = None
    model: Any = None
    digests: tuple[int, ...] = ()
    digested_at: tuple[int, int] | None = None
    settled_at: tuple[int, int] | None = None
    loaded: Place = None
    loaded_at: int | None = None
    """How many calls the rank had made, if that was since the latest training."""

    def tensor(self) -> torch.Tensor | None:
        return None if self.reference is None else self.reference()


class WeightLog(Log):
    subject = "replicas"

    def __init__(self, observer: Observer, wrappers: DdpLog) -> None:
        super().__init__(observer)
        self._wrappers = wrappers
        self._weights: dict[int, Weight] = {}
        self._owned: dict[int, dict[int, Weight]] = {}
        """By the ids of the owner and the tensor. The collector clears weak references before `__del__`."""
        self._ownerless: set[int] = set()
        self._flat_replicas: dict[int, tuple[TensorWeakRef, tuple[int, ...]]] = {}
        self._counts: Counter[Hashable] = Counter()
        self._room = _MOST
        self._unsent: set[Weight] = set()
        self.on_end: Callable[[Weight, torch.Tensor], object] = lambda *_: None

    def of(self, tensor: torch.Tensor) -> Weight | None:
        weight = self._weights.get(id(tensor))
        return weight if weight and weight.reference and weight.reference.ref() is tensor else None

    def live(self) -> Iterator[tuple[Weight, torch.Tensor]]:
        for key, weight in list(self._weights.items()):
            if (tensor := weight.tensor()) is not None:
                yield weight, tensor
            elif weight.reference is not None:
                self._weights.pop(key, None)

    def follow_optimizer(self, optimizer: Optimizer, stepping: Stepping | None = None) -> None:
        tensors = tensors_of(optimizer)
        self._follow(tensors, nameless=True)
        followed = {id(tensor): weight for tensor in tensors if (weight := self.of(tensor))}
        self._owned.setdefault(id(optimizer), {}).update(followed)
        for weight in followed.values() if stepping else ():
            weight.stepping = stepping

    def follow_wrapper(self, parameters: list[torch.Tensor]) -> None:
        """At once, since another rank may train them while this one never does."""
        self._follow(parameters, nameless=False)

    def follow_first_fsdp(self, root: nn.Module) -> None:
        """Its parameters do not tell which ranks hold the same shard."""
        found = list(torch_training.first_fsdp_replicas(root))
        self._flat_replicas |= {id(tensor): (TensorWeakRef(tensor), ranks) for tensor, ranks in found}
        self._follow_optimizers([tensor for tensor, _ in found])

    def _follow_optimizers(self, tensors: list[torch.Tensor]) -> None:
        """With all their parameters, since this rank may never step them."""
        new = {id(tensor) for tensor in tensors if self.of(tensor) is None}
        for optimizer in list(_optimizers) if new else ():
            if not new.isdisjoint(map(id, tensors_of(optimizer))):
                self.follow_optimizer(optimizer)

    def follow_leaves(self, leaves: list[torch.Tensor]) -> None:
        self._follow_optimizers(leaves)
        # Any other leaf may be an input, and nothing would tell of its death.
        others = [
            leaf for leaf in leaves if isinstance(leaf, nn.Parameter) and id(leaf) not in self._ownerless
        ]
        self._follow(others, nameless=False)

    def expect_a_model(self) -> None:
        self._ownerless.clear()

    def _follow(self, tensors: Iterable[torch.Tensor], *, nameless: bool) -> None:
        wanted = {id(tensor): tensor for tensor in tensors if self.of(tensor) is None}
        if not wanted:
            return
        if self._room <= 0:
            self.missed("there were so many parameters that the later ones were not followed")
            return
        found = parameter_names.find(
            wanted, len(set(map(id, tensors))), self.observer.recorder.rank, self._wrappers
        )
        for place, key in enumerate(wanted):
            if nameless:
                found.setdefault(key, parameter_names.Named(f"parameter {place} of the optimizer"))
            elif key not in found or found[key].module is None:
                found.pop(key, None)
                self._ownerless.add(key)
        for key, named in found.items():
            self._add(wanted[key], named)

    def _add(self, tensor: torch.Tensor, named: parameter_names.Named) -> None:
        shard, replicas = torch_training.layout_of(tensor, self.observer.recorder.rank)
        if (flat := self._flat_replicas.pop(id(tensor), None)) and flat[0]() is tensor:
            shard = replicas = flat[1]
        replicas, shape, module = replicas or named.replicas, tuple(tensor.shape), named.module
        kind = named.variable, named.name, shape, shard, replicas
        if replicas and len(replicas) > 1 and torch_training.is_opaque(tensor):
            self.missed(
                f"weights of the class {type(tensor).__name__} cannot be read, so they were not compared"
            )
        self._counts[kind] += 1
        self._room -= 1
        parameter = Parameter(
            (kind, self._counts[kind]),
            named.name,
            shape,
            shard,
            replicas,
            first=None if replicas else digests.of_whole(tensor),
            constant=not replicas and digests.is_constant(tensor),
            made=None if module is None else user_lines.of(module).get("made"),
            wrapped=named.wrapped,
            loose=module is None,
        )
        # FSDP may leave a gathered parameter in the module, and a subclass may have its own `__del__`.
        dies_with_it = module is not None and shard is None and type(module).__del__ is nn.Module.__del__  # type: ignore[attr-defined]
        weight = self._weights[id(tensor)] = Weight(
            parameter, TensorWeakRef(tensor), dies_with_it, digests.is_a_mask(tensor)
        )
        if dies_with_it:
            self._owned.setdefault(id(module), {})[id(tensor)] = weight
        self.observer.emit(parameter)

    def dying(self, owner: nn.Module | Optimizer) -> None:
        if (owned := self._owned.pop(id(owner), None)) is None:
            return
        is_module = isinstance(owner, nn.Module)
        for tensor in torch_modules.parameters(owner).values() if is_module else tensors_of(owner):  # type: ignore[arg-type]
            # Weights may still be averaged after their optimizer has gone.
            if (weight := owned.get(id(tensor))) and (is_module or not weight.in_a_module):
                weight.in_a_module = False
                self._end(weight, tensor)

    def rewriting(self, module: nn.Module) -> list[Weight]:
        """One rank may load or convert weights once training is over, so those from before count too."""
        if not self._weights or not torch_modules.is_built(module):
            return []
        found = {weight: tensor for _, tensor in named_tensors(module) if (weight := self.of(tensor))}
        for weight, tensor in found.items():
            if weight.digested_at != self._now():
                self._digest(weight, tensor)
        return list(found)

    def loading(self, module: nn.Module) -> None:
        place = user_lines.here()
        for weight in self.rewriting(module):
            weight.loaded, weight.loaded_at = place, self.observer.calls.count

    def settle(self) -> None:
        for weight, tensor in self.live():
            self._end(weight, tensor)
            weight.settled_at = self._now()
        for weight in list(self._unsent):
            self._send(weight)

    def _now(self) -> tuple[int, int]:
        return self.observer.progress.passes, self.observer.progress.updates

    def _end(self, weight: Weight, tensor: torch.Tensor) -> None:
        if weight.settled_at != self._now():
            self.on_end(weight, tensor)
            self._digest(weight, tensor)
            self._send(weight)

    def _digest(self, weight: Weight, tensor: torch.Tensor) -> None:
        now, parameter = self._now(), weight.parameter
        alone = parameter.replicas is not None and len(parameter.replicas) < 2
        if alone or weight.settled_at == now or (digest := digests.of_whole(tensor)) is None:
            return
        if weight.digested_at != now:
            weight.digests, weight.loaded_at = (), None
        # Ranks that go on to pool their results are meant to have used the same weights.
        elif weight.loaded_at is not None and self.observer.calls.pooled_at > weight.loaded_at:
            weight.digests = ()
        weight.digests = (*weight.digests[:1], digest)
        weight.digested_at = now
        self._unsent.add(weight)

    def _send(self, weight: Weight) -> None:
        # A digest from before the latest training says nothing about the end.
        if weight in self._unsent and weight.digested_at == self._now():
            updates = weight.stepping.updates if weight.stepping else Updates()
            self.observer.emit(End(weight.parameter.key, weight.digests, updates, weight.loaded))
        self._unsent.discard(weight)

    def release(self, *tensors: torch.Tensor) -> None:
        """torch refuses to swap a tensor that has a weak reference."""
        for weight in filter(None, map(self.of, tensors)):
            weight.reference = None

    def hold_again(self, _: None, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            if (weight := self._weights.get(id(tensor))) and weight.reference is None:
                weight.reference = TensorWeakRef(tensor)

    def stop(self) -> None:
        for weight in self._weights.values():
            weight.reference = None
        self._weights.clear()
        self._owned.clear()
        self._flat_replicas.clear()
