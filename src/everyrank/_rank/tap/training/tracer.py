"""Follows the start of a step with a profile function, and lets go as soon as it has seen what it wants.

A hook on modules or a torch function mode would make the compiler warn and compile again. This does not.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch

from everyrank._core.compat import torch_training
from everyrank._rank.tap.training import digests, user_lines
from everyrank._rules.advice.observations import Seen

_MOST_EVENTS = 50_000
# Not `rand` or `randn`: ranks share those on purpose, to drop a layer or to draw one batch and cut it.
_NOISE = frozenset(
    {
        *("dropout", "dropout_", "feature_dropout", "alpha_dropout", "scaled_dot_product_attention"),
        *("rand_like", "randn_like", "bernoulli", "bernoulli_"),
    }
)


class Tracer:
    def __init__(self, safely: Callable[..., None], missed: Callable[[str], None]) -> None:
        self._safely, self._missed = safely, missed
        self._wanted: set[str] = set()
        self._seen: dict[str, Seen] = {}
        self._parameters: Collection[int] = ()
        self._generators: tuple[int, ...] = ()
        self._events = 0

    def start(self, parameters: Collection[int], *, draw: bool, replicated: bool) -> dict[str, Seen]:
        """Returns what it will fill, with fields of a `Step`. It gives up the step that it was following."""
        self.stop()
        self._seen, self._parameters, self._events = {}, set(parameters), 0
        self._wanted = {"forward", *["draw"] * draw, *["replicated"] * replicated}
        if sys.getprofile() is None:
            sys.setprofile(self._event)
        else:
            self._missed("a profiler is running, so the ranks' inputs and random draws were not compared")
        return self._seen

    def stop(self) -> None:
        if sys.getprofile() == self._event:
            sys.setprofile(None)

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        self._events += 1
        if event == "call":
            if frame.f_code.co_name in torch_training.TRACED_FUNCTIONS:
                self._safely(self._called, frame)
        elif event in ("c_call", "c_return") and "draw" in self._wanted and function.__name__ in _NOISE:
            self._safely(self._drew, frame, event, function.__name__)
        if not self._wanted or self._events > _MOST_EVENTS:
            self.stop()

    def _called(self, frame: FrameType) -> None:
        if not torch.is_grad_enabled():
            return
        if "forward" in self._wanted and (call := torch_training.module_call(frame)):
            module, inputs = call
            if any(id(tensor) in self._parameters for tensor in module.parameters()):
                self._found("forward", inputs, frame)
        elif "replicated" in self._wanted and (given := torch_training.replicated_input(frame)):
            module, tensor, members = given
            self._found("replicated", tensor, frame, type(module).__name__, members)

    def _found(self, what: str, value: object, frame: FrameType, *more: Any) -> None:
        self._wanted.remove(what)
        self._seen[what] = Seen(digests.of_all(value) or 0, user_lines.here(frame), *more)

    def _drew(self, frame: FrameType, event: str, name: str) -> None:
        before, self._generators = self._generators, digests.of_generators()
        used = [old for old, new in zip(before, self._generators, strict=False) if old != new]
        if event == "c_return" and used and torch.is_grad_enabled():
            self._wanted.remove("draw")
            self._seen["draw"] = Seen(used[0], user_lines.here(frame), name)
