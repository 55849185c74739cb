"""Knows which of the world's ranks a torch group stands for."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from everyrank._checker.calls import UNCHECKED, Group
from everyrank._rank import torch_private

IMAGINARY = ("fake", "threaded")
"""Backends whose ranks are not processes."""


class Default(NamedTuple):
    epoch: int
    rank: int
    size: int


class Defaults:
    """The default groups that this process has had. It outlives a test, as a pooled rank's group does."""

    def __init__(self) -> None:
        self.current: Default | None = None
        self._made: Counter[int] = Counter()

    def changed(self, group: Any) -> None:
        if group is None or any(name in IMAGINARY for name in torch_private.backend_names(group).values()):
            self.current = None
            return
        # Counting each size apart keeps the ranks in step when some of them make a small world of their own.
        size = group.size()
        self._made[size] += 1
        self.current = Default(self._made[size] << 24 | size, group.rank(), size)

    def identify(self, group: Any, device: torch.device) -> tuple[Group, float]:
        """The group as the checker knows it, and its timeout."""
        backend = torch_private.backend_names(group).get(device.type, "")
        members = torch_private.group_members(group)
        timeout = torch_private.group_timeout(group, device) or math.inf
        if self.current is None or members is None or backend in IMAGINARY or device.type == "meta":
            return Group(UNCHECKED, group.group_name, tuple(range(group.size())), backend), timeout
        return Group(
            self.current.epoch, group.group_name, members, backend, group is dist.group.WORLD
        ), timeout
