"""Takes digests of weights, gradients and state around some of each optimizer's steps.

The first steps are all observed, and later ones ever more rarely, so cost and memory do not grow with them.
"""

from __future__ import annotations

import zlib
from collections import Counter
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.ddp_log import DdpLog
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rank.tap.training.weight_log import Stepping, Weight, WeightLog, groups_of, tensors_of
from everyrank._rules.advice.observations import OptimizerKey, Sample, Step, Updates
from everyrank._rules.checker.state import SCALER, Fact

_FIRST_STEPS = 4
_MOST_PATTERNS = 16
_MOST_SAMPLES = 100_000


class _Training:
    """What is known of one optimizer."""

    def __init__(self, key: OptimizerKey, calls: int, reductions: int) -> None:
        self.key = key
        self.stepping = Stepping(Updates(place=user_lines.here()))
        self.calls = calls
        self.reductions = reductions
        self.patterns: set[tuple[int, int, int]] = set()
        """How many calls came before a step, the last of those, and how many parameters were trained."""
        self.forwards: dict[int, int] = {}
        self.pending: Step | None = None
        self.weights: list[Weight] = []
        """Those of the pending step's samples."""
        self.has_closure = False
        """The forward and the backward run inside the step, as under Lightning."""


class StepLog(Log):
    subject = "the optimizers' steps"

    def __init__(self, observer: Observer, weights: WeightLog, wrappers: DdpLog) -> None:
        super().__init__(observer)
        self._weights, self._wrappers = weights, wrappers
        self._trainings: Any = WeakIdKeyDictionary()
        self._classes: Counter[str] = Counter()
        self._room = _MOST_SAMPLES
        self._scaler_steps = self._skipped = self._updates = 0

    def before(self, optimizer: Optimizer, closure: object) -> None:
        calls = self.observer.calls
        training: _Training = self._trainings.get(optimizer) or self._begin(optimizer)
        steps, rates, place = training.stepping.updates
        rates = hash((rates, *(lr for group in groups_of(optimizer) if type(lr := group.get("lr")) is float)))
        training.stepping.updates = Updates(number := steps + 1, rates, place)
        since, training.calls = training.calls, calls.count
        training.pending, training.has_closure = None, closure is not None
        # A step after unusual calls may follow the averaging of local SGD, or lack its reduction.
        trained = sum(tensor.requires_grad for tensor in tensors_of(optimizer))
        pattern = training.calls - since, id(calls.latest), trained
        unusual = number > 1 and pattern not in training.patterns and len(training.patterns) < _MOST_PATTERNS
        if unusual:
            training.patterns.add(pattern)
        if number <= _FIRST_STEPS or number.bit_count() == 1 or unusual:
            self.observer.safely(self._weights.follow_optimizer, optimizer, training.stepping)
            if self._room > 0:
                sampled, lines = self._samples(optimizer), user_lines.of(optimizer)
                training.weights, samples = list(sampled), tuple(sampled.values())
                self._room -= len(samples) + 100
                training.pending = Step(training.key, number, samples, user_lines.here(), lines)
        if not training.has_closure:
            self._after_backward(training)

    def _after_backward(self, training: _Training) -> None:
        if (step := training.pending) is not None:
            pairs = _with_tensors(training, step)
            routes = self._wrappers.routes(training.forwards, [tensor for _, tensor in pairs])
            samples = tuple(
                sample._replace(gradient=_of_gradient(tensor), route=route, route_at=place)
                for sample, tensor in pairs
                for route, place in [routes.get(id(tensor), ("", None))]
            )
            training.pending = step._replace(samples=samples)
        training.forwards = self._wrappers.counts()

    def after(self, optimizer: Optimizer) -> None:
        if (training := self._trainings.get(optimizer)) is None:
            return
        if training.has_closure:
            self._after_backward(training)
        if (step := training.pending) is not None:
            before, training.reductions = training.reductions, self.observer.progress.reductions
            pairs, training.pending = _with_tensors(training, step), None
            samples = tuple(sample._replace(after=digests.of(tensor)) for sample, tensor in pairs)
            self.observer.emit(step._replace(samples=samples, after_reduction=training.reductions > before))

    def before_scaler(self) -> None:
        self._updates = self.observer.progress.updates

    def after_scaler(self) -> None:
        self._scaler_steps += 1
        if self._updates == self.observer.progress.updates:
            self._skipped += 1
            earlier = f" and {self._skipped - 1} before it" if self._skipped > 1 else ""
            fact = Fact(f"a GradScaler skipped step {self._scaler_steps}{earlier}", user_lines.here())
            self.observer.recorder.queue.append(("learned", {SCALER: fact}))

    def _begin(self, optimizer: Optimizer) -> _Training:
        name, observer = type(optimizer).__qualname__, self.observer
        training = _Training((name, self._classes[name]), observer.calls.count, observer.progress.reductions)
        self._classes[name] += 1
        self._trainings[optimizer] = training
        return training

    def _samples(self, optimizer: Optimizer) -> dict[Weight, Sample]:
        samples, states = {}, vars(optimizer).get("state", {})
        for group in groups_of(optimizer):
            options = tuple(
                (name, plain) for name, value in group.items() if (plain := _plain(value)) is not None
            )
            for tensor in group["params"]:
                if weight := self._weights.of(tensor):
                    state = _of_state(states.get(tensor, {}))
                    samples[weight] = Sample(
                        weight.parameter, digests.of(tensor), state=state, options=options
                    )
        return samples


def _with_tensors(training: _Training, step: Step) -> list[tuple[Sample, torch.Tensor]]:
    tensors = {id(weight.parameter): weight.tensor() for weight in training.weights}
    return [(one, tensor) for one in step.samples if (tensor := tensors[id(one.parameter)]) is not None]


def _of_gradient(tensor: torch.Tensor) -> int | None:
    data = digests.sample(gradient) if tensor.is_leaf and (gradient := tensor.grad) is not None else None
    return zlib.crc32(data) if data and data.strip(b"\0") else None


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return f"a tensor with the digest {digests.of(value):08x}"
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, float) else value if type(value) in (int, bool) else None


def _of_state(state: object) -> int:
    """A sum, since the order of the entries means nothing."""
    values = state.values() if isinstance(state, dict) else ()
    return sum(
        digests.of(one) if isinstance(one, torch.Tensor) else zlib.crc32(repr(_plain(one)).encode())
        for one in values
    )
