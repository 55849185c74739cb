"""Counts the program's steps, and ends it after the last. A step is its passes and the updates after them."""

from __future__ import annotations

import sys
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from everyrank._core.compat import torch_dispatcher, torch_modules, torch_training
from everyrank._core.system import patching


class Enough(BaseException):
    """No `except Exception` stops it."""


class Steps:
    def __init__(self, most: int) -> None:
        self.current = 0
        self.done = 0
        self.is_updating = False
        self.is_forward = False
        """A module has been called, and no backward pass or update has followed yet."""
        self.around_update: Callable[[Optimizer], None] = lambda _: None
        self._most = most
        self._updates = 0
        self._updates_before = 0

    def install(self) -> None:
        def before(optimizer: Optimizer, *_: object) -> None:
            self.is_updating, self.is_forward = True, False
            self.around_update(optimizer)

        def after(optimizer: Optimizer, *_: object) -> None:
            self.around_update(optimizer)
            if not torch_training.inside_another_step(sys._getframe(1)):
                self._updated()

        # A compiled step breaks its graph for these, or it would never be counted.
        for hook in (before, after):
            torch_dispatcher.never_inline(hook)
        register_optimizer_step_pre_hook(before)
        register_optimizer_step_post_hook(after)
        owner, name = torch_training.backward_seam()
        patching.replace(owner, name, torch_modules.observed(getattr(owner, name), self.pass_begins))

    def pass_begins(self, *_: object, forward: bool = False) -> None:
        self.is_forward = forward
        if (self._updates and not self.is_updating) or not self.current:
            self.current += 1
            self._updates_before, self._updates = self._updates, 0

    def _updated(self) -> None:
        self.is_updating = False
        if self.current:
            self.done = self.current
            self._updates += 1
            # A step may have several optimizers. All ranks stop at the same one, and leave no peer waiting.
            if self.done >= self._most and self._updates >= self._updates_before:
                raise Enough
