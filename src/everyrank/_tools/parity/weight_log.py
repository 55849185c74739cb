"""Captures a rank's weights: their start, and each step's gradients and result."""

from __future__ import annotations

import dataclasses
import functools
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from everyrank._tools.parity.held_weights import ModuleNames, Weight
from everyrank._tools.parity.master_copies import pair_masters
from everyrank._tools.parity.pieces import Capture, Perturbation, Phase, Piece, Values
from everyrank._tools.parity.rescalings import Rescalings
from everyrank._tools.parity.shards import Saver, Shard
from everyrank._tools.parity.trained_copies import TrainedCopies
from everyrank._tools.parity.unnoticed import Deaths, Guard, LateReads


class WeightLog:
    def __init__(self, capture: Capture, saver: Saver, guard: Guard, perturbation: Perturbation) -> None:
        self._capture, self._saver, self._guard, self._perturbation = capture, saver, guard, perturbation
        self.names, self.deaths = ModuleNames(), Deaths(guard)
        self._copies = TrainedCopies(self.names, saver, self.deaths, LateReads(guard))
        self._unstepped = LateReads(guard)
        """The gradients of a program in which no optimizer has been seen to step."""
        self.rescalings = Rescalings(guard, self._waiting, self._unstepped.read)
        self.step_ended = False
        self._unread: list[Weight] = []
        """Named, but as yet without values."""
        self._latest: dict[Weight, Piece] = {}
        self._starts: dict[Weight, Values] = {}
        self._adopted: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
        """For each optimizer, the ids of what it holds."""
        self._perturbed: set[int] = set()
        self._searched = -1
        self._has_stepped = False
        # This step's:
        self._gradients: dict[Weight, list[Piece]] = {}
        self._terms: dict[Weight, Shard] = {}
        self._unstepped_terms: dict[Weight, Shard] = {}
        self._stepped_values: dict[Weight, Shard | None] = {}
        self._reductions: dict[Weight, str] = {}

    def follow(self, weights: list[Weight]) -> None:
        """Also reads those named earlier that have got their values since."""
        if weights:
            self._copies.forget(weights)
        for weight in weights:
            self.deaths.on(weight.holder(), functools.partial(self._retire, weight))
        self._unread += weights
        late = self._capture.ran_backward or self._has_stepped
        new = {w: p for w in self._unread if (p := self._save(Phase.START, w, w.values(), is_late=late))}
        self._unread = [w for w in self._unread if w not in new and w.holder() is not None]
        self._latest |= new
        self._starts |= {weight: piece.values for weight, piece in new.items()}
        self._capture.pieces += new.values()
        if self._perturbation.size:
            for weight in new:
                self._perturb(weight)
            # A second start, from which this run's updates are measured.
            for weight in new:
                self._latest[weight] = self._save(Phase.START, weight, weight.values()) or new[weight]
                self._capture.pieces.append(self._latest[weight])

    def adopt(self, optimizers: Iterable[Any]) -> None:
        """Finds out what the optimizers' tensors are."""
        for optimizer in optimizers:
            known = self._adopted.setdefault(optimizer, set())
            if new := {id(tensor): tensor for tensor in _held_by(optimizer) if id(tensor) not in known}:
                known.update(new)
                if self._unknown(new):
                    self.follow(self.names.discover_holders(self._unknown(new)))
                if loose := self._unknown(new):
                    self._pair(list(loose.values()), optimizer)
                    self.follow([self.names.loose(own, optimizer) for own in self._unknown(new).values()])
        self.follow([])

    def after_backward(self) -> None:
        self.rescalings.after_backward()
        if not self._has_stepped:
            for weight in self._waiting():
                if weight.flat is None and (tensor := weight.tensor()) is not None:
                    self._watch_unstepped(weight, tensor)
        self._search_for_copies()

    def weights_of(self, tensors: Iterable[object]) -> list[Weight | None]:
        known = {id(weight.tensor()): weight for weight in reversed(self._waiting())}
        return [known.get(id(tensor)) for tensor in tensors]

    def add_term(self, weight: Weight, gradient: Shard) -> None:
        _add(self._terms, weight, gradient)

    def stepped_by(self, optimizer: Any) -> list[Weight]:
        self.adopt([optimizer])
        held = {id(own) for own in _held_by(optimizer) if own.requires_grad or own.grad is not None}
        return [weight for weight in list(self._latest) if id(weight.stepped()) in held]

    def has_stepped(self, weights: Iterable[Weight]) -> bool:
        return not self._gradients.keys().isdisjoint(weights)

    def before_step(self, weights: list[Weight]) -> None:
        self._has_stepped = True
        self._unstepped.forget_all()
        self._unstepped_terms.clear()
        self._search_for_copies()
        fresh = [weight for weight in weights if weight not in self._gradients]
        # An optimizer may step an inner one, and the gradient that the inner one gets counts.
        for weight in weights:
            self._save_gradient(weight)
        if factor := self._perturbation.clipping.get(self._capture.steps):
            gradients = {g.tensor.data_ptr(): g.tensor for w in fresh if (g := w.gradient())}
            for gradient in gradients.values():
                gradient.data.mul_(factor)

    def after_step(self, weights: list[Weight], reduced_by: str) -> None:
        for weight in weights:
            # For a program that calls its model only with other tensors in the parameters' place.
            self._stepped_values[weight] = weight.values()
            if reduced_by:
                self._reductions[weight] = reduced_by

    def end_step(self) -> None:
        """As late as can be, since a sharded optimizer's weights reach the other ranks after its step."""
        pieces = self._capture.pieces
        for weight, own in list(self._gradients.items()):
            pieces += [dataclasses.replace(p, reduced_by=self._reductions.get(weight, "")) for p in own]
        pieces += filter(None, [self._save(Phase.TERM, *pair) for pair in list(self._terms.items())])
        for weight in list(self._latest):
            self._save_update(weight)
        self._capture.steps += self.step_ended
        self.step_ended = False
        for of_this_step in (self._gradients, self._terms, self._stepped_values, self._reductions):
            of_this_step.clear()
        self.rescalings.end_step()

    def notice_step_by_hand(self) -> None:
        """Where the program has no optimizer, a step is a change of the weights after a backward pass."""
        if self._has_stepped:
            return
        now = {weight: self._save(Phase.UPDATE, weight, weight.values()) for weight in self._waiting()}
        if changed := [w for w, piece in now.items() if piece and piece.values != self._latest[w].values]:
            self._unstepped.read_all()
            for weight in changed:
                self._save_last_gradient(weight)
            terms = {w: term for w, term in self._unstepped_terms.items() if w in changed}
            self._terms = ({} if self._gradients else terms) | self._terms
            self._unstepped_terms.clear()
            self.step_ended = True

    def finish(self) -> None:
        self._unstepped.read_all()
        for weight in () if self.step_ended else list(self._latest):
            self._save_last_gradient(weight)
        if not self._gradients:
            self._terms = self._unstepped_terms | self._terms
        self.end_step()
        self._capture.pieces += self._copies.pieces(self._capture.steps)

    def _waiting(self) -> list[Weight]:
        return [
            weight for weight in list(self._latest) if not (weight.is_buffer or weight in self._gradients)
        ]

    def _unknown(self, tensors: dict[int, Any]) -> dict[int, Any]:
        weights = [*self._latest, *self._unread]
        known = {id(own) for weight in weights for own in (weight.tensor(), weight.stepped())}
        return {key: tensor for key, tensor in tensors.items() if key not in known}

    def _pair(self, copies: list[Any], optimizer: Any) -> None:
        held = set().union(*self._adopted.values())
        weights = [w for w in self._waiting() if type(w.tensor()) is nn.Parameter and w.master() is None]
        free = {w.tensor(): self._starts[w] for w in weights if id(w.tensor()) not in held}
        trained = {parameter: start for parameter, start in free.items() if parameter.requires_grad}
        masters = pair_masters(copies, trained, self._saver.folder)
        for weight in weights:
            if master := masters.get(id(weight.tensor())):
                weight.paired = master
                self.deaths.on(optimizer, functools.partial(_unpair, weight))
                self._perturb_master(weight)

    def _search_for_copies(self) -> None:
        """In the first steps, and then ever more rarely, since a search reads all the process's objects."""
        step = self._capture.steps
        if step != self._searched and step.bit_count() <= 1:
            self._searched = step
            values = {w: {self._starts[w], piece.values} for w, piece in list(self._latest.items())}
            self._copies.search(
                values | {w: set() for w in self._unread}, set().union(*self._adopted.values())
            )

    def _retire(self, weight: Weight, holder: object) -> None:
        with weight.ending(holder):
            if weight in self._latest:
                self._save_last_gradient(weight)
                self._save_update(weight)
                del self._latest[weight]
                tensor = weight.tensor()
                if (
                    not self._capture.ran_backward
                    and isinstance(tensor, nn.Parameter)
                    and tensor.requires_grad
                ):
                    # A graph may outlive its model, and holds the parameters.
                    watch = self._guard(functools.partial(self._watch_unstepped, weight))
                    tensor.register_post_accumulate_grad_hook(watch)
        self._stepped_values.pop(weight, None)

    def _watch_unstepped(self, weight: Weight, parameter: torch.Tensor) -> None:
        self._unstepped.watch(parameter.grad, weight, functools.partial(_add, self._unstepped_terms, weight))

    def _save_last_gradient(self, weight: Weight) -> None:
        """Without an optimizer of torch's, what is left in `.grad` is the program's result."""
        if not self._has_stepped and weight.own_gradient() is not None and not weight.paired:
            self._save_gradient(weight)
            if not any(piece.values.load().any() for piece in self._gradients.get(weight, ())):
                self._gradients.pop(weight, None)

    def _save_gradient(self, weight: Weight) -> None:
        latest, gradient = self._latest[weight], weight.gradient()
        if gradient is None:
            absent = dataclasses.replace(latest.values, path="")
            if 0 not in absent.shape:
                piece = Piece(self._capture.steps, Phase.GRADIENT, weight.module, weight.part, absent)
                self._gradients[weight] = [piece]
            return
        pieces = [self._save(Phase.GRADIENT, weight, gradient)]
        for shard, rescaling in self.rescalings.before(weight, gradient):
            pieces.append(self._save(Phase.RESCALED, weight, shard, rescaling=rescaling))
        self._gradients[weight] = list(filter(None, pieces))

    def _save_update(self, weight: Weight) -> None:
        piece = self._save(Phase.UPDATE, weight, weight.values() or self._stepped_values.get(weight))
        if piece and weight in self._latest and piece.values != self._latest[weight].values:
            self._latest[weight] = piece
            self._capture.pieces.append(piece)

    def _save(self, phase: Phase, weight: Weight, shard: Shard | None, **notes: Any) -> Piece | None:
        step, names = self._capture.steps, (weight.module, weight.part)
        return self._saver.piece(step, phase, *names, shard, is_buffer=weight.is_buffer, **notes)

    def _perturb(self, weight: Weight) -> None:
        if weight.is_buffer or (values := weight.values()) is None:
            return
        tensor = values.tensor.data
        if tensor.numel() and tensor.is_floating_point() and tensor.data_ptr() not in self._perturbed:
            self._perturbed.add(tensor.data_ptr())
            generator = torch.Generator().manual_seed(zlib.crc32(f"{weight.module}.{weight.part}".encode()))
            factor = torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu")
            tensor.copy_(tensor + tensor * factor.mul_(self._perturbation.size).to(tensor.device))
            self._perturb_master(weight)

    def _perturb_master(self, weight: Weight) -> None:
        if self._perturbation.size and (master := weight.master()) and (values := weight.values()):
            master.part(master.tensor.data).copy_(
                values.tensor.flatten()[master.span.start : master.span.stop]
            )


def _held_by(optimizer: Any) -> list[Any]:
    return [tensor for group in vars(optimizer).get("param_groups", ()) for tensor in group["params"]]


def _unpair(weight: Weight, optimizer: object) -> None:
    weight.paired = None


def _add(totals: dict[Weight, Shard], weight: Weight, term: Shard) -> None:
    tensor = term.tensor.to("cpu", torch.promote_types(term.tensor.dtype, torch.float32), copy=True)
    totals[weight] = term._replace(tensor=tensor + totals[weight].tensor if weight in totals else tensor)
