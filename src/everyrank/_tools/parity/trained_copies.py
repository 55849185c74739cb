"""Finds models that are never called and that change all the same, such as an average of the weights."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator

from everyrank._rank.inspection.modules import LiveModules, joined
from everyrank._tools.parity.held_weights import ModuleNames, Weight, has_parameters
from everyrank._tools.parity.noise import norm
from everyrank._tools.parity.pieces import Phase, Piece
from everyrank._tools.parity.shards import Saver
from everyrank._tools.parity.unnoticed import Deaths


class TrainedCopies:
    """Only their last values are compared, since a copy may begin as anything and be overwritten."""

    def __init__(self, names: ModuleNames, saver: Saver, deaths: Deaths) -> None:
        self._names, self._saver, self._deaths = names, saver, deaths
        self._models: list[dict[Weight, Piece]] = []
        """The weights of each, as they were first seen."""
        self._last: dict[Weight, Piece | None] = {}

    def search(self, followed: Collection[Weight]) -> None:
        seen = {id(weight.tensor()) for model in (followed, *self._models) for weight in model}
        for root in filter(has_parameters, LiveModules().roots()):
            new = [weight for weight in self._names.new_weights(root) if id(weight.tensor()) not in seen]
            seen |= {id(weight.tensor()) for weight in new}
            firsts = {weight: piece for weight in new if (piece := self._piece(weight))}
            self._models.append(firsts)
            for weight in firsts:
                self._deaths.on(weight.holder(), functools.partial(self._retire, weight))

    def forget(self, followed: Collection[Weight]) -> None:
        """For a model that is called after all."""
        taken = {id(weight.holder()) for weight in followed}
        self._models = [model for model in self._models if not any(id(w.holder()) in taken for w in model)]

    def pieces(self, step: int) -> Iterator[Piece]:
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


def _moved(first: Piece, last: Piece) -> float:
    if first.values == last.values or first.values.shape != last.values.shape:
        return 0.0
    return norm(last.values.load() - first.values.load())
