"""Keeps each gradient as it was before it was multiplied by a number or clamped.

Clipping by hand looks like the division that ends a reduction. So all are kept, and the comparison tells
them apart. torch's functions are wrapped only between a backward pass and the step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from everyrank._core.compat import torch_modules, torch_tensors, torch_training
from everyrank._core.system import frames, patching
from everyrank._rank.assertions.distance import nearest_factor
from everyrank._tools.parity.held_weights import Weight
from everyrank._tools.parity.noise import norm
from everyrank._tools.parity.pieces import Rescaling
from everyrank._tools.parity.shards import Shard, addresses, overlap, shard_of
from everyrank._tools.parity.unnoticed import Guard, call_site, callers

_METHODS = (
    *("mul", "mul_", "multiply_", "__mul__", "__rmul__", "__imul__"),
    *("div", "div_", "divide_", "true_divide_", "__truediv__", "__itruediv__"),
    *("clamp", "clamp_", "clip", "clip_"),
)


class _State(NamedTuple):
    shard: Shard
    then: Rescaling | None
    """None for the state in which the backward pass left it."""


class Rescalings:
    def __init__(
        self, guard: Guard, waiting: Callable[[], Iterable[Weight]], zeroing: Callable[[int], None]
    ) -> None:
        """`waiting` gives the weights that have yet to be stepped. `zeroing` gets a tensor's address."""
        self._guard, self._waiting, self._zeroing = guard, waiting, zeroing
        self._states: dict[Weight, list[_State]] = {}
        self._places: list[tuple[range, Weight]] = []
        self._patches: ExitStack | None = None
        seams: list[tuple[Any, str, str]] = [(torch.Tensor, name, name) for name in (*_METHODS, "zero_")]
        seams += [(torch, name, method) for name, method in torch_tensors.foreach_rescalings().items()]
        seams += [(torch, name, name) for name in ("mul", "div", "clamp")]
        self._wrappers = [
            (owner, name, torch_modules.observed(getattr(owner, name), functools.partial(self._hook, method)))
            for owner, name, method in seams
        ]

    def listen(self, wanted: bool) -> None:
        if wanted and self._patches is None:
            self._patches = ExitStack()
            for seam in self._wrappers:
                self._patches.callback(patching.replace(*seam))
        elif not wanted and self._patches is not None:
            self._patches.close()
            self._patches = None

    def after_backward(self) -> None:
        for weight in self._waiting():
            if (gradient := weight.own_gradient()) is not None:
                states = self._states.get(weight)
                # This pass may have been another model's.
                if not (states and states[-1].then and _led_to(states[-1], gradient)):
                    self._states[weight] = [_State(gradient.copied(), None)]

    def end_step(self) -> None:
        self._states.clear()
        self._places.clear()

    def before(self, weight: Weight, gradient: Shard) -> Iterator[tuple[Shard, Rescaling]]:
        """The states from which rescaling alone led to this gradient, the last first."""
        for state in reversed(self._states.get(weight, ())):
            if state.then and state.then.factor and not _led_to(state, gradient):
                # Something that was not seen may have rescaled it once more.
                later = _State(state.shard._replace(tensor=state.shard.tensor * state.then.factor), None)
                if unseen := _led_to(later, gradient):
                    yield later.shard, unseen
                    gradient = later.shard
            if (then := _led_to(state, gradient)) and (state.then or then.factor != 1):
                yield state.shard, then
                gradient = state.shard

    def _hook(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._guard.inside:
            self._guard(self._note)(method, *(*args, *kwargs.values(), None, None)[:2])

    def _note(self, method: str, target: Any, operand: Any) -> None:
        if method == "zero_":
            if (shard := shard_of(target)) is not None:
                self._zeroing(shard.tensor.data_ptr())
        elif "mul" not in method and "div" not in method:
            self._keep(target, lambda: None)
        elif _is_number(operand):
            self._keep(target, lambda: _number(operand, inverse="div" in method))
        elif "mul" in method and _is_number(target):
            self._keep(operand, lambda: _number(target, inverse=False))

    def _keep(self, target: Any, factor: Callable[[], float | None]) -> None:
        rescaling = None
        for tensor in target if type(target) in (list, tuple) else [target]:
            for weight, gradient in self._gradients_in(tensor):
                rescaling = rescaling or Rescaling(factor(), call_site(), _in_torchs_clipping())
                states = self._states.setdefault(weight, [])
                last = states[-1].shard if states else None
                unchanged = last and last.span == gradient.span and _equal(last.tensor, gradient.tensor)
                # A mode, such as a default device, calls the function a second time.
                if unchanged and states[-1].then == rescaling:
                    continue
                states.append(_State(last if last and unchanged else gradient.copied(), rescaling))

    def _gradients_in(self, tensor: Any) -> list[tuple[Weight, Shard]]:
        if not isinstance(tensor, torch.Tensor) or tensor.requires_grad or not tensor.is_floating_point():
            return []
        if (local := torch_training.local_tensor(tensor)) is None:
            return []
        place = addresses(local)
        if not (found := self._at(place)):
            # The program may have given a parameter a new gradient.
            self._places = [(addresses(g.tensor), w) for w in self._waiting() for g in _gradients(w)]
            found = self._at(place)
        return found

    def _at(self, place: range) -> list[tuple[Weight, Shard]]:
        weights = [w for known, w in self._places if known.start < place.stop and place.start < known.stop]
        found = {w: g for w in weights for g in _gradients(w) if overlap(addresses(g.tensor), place)}
        return list(found.items())


def _gradients(weight: Weight) -> Iterator[Shard]:
    return filter(None, (weight.own_gradient(), weight.masters_gradient()))


def _equal(kept: torch.Tensor, tensor: torch.Tensor) -> bool:
    return kept.dtype == tensor.dtype and torch.equal(kept, tensor.cpu())


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float)


def _number(value: Any, *, inverse: bool) -> float:
    if isinstance(value, torch.Tensor):
        shard = shard_of(value)
        value = math.nan if shard is None or not shard.tensor.numel() else shard.tensor.item()
    return float(value) if not inverse else 1 / value if value else math.inf


def _in_torchs_clipping() -> bool:
    frame, kind = next(pair for pair in callers() if pair[0].f_code.co_name != "__torch_function__")
    return kind == frames.TORCH and "clip_grad" in frame.f_code.co_name


def _led_to(state: _State, gradient: Shard) -> Rescaling | None:
    """What made this gradient of that state, or None if it was more than a rescaling."""
    before, after = state.shard.tensor.flatten(), gradient.tensor.flatten().cpu()
    if gradient.span is not None and state.shard.span is None:
        before = before[gradient.span.start : gradient.span.stop]
    if before.shape != after.shape or not after.is_floating_point():
        return None
    if state.then is None and _equal(before, after):
        return Rescaling(1.0)
    kinds = torch.finfo(before.dtype), torch.finfo(after.dtype)
    rounding, smallest = 4 * max(kind.eps for kind in kinds), max(kind.tiny for kind in kinds)
    before, after = before.double(), after.double()
    then = state.then or Rescaling(nearest_factor(after, before) or math.nan)
    if then.factor is None:
        return then if bool((after.abs() <= before.abs() * (1 + rounding)).all()) else None
    allowed = rounding * norm(after) + smallest * math.sqrt(len(after))
    return then if norm(after - then.factor * before) <= allowed else None
