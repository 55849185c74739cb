"""Sees what modules are given and what noise is drawn, during the first passes.

A hook on modules or a torch function mode would make the compiler warn and compile again, and a profile
function keeps the user's variables alive.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import nn

from everyrank._core.compat import torch_dispatcher, torch_modules, torch_training
from everyrank._core.system.frames import INSTRUMENTATION, kinds
from everyrank._rank.inspection.modules import named_modules
from everyrank._rank.tap.training import digests, user_lines
from everyrank._rank.tap.training.log import Log, Observer
from everyrank._rules.advice.observations import Forward, Seen, Traffic

__tracebackhide__ = True

_MOST_CALLS = 64
"""Of outermost modules, between two backward passes."""
_MOST_REAL = 8
# Not `rand` or `randn`: ranks share those on purpose, to drop a layer or to draw one batch and cut it.
_NOISE = (
    *("bernoulli", "bernoulli.p", "bernoulli_.float", "bernoulli_.Tensor", "rand_like", "randn_like"),
    *torch_training.FUSED_DROPOUTS,
)


@dataclass
class Taken:
    """What happened between two backward passes."""

    seen: Forward = field(default_factory=Forward)
    before: frozenset[Traffic] | None = None
    """The rank's calls from the start of the earlier pass until a module was called, if one was."""
    inside: set[Traffic] = field(default_factory=set)
    """Its calls inside the modules."""
    every: frozenset[Traffic] = frozenset()


class ForwardLog(Log):
    subject = "the inputs of modules"
    watching: ClassVar[ForwardLog | None] = None

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.inside = False
        self.wants_a_draw = False
        self._taken = Taken()
        self._since = self._entered_at = self._calls = 0
        self._generators: tuple[int, ...] = ()

    def watch(self, since: int, draws: bool) -> None:
        """Until the next backward pass. The last one began when the rank had made `since` calls."""
        self._since, self._calls, self.inside, self.wants_a_draw = since, 0, False, draws
        if draws:
            _intercept_noise()
        if ForwardLog.watching is not self:
            ForwardLog.watching = self
            if not isinstance(current := vars(nn.Module)["__call__"], _WatchedCall):
                nn.Module.__call__ = _WatchedCall(current)  # type: ignore[method-assign]

    def stop(self) -> None:
        ForwardLog.watching = None
        # One that somebody has wrapped in turn stays where it is, and does nothing.
        if isinstance(current := vars(nn.Module)["__call__"], _WatchedCall):
            nn.Module.__call__ = current.original  # type: ignore[method-assign]

    def take(self) -> Taken:
        taken, self._taken, self.wants_a_draw = self._taken, Taken(), False
        self.inside = True  # Checkpointing calls modules again in the backward pass.
        return taken

    def entering(self, module: nn.Module, given: object) -> bool:
        """Whether this is an outermost module. If not, its children may be."""
        weights = (
            one for _, part in named_modules(module) for one in torch_modules.parameters(part).values()
        )
        if not any(weight.requires_grad for weight in weights):
            return False
        taken, calls = self._taken, self.observer.calls
        if taken.before is None:
            taken.before = calls.traffic_after(self._since)
        self._generators = ()
        if torch.is_grad_enabled() and self._calls < _MOST_CALLS:
            tensors = digests.leaves(given)
            if (digest := digests.of_all(tensors)) is None:
                return False
            self._note_inputs(digest, tensors)
            self._calls, self._entered_at, self._generators = (
                self._calls + 1,
                calls.count,
                digests.of_generators(),
            )
        self.inside = True
        return True

    def _note_inputs(self, digest: int, tensors: list[torch.Tensor]) -> None:
        seen, place = self._taken.seen, user_lines.here()
        earlier = seen.inputs or Seen(0, place)
        real = any(tensor.is_floating_point() for tensor in tensors) and len(seen.real) < _MOST_REAL
        self._note(
            inputs=earlier._replace(digest=hash((earlier.digest, digest))),
            real=(*seen.real, Seen(digest, place)) if real else seen.real,
            lengths=seen.lengths.union(*(one.shape[:1] for one in tensors[:1] if not one.is_nested)),
        )

    def left(self) -> None:
        self.inside = False
        if self._generators:
            self._taken.inside |= self.observer.calls.traffic_after(self._entered_at)
            if self._generators != digests.of_generators():
                self._note(random=True)

    def _note(self, **fields: Any) -> None:
        self._taken.seen = self._taken.seen._replace(**fields)

    def replicating(self, layouts: Any, _: object, module: nn.Module, inputs: Any, mesh: Any) -> None:
        if ForwardLog.watching is not self or self._taken.seen.replicated or not torch.is_grad_enabled():
            return
        if inputs and type(inputs[0]) is torch.Tensor and all(layout.is_replicate() for layout in layouts):
            with torch_training.no_modes():
                members = tuple(mesh.mesh.flatten().tolist())
            seen = Seen(digests.of(inputs[0]), user_lines.here(), type(module).__name__, members)
            self._note(replicated=seen)

    def generators(self) -> tuple[int, ...]:
        return digests.of_generators()

    def drew(self, before: tuple[int, ...], operator: str) -> None:
        used = [old for old, new in zip(before, digests.of_generators(), strict=False) if old != new]
        if used and self.wants_a_draw:
            self.wants_a_draw = False
            self._note(draw=Seen(used[0], user_lines.here(), _api_name() or operator))


def _api_name() -> str:
    frame = sys._getframe().f_back
    while frame is not None and kinds[frame.f_code.co_filename] == INSTRUMENTATION:
        frame = frame.f_back
    return frame.f_code.co_name if frame and frame.f_globals is vars(nn.functional) else ""


class _WatchedCall:
    """Stands in for `Module.__call__`. The class still gives the original, so the compiler's guards hold."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.__code__ = original.__code__
        torch_training.compile_only_callees(self.__call__.__code__)

    def __get__(self, module: nn.Module | None, _: object = None) -> Callable[..., Any]:
        if module is None:
            return self.original
        log = ForwardLog.watching
        return MethodType(self.original if log is None or log.inside else self, module)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (log := ForwardLog.watching) is None or log.inside:
            return self.original(module, *args, **kwargs)
        entered = log.observer.safely(log.entering, module, (args, kwargs))
        try:
            return self.original(module, *args, **kwargs)
        finally:
            if entered:
                log.observer.safely(log.left)


@functools.cache
def _intercept_noise() -> None:
    """For good, since another thread may be inside a kernel that is removed."""
    for name in _NOISE:
        if (op := torch_dispatcher.operator("aten", name)) is not None:
            torch_dispatcher.intercept("aten", name, _noise_kernel(op, name.partition(".")[0].strip("_")))


def _noise_kernel(op: Any, name: str) -> Callable[..., Any]:
    onward = torch_dispatcher.onward(op)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        log, keyset = ForwardLog.watching, torch_dispatcher.past_tap(keyset)
        before = log and log.wants_a_draw and torch.is_grad_enabled() and log.observer.safely(log.generators)
        result = onward(keyset, *args, **kwargs)
        if log and before:
            log.observer.safely(log.drew, before, name)
        return result

    return kernel
