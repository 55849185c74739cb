"""Finds the first loss, gradient or weight that is not finite.

Each backward pass's loss and gradients are read. The weights are read only once those give a reason, and at
the end. A gradient counts when it reaches a step, since a loss scaler or the program may skip that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rank.tap.training.weight_log import Weight, WeightLog, tensors_of
from everyrank._rules.advice.observations import NotFinite, Parameter

_Some = Iterable[tuple[Weight, torch.Tensor]]


class FiniteLog(Log):
    subject = "values that are not finite"

    def __init__(self, observer: Observer, weights: WeightLog) -> None:
        super().__init__(observer)
        self._weights = weights
        self._told = False
        self._scaled = False
        self._gradient: NotFinite | None = None
        """Of the earliest pass since which the gradients have not been finite."""
        self._scaled_losses: list[NotFinite] = []
        """The first two of those that have been NaN since."""

    def scaled(self) -> None:
        self._scaled = True

    def loss_of(self, outputs: Any) -> float | None:
        return digests.number(outputs[0]) if len(outputs) == 1 else None

    def after_backward(self, loss: float | None) -> None:
        if self._told:
            return
        if loss is None or math.isfinite(loss):
            self._scaled_losses.clear()
        elif self._check_weights(self._weights.live(), "before step {step}"):
            return
        elif not self._scaled:
            self._tell(self._found("loss", "in step {step}"))
            return
        # A scale that is too large makes it infinite, and never NaN.
        elif math.isnan(loss) and len(self._scaled_losses) < 2:
            self._scaled_losses.append(self._found("loss", "in step {step}"))
        found = self._bad_gradients(self._weights.live())
        self._gradient = found and (self._gradient or found)

    def before_step(self, optimizer: Optimizer) -> None:
        # A fused optimizer is told by the scaler whether to skip.
        if self._told or vars(optimizer).get("found_inf") is not None:
            return
        own = [(weight, tensor) for tensor in tensors_of(optimizer) if (weight := self._weights.of(tensor))]
        # Only an optimizer's own copy of the weights has gradients that have not been read.
        if self._gradient is None:
            own = [one for one in own if one[0].model is None and one[0].parameter.shard is None]
        if own and (found := self._bad_gradients(own)):
            self._tell(self._gradient or found)

    def ending(self, weight: Weight, tensor: torch.Tensor) -> None:
        if not self._told and not weight.began_infinite:
            self._check_weights([(weight, tensor)], "by the end")

    def settle(self) -> None:
        progress = self.observer.progress
        if len(self._scaled_losses) > 1:
            self._tell(self._scaled_losses[0])
        elif self._gradient and progress.passes == 1 and not (self._scaled or progress.updates):
            self._tell(self._gradient)

    def _check_weights(self, weights: _Some, when: str) -> bool:
        some = [(weight.parameter, tensor) for weight, tensor in weights if not weight.began_infinite]
        if bad := digests.not_finite(some):
            self._tell((not self._scaled and self._gradient) or self._found("weight", when, bad))
        return bool(bad)

    def _bad_gradients(self, weights: _Some) -> NotFinite | None:
        some = [(weight.parameter, tensor.grad) for weight, tensor in weights if tensor.is_leaf]
        bad = digests.not_finite(
            [(parameter, gradient) for parameter, gradient in some if gradient is not None]
        )
        # It spreads to every module before the one where it arose.
        return self._found("gradient", "in step {step}", bad[::-1]) if bad else None

    def _found(
        self, what: Literal["weight", "loss", "gradient"], when: str, parameters: Iterable[Parameter] = ()
    ) -> NotFinite:
        progress = self.observer.progress
        step = progress.steps + 1 if progress.steps or progress.passes <= 1 else progress.passes
        place = user_lines.here() if "{step}" in when else None
        return NotFinite(progress.passes, what, when.format(step=step), tuple(parameters), place)

    def _tell(self, found: NotFinite) -> None:
        if not self._told:
            self._told = True
            self.observer.emit(found)
