"""Takes digests of weights, gradients and state around some of each optimizer's steps.

The first steps are all observed, and later ones ever more rarely, so cost and memory do not grow with them.
"""

from __future__ import annotations

import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from everyrank._core.compat import torch_training
from everyrank._rank.tap.call_log import CallLog
from everyrank._rank.tap.recorder import Recorder
from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.ddp_log import DdpLog
from everyrank._rank.tap.training.loader_log import LoaderLog
from everyrank._rank.tap.training.parameter_names import describe
from everyrank._rank.tap.training.tracer import Tracer
from everyrank._rules.advice.observations import Final, OptimizerKey, Parameter, Sample, Step

_FIRST_STEPS = 4
_TRACED_STEPS = 3
"""The steps after so many first ones are followed by the tracer."""
_MOST_PATTERNS = 16
_MOST_SAMPLES = 100_000


class _Training:
    """What is known of one optimizer."""

    def __init__(self, key: OptimizerKey, calls: int) -> None:
        self.key = key
        self.steps = 0
        self.depth = 0
        """A subclass's step may call its base's, which has the hooks too."""
        self.calls = calls
        self.patterns: set[tuple[int, int]] = set()
        """How many calls its steps have had between them, each with the last of those calls."""
        self.parameters: dict[int, tuple[torch.Tensor, Parameter]] = {}
        self.forwards: dict[int, int] = {}
        self.pending: Step | None = None
        self.has_closure = False
        """The forward and the backward run inside the step, as under Lightning."""
        self.sampled: list[torch.Tensor] = []
        self.generators: tuple[int, ...] = ()
        self.traced: dict[str, Any] = {}


class StepLog:
    def __init__(
        self,
        recorder: Recorder,
        calls: CallLog,
        loaders: LoaderLog,
        emit: Callable[[object], None],
        safely: Callable[..., None],
        missed: Callable[[str], None],
    ) -> None:
        self.wrappers = DdpLog(recorder, emit)
        self._tracer = Tracer(safely, missed)
        self._rank = recorder.rank
        self._recorder = recorder
        self._loaders = loaders
        self._emit = emit
        self._safely = safely
        self._missed = missed
        self._trainings: dict[int, _Training] = {}
        self._finalizers: list[weakref.finalize[..., Any]] = []
        self._classes: Counter[str] = Counter()
        self._room = _MOST_SAMPLES
        self._calls = calls

    def before(self, optimizer: torch.optim.Optimizer, closure: object) -> None:
        training = self._trainings.get(id(optimizer))
        if training is None:
            if self._room <= 0:
                self._missed("there were so many optimizers that the later ones were not followed")
                return
            training = self._trainings[id(optimizer)] = self._begin(optimizer)
        if torch_training.in_step_of(optimizer, sys._getframe()):
            training.depth += 1
            return
        number = training.steps = training.steps + 1
        since, training.calls, training.depth = training.calls, self._calls.count, 0
        training.pending, training.has_closure = None, closure is not None
        loader = self._loaders.trained(training.key)
        # A step after unusual calls may follow the averaging of local SGD.
        pattern = training.calls - since, id(self._calls.latest)
        unusual = pattern not in training.patterns and len(training.patterns) < _MOST_PATTERNS
        if unusual:
            training.patterns.add(pattern)
        if number <= _FIRST_STEPS or number.bit_count() == 1 or unusual:
            if closure is None:
                self._tracer.stop()
            samples = self._samples(optimizer, training)
            self._room -= len(samples) + 100
            place, lines = user_lines.here(), user_lines.of(optimizer)
            traffic = self._calls.traffic_after(since) if number > 1 else frozenset()
            training.pending = Step(training.key, number, samples, place, lines, traffic, loader=loader)
        if not training.has_closure:
            self._after_backward(training)

    def _after_backward(self, training: _Training) -> None:
        if (step := training.pending) is not None:
            self._tracer.stop()
            routes = self.wrappers.routes(training.forwards, training.sampled)
            samples = tuple(
                sample._replace(gradient=_of_gradient(tensor), route=route, route_at=place)
                for sample, tensor in zip(step.samples, training.sampled, strict=True)
                for route, place in [routes.get(id(tensor), ("", None))]
            )
            training.pending, training.traced = step._replace(samples=samples, **training.traced), {}
        training.forwards = self.wrappers.counts()

    def after(self, optimizer: torch.optim.Optimizer) -> None:
        training = self._trainings.get(id(optimizer))
        if training is None:
            return
        if training.depth:
            training.depth -= 1
            return
        self._recorder.send(("progressed", training.steps, training.steps))
        if training.has_closure:
            self._after_backward(training)
        if training.pending is None:
            return
        step, training.pending = training.pending, None
        pairs = zip(step.samples, training.sampled, strict=True)
        self._emit(
            step._replace(samples=tuple(one._replace(after=digests.of(tensor)) for one, tensor in pairs))
        )
        if step.number <= _TRACED_STEPS:
            before, training.generators = training.generators, digests.of_generators()
            sharded = any(parameter.shard is not None for _, parameter in training.parameters.values())
            draws = step.number == 2 and before != training.generators
            training.traced = self._tracer.start(
                training.parameters.keys(), draw=draws, replicated=sharded and step.number == 1
            )

    def finish(self) -> None:
        for finalizer in self._finalizers:
            finalizer()

    def stop(self) -> None:
        self._tracer.stop()
        for finalizer in self._finalizers:
            finalizer.detach()
        self._trainings.clear()

    def _begin(self, optimizer: torch.optim.Optimizer) -> _Training:
        name = type(optimizer).__qualname__
        training = _Training((name, self._classes[name]), self._calls.count)
        self._classes[name] += 1
        # This holds the weights no longer than the optimizer does, and sees an averaging after the last step.
        self._finalizers.append(weakref.finalize(optimizer, self._dropped, id(optimizer)))
        return training

    def _dropped(self, key: int) -> None:
        if (training := self._trainings.pop(key, None)) is not None:
            self._safely(self._final, training)

    def _final(self, training: _Training) -> None:
        parameters, training.parameters, training.sampled = training.parameters, {}, []
        self._emit(
            Final(training.key, {known.name: digests.of(tensor) for tensor, known in parameters.values()})
        )

    def _samples(self, optimizer: torch.optim.Optimizer, training: _Training) -> tuple[Sample, ...]:
        groups = [(group, list(group["params"])) for group in optimizer.param_groups]
        tensors = [tensor for _, some in groups for tensor in some]
        if any(id(tensor) not in training.parameters for tensor in tensors):
            training.parameters = describe(tensors, self._rank, self.wrappers) | training.parameters
        training.sampled, samples = tensors, []
        for group, some in groups:
            options = tuple(
                (name, plain) for name, value in group.items() if (plain := _plain(value)) is not None
            )
            for tensor in some:
                parameter, state = training.parameters[id(tensor)][1], optimizer.state.get(tensor, {})
                samples.append(Sample(parameter, digests.of(tensor), state=_of_state(state), options=options))
        return tuple(samples)


def _of_gradient(tensor: torch.Tensor) -> int | None:
    return digests.of(tensor.grad) if tensor.is_leaf and tensor.grad is not None else None


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return f"a tensor with the digest {digests.of(value):08x}"
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return float(value) if isinstance(value, float) else value if type(value) in (int, bool) else None


def _of_state(state: object) -> int:
    values = sorted(state.items(), key=lambda entry: str(entry[0])) if isinstance(state, dict) else ()
    return zlib.crc32(repr([_plain(value) for _, value in values]).encode())
