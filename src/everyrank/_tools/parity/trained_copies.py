"""Finds copies of the weights that are never called and change all the same, such as their average."""

from __future__ import annotations

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping

import torch
from torch import nn

from everyrank._core.compat import torch_modules, torch_tensors, torch_training
from everyrank._rank.inspection.modules import LiveModules, joined, live
from everyrank._tools.parity.held_weights import ModuleNames, Weight, has_parameters
from everyrank._tools.parity.noise import norm
from everyrank._tools.parity.pieces import Phase, Piece, Values
from everyrank._tools.parity.shards import Saver, Shard, shard_of
from everyrank._tools.parity.unnoticed import Deaths, LateReads


class TrainedCopies:
    """Only their last values are compared, since a copy may begin as anything and be overwritten."""

    def __init__(self, names: ModuleNames, saver: Saver, deaths: Deaths, late: LateReads) -> None:
        self._names, self._saver, self._deaths, self._late = names, saver, deaths, late
        self._models: list[dict[Weight, Piece]] = []
        """The weights of each, as they were first seen."""
        self._last: dict[Weight, Piece | None] = {}

    def search(self, followed: Mapping[Weight, Collection[Values]], optimizers: Collection[int]) -> None:
        """`followed` has what a copy of each weight may begin as, and `optimizers` the ids that they hold."""
        objects = live(nn.Module, torch.Tensor)
        seen = {id(weight.tensor()) for model in (followed, *self._models) for weight in model}
        for root in filter(has_parameters, LiveModules(objects).roots()):
            new = [weight for weight in self._names.new_weights(root) if id(weight.tensor()) not in seen]
            seen |= {id(weight.tensor()) for weight in new}
            firsts = {weight: piece for weight in new if (piece := self._piece(weight))}
            self._models.append(firsts)
            for weight in firsts:
                self._deaths.on(weight.holder(), functools.partial(self._retire, weight))
        for module in objects:
            if isinstance(module, nn.Module) and torch_modules.is_built(module):
                seen |= torch_modules.sharded_parameters(module).keys()
        tensors = [each for each in objects if isinstance(each, torch.Tensor) and id(each) not in seen]
        self._search_tensors([tensor for tensor in tensors if id(tensor) not in optimizers], followed)

    def _search_tensors(
        self, tensors: Iterable[torch.Tensor], followed: Mapping[Weight, Collection[Values]]
    ) -> None:
        """A list of tensors has no names, so a copy is known by being equal to a weight."""
        weights = [weight for model in (followed, *self._models) for weight in model]
        shards = (own for weight in weights for own in (weight.values(), shard_of(weight.stepped())))
        taken = {torch_tensors.storage_key(own.tensor) for own in shards if own}
        originals = defaultdict(list)
        for weight, candidates in followed.items():
            for values in () if weight.is_buffer else candidates:
                originals[values.shape].append((weight, values))

        @functools.cache
        def by_glimpse(shape: tuple[int, ...]) -> dict[Hashable, list[tuple[Weight, Values]]]:
            """Many weights have one shape, and so have their gradients and the optimizer's state."""
            found = defaultdict(list)
            for weight, values in originals[shape]:
                found[_glimpse(values.load(), values.dtype)].append((weight, values))
            return found

        dtypes = dict.fromkeys(values.dtype for some in originals.values() for _, values in some)
        for tensor in tensors:
            local = torch_training.local_tensor(tensor)
            if local is None or not local.is_floating_point() or torch_tensors.storage_key(local) in taken:
                continue
            if (shape := tuple(local.shape)) not in originals or local.numel() < 2:
                continue
            alike = [pair for dtype in dtypes for pair in by_glimpse(shape).get(_glimpse(local, dtype), ())]
            # Zeros and ones are equal to much else.
            if not alike or (own := local.detach().cpu().double()).min() == own.max():
                continue
            for weight, values in alike:
                if torch.equal(own.to(values.dtype).double(), values.load().double()):
                    self._watch(tensor, weight, values)
                    break

    def _watch(self, tensor: torch.Tensor, weight: Weight, values: Values) -> None:
        copy = Weight(weight.module, weight.part, lambda: None)
        placement = shard.placement if (shard := weight.values()) else None
        self._models.append({copy: Piece(0, Phase.START, copy.module, copy.part, values)})

        def read(last: Shard) -> None:
            placed = Shard(last.tensor, placement)
            self._last[copy] = self._saver.piece(
                0, Phase.START, copy.module, copy.part, placed, is_late=True, may_be_absent=True
            )

        self._late.watch(tensor, "copy", read)

    def forget(self, followed: Collection[Weight]) -> None:
        """For a model that is called after all."""
        taken = {id(weight.holder()) for weight in followed}
        self._models = [model for model in self._models if not any(id(w.holder()) in taken for w in model)]

    def pieces(self, step: int) -> Iterator[Piece]:
        self._late.read_all()
        changed = []
        for model in self._models:
            lasts = {w: last for w in model if (last := self._last.get(w) or self._piece(w))}
            moves = [_moved(model[weight], last) for weight, last in lasts.items() if not weight.is_buffer]
            if any(moves):
                changed.append((-sum(moves), lasts))
        # The order in which they were found is the collector's, and differs from run to run.
        for _, lasts in sorted(changed, key=lambda pair: pair[0]):
            prefix = self._names.claim(lasts, "copy", first="copy")
            for piece in lasts.values():
                yield dataclasses.replace(piece, step=step, module=joined(prefix, piece.module).rstrip("."))

    def _piece(self, weight: Weight) -> Piece | None:
        notes = {"is_buffer": weight.is_buffer, "is_late": True}
        return self._saver.piece(0, Phase.START, weight.module, weight.part, weight.values(), **notes)

    def _retire(self, weight: Weight, holder: object) -> None:
        with weight.ending(holder):
            self._last[weight] = self._piece(weight)


def _glimpse(tensor: torch.Tensor, dtype: torch.dtype) -> Hashable:
    some = tensor.detach().flatten()[:: tensor.numel() // 8 + 1]
    return dtype, *some.to("cpu", dtype).tolist()


def _moved(first: Piece, last: Piece) -> float:
    if first.values == last.values or first.values.shape != last.values.shape:
        return 0.0
    return norm(last.values.load() - first.values.load())
