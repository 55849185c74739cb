"""Follows the first backward passes of each model: the weights that they reach, and the calls around them.

A model is known by its autograd graph, so it needs no optimizer, wrapper or loader of torch's.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import TensorWeakRef

from everyrank._core.compat import torch_training
from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.forward_log import ForwardLog, Taken
from everyrank._rank.tap.training.loader_log import LoaderLog
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rank.tap.training.weight_log import Weight, WeightLog
from everyrank._rules.advice.observations import (
    Averaged,
    Forward,
    ModelKey,
    ModelTraffic,
    Pass,
    Phase,
    Traffic,
)

_LEAST_PASSES, _LEAST_STEPS, _MOST_PASSES = 16, 3, 256
"""How long the passes are followed after a module, a wrapper or an optimizer is made."""
_REPORTED = 8
_MOST_MODELS = 256
_WATCHED = 4


@dataclass(eq=False)
class _Model:
    key: ModelKey
    changed: bool = False
    """It is trained without an optimizer, as the digests of a few leaves have shown."""
    digests: list[int] = field(default_factory=list)
    leaves: list[TensorWeakRef] = field(default_factory=list)
    sizes: Counter[int] = field(default_factory=Counter)
    """How many of its weights have each number of elements."""
    passes: int = 0
    with_inputs: int = 0
    all_passes: int = 0
    steps: int = 0
    averagings: int = 0
    traffic: defaultdict[Phase, set[Traffic]] = field(default_factory=lambda: defaultdict(set))


class PassLog(Log):
    subject = "the division of the data"

    def __init__(self, observer: Observer, weights: WeightLog, forwards: ForwardLog, loaders: LoaderLog):
        super().__init__(observer)
        self._weights, self._forwards, self._loaders = weights, forwards, loaders
        self._models: dict[ModelKey, _Model] = {}
        self._model: _Model | None = None
        """That of the latest pass that was followed."""
        self._opened_at = 0, 0
        self._following = True
        self._nested: list[torch.Tensor] = []
        self._forward = Taken()
        self._earlier_forward = Forward()
        self._backward_at: int | None = None
        """How many calls the rank had made when that pass began, until its calls are reported."""
        self._generators: tuple[int, ...] = ()
        self._has_drawn = False
        self._stepped = False
        self._transformed = 0

    def reopen(self) -> None:
        self._following = True
        self._opened_at = self.observer.progress.passes, self.observer.progress.steps
        self._weights.expect_a_model()

    def trains(self, outputs: Any, inputs: Any, accumulates: bool) -> bool:
        """Not so a pass that is being traced, or one for the gradients of inputs alone."""
        if any(torch_training.is_transformed(one) or torch_training.is_fake(one) for one in outputs):
            return False
        return accumulates or any(isinstance(one, nn.Parameter) for one in inputs)

    def begin(self, outputs: Any, inputs: Any, accumulates: bool) -> None:
        self._transformed += any(map(torch_training.is_transformed, outputs))
        if not self.trains(outputs, inputs, accumulates):
            return
        self._nested.clear()
        self._note_reductions()
        self._forward = self._take_forward()
        self._backward_at = self.observer.calls.count if self._following else None

    def _take_forward(self) -> Taken:
        """Also reports the calls of the pass before, which have ended with this forward pass's start."""
        taken: Taken = self.observer.safely(self._forwards.take) or Taken()
        if self._backward_at is not None and self._model is not None:
            every = self.observer.calls.traffic_after(self._backward_at)
            self._note_calls(self._model, every if taken.before is None else taken.before, "backward")
            taken.every = every
        self._backward_at = None
        return taken

    def nested(self, outputs: Any) -> None:
        """A reentrant checkpoint runs a pass of its own, which the outer graph does not show."""
        if self._following:
            self._nested += (leaf for leaf in _leaves(outputs) if isinstance(leaf, nn.Parameter))

    def end(self, outputs: Any, loss: float | None) -> None:
        progress = self.observer.progress
        if self._following:
            leaves, self._nested = _leaves(outputs) + self._nested, []
            self._follow(leaves, loss)
        if (model := self._model) is not None:
            model.all_passes += 1
            self.observer.safely(self._loaders.trained, model.key)
        # Without an optimizer nothing tells the reductions of gradients from those that follow the update.
        if not progress.updates:
            self.observer.calls.reduced = []
        self._stepped = False
        passes, steps = progress.passes - self._opened_at[0], progress.steps - self._opened_at[1]
        self._following = passes < _LEAST_PASSES or (steps < _LEAST_STEPS and passes < _MOST_PASSES)
        if self._following:
            self.observer.safely(self._forwards.watch, self._backward_at or 0, self._has_drawn)
        else:
            self._backward_at = None
            self._forwards.stop()

    def _follow(self, leaves: list[torch.Tensor], loss: float | None) -> None:
        self.observer.safely(self._weights.follow_leaves, leaves)
        weights = list(dict.fromkeys(filter(None, map(self._weights.of, leaves))))
        previous, self._model = self._model, self._model_of(weights)
        if (model := self._model) is None:
            self._backward_at = None
            return
        reached = [weight for weight in weights if weight.model is None]
        for weight in reached:
            weight.model = model
        model.sizes.update(torch.Size(weight.parameter.shape).numel() for weight in reached)
        self._note_change(model, weights, leaves)
        # Two models may both run forward before either runs backward.
        forward = self._forward.seen
        if model is not previous and forward.inputs is None:
            forward = self._earlier_forward
        self._earlier_forward = forward
        before, self._generators = self._generators, digests.of_generators()
        drew = self._generators if before and before != self._generators else ()
        self._has_drawn |= bool(drew)
        model.passes += 1
        model.with_inputs += forward.inputs is not None
        if reached or model.passes <= _REPORTED or (forward.inputs and model.with_inputs <= _REPORTED):
            keys = tuple(weight.parameter.key for weight in reached)
            loader, seeded = self._loaders.latest(), user_lines.latest.get("seed")
            self.observer.emit(
                Pass(model.key, model.passes, keys, loss, forward, drew, model.changed, loader, seeded)
            )
        self._note_calls(model, frozenset(self._forward.inside), "forward")
        self._note_calls(model, self._forward.every, "any")

    def _model_of(self, weights: list[Weight]) -> _Model | None:
        known: _Model | None = next((weight.model for weight in weights if weight.model), None)
        if known is not None:
            return known
        kind = user_lines.here(), any(weight.parameter.replicas for weight in weights)
        # The leaves of FSDP's graph are not the weights that last, so there the line alone must tell.
        key = *kind, sum(key[:2] == kind for key in self._models) + 1 if weights else 0
        if key not in self._models and len(self._models) >= _MOST_MODELS:
            self.missed("there were so many models that the later ones' batches were not compared")
            return None
        return self._models.setdefault(key, _Model(key))

    def _note_change(self, model: _Model, weights: list[Weight], leaves: list[torch.Tensor]) -> None:
        if model.changed or self.observer.progress.updates:
            return
        if weights:
            some = [tensor for weight in weights[:_WATCHED] if (tensor := weight.tensor()) is not None]
            before, model.digests = model.digests, list(map(digests.of, some))
            model.changed = bool(before) and before != model.digests
            return
        # Such a leaf is an input, unless it is the same tensor in every pass.
        for reference, digest in zip(model.leaves, model.digests, strict=True):
            if (leaf := reference()) is not None and digests.of(leaf) != digest:
                model.changed = True
                self.missed("the trained tensors belong to no module or optimizer, so they were not compared")
        model.leaves = list(map(TensorWeakRef, leaves[:_WATCHED]))
        model.digests = list(map(digests.of, leaves[:_WATCHED]))

    def stepped(self) -> None:
        if self._model is not None and not self._stepped:
            self._model.steps += 1
        if not self._stepped or self.observer.calls.reduced is None:
            self.observer.calls.reduced = []
        self._stepped = True

    def _note_reductions(self) -> None:
        """Whether the reductions since the latest update were of tensors like the weights."""
        calls, model = self.observer.calls, self._model
        sizes, calls.reduced = calls.reduced, None
        if sizes and model is not None and model.sizes:
            total = sum(size * count for size, count in model.sizes.items())
            self.observer.progress.reductions += sum(sizes) >= total
            model.averagings += total in sizes or model.sizes <= Counter(sizes)

    def _note_calls(self, model: _Model, calls: frozenset[Traffic], phase: Phase) -> None:
        if new := calls - model.traffic[phase]:
            model.traffic[phase] |= new
            self.observer.emit(ModelTraffic(model.key, new, phase))

    def settle(self) -> None:
        self._note_reductions()
        self._take_forward()
        for model in self._models.values():
            # A reduction after every update is that of the gradients, in its right place or not.
            if 0 < model.averagings < (max(2, model.steps) if model.steps else model.all_passes):
                self.observer.emit(Averaged(model.key))
        if self._transformed > 1 and not self.observer.progress.passes:
            self.missed("the gradients come from torch.func, so the batches were not compared")

    def stop(self) -> None:
        self._nested.clear()
        self._forwards.stop()


def _leaves(outputs: Any) -> list[torch.Tensor]:
    nodes = [node for output in outputs if (node := torch_training.node_of(output)) is not None]
    seen, leaves = set(nodes), []
    for node in nodes:
        if (leaf := torch_training.leaf_of(node)) is not None:
            leaves.append(leaf)
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return leaves
