"""Counts the program's steps, and ends it after the last. A step is its passes and the updates after them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from everyrank._core.compat import torch_dispatcher, torch_modules, torch_training
from everyrank._core.system import frames, patching

_MOST_EXTRA = 30
"""Steps, while an optimizer has yet to take its turn, as a generator's does after several of its critic."""


class Enough(BaseException):
    """No `except Exception` stops it."""


@dataclass
class _Made:
    optimizer: Callable[[], Optimizer | None]
    line: str
    updates: int = 0


class Steps:
    def __init__(self, most: int) -> None:
        self.current = 0
        self.done = 0
        self.was_stopped = False
        self.has_backward = False
        self.is_updating = False
        self.is_forward = False
        """A module has been called, and no backward pass or update has followed yet."""
        self.around_update: Callable[[Optimizer], None] = lambda _: None
        self._most = most
        self._updates = 0
        self._updates_before = 0
        self._made: dict[int, _Made] = {}
        self._idle: list[str] = []

    def install(self) -> None:
        def before(optimizer: Optimizer, *_: object) -> None:
            self.is_updating, self.is_forward = True, False
            self.around_update(optimizer)

        def after(optimizer: Optimizer, *_: object) -> None:
            self.around_update(optimizer)
            if made := self._made.get(id(optimizer)):
                made.updates += 1
            if not torch_training.inside_another_step(sys._getframe(1)):
                self._updated()

        def made(arguments: tuple[Any, ...], _: object) -> None:
            self._made[id(arguments[0])] = _Made(weakref.ref(arguments[0]), frames.user_line())

        def backward(*_: object) -> None:
            self.has_backward = True
            self.pass_begins(forward=False)
            self._idle = self._lines_of(fewer_than=1)

        # A compiled step breaks its graph for these, or it would never be counted.
        for hook in (before, after):
            torch_dispatcher.never_inline(hook)
        register_optimizer_step_pre_hook(before)
        register_optimizer_step_post_hook(after)
        for (owner, name), enter in (
            (torch_training.backward_seam(), backward),
            ((Optimizer, "__init__"), made),
        ):
            patching.wrap(owner, name, partial(torch_modules.observed, enter=enter))

    def pass_begins(self, *, forward: bool) -> None:
        self.is_forward = forward
        if (self._updates and not self.is_updating) or not self.current:
            self.current += 1
            self._updates_before, self._updates = self._updates, 0

    def idle(self) -> list[str]:
        """The lines that made optimizers which never stepped, though they saw a backward pass."""
        return [made.line for made in self._made.values() if not made.updates and made.line in self._idle]

    def _lines_of(self, fewer_than: int) -> list[str]:
        return [made.line for made in self._made.values() if made.updates < fewer_than and made.optimizer()]

    def _updated(self) -> None:
        self.is_updating = False
        if not self.current:
            return
        self.done = self.current
        self._updates += 1
        # A step may have several optimizers. All ranks stop at the same one, and leave no peer waiting.
        is_due = self.done >= self._most and self._updates >= self._updates_before
        if is_due and (self.done >= self._most + _MOST_EXTRA or not self._lines_of(min(self._most, 2))):
            self.was_stopped = True
            raise Enough
