"""Knows which of the world's ranks a torch group stands for."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from everyrank._core.compat import torch_groups
from everyrank._rules.checker.calls import IMAGINARY, UNCHECKED, Group


class DefaultGroup(NamedTuple):
    epoch: int
    rank: int
    size: int


class DefaultGroups:
    """The default groups that this process has had. It outlives a test, as a pooled rank's group does."""

    def __init__(self) -> None:
        self.current: DefaultGroup | None = None
        self._made: Counter[int] = Counter()
        self._splits: Counter[tuple[int, ...]] = Counter()
        self.aliases: dict[str, str] = {}
        """For torch's name of a group, the one that all members give it, where those may differ."""
        self.timeouts: dict[str, float] = {}
        """By name, what each group was made with. Not every backend tells its timeout."""

    def changed(self, group: Any) -> None:
        self._splits.clear()
        self.aliases.clear()
        if group is None or any(name in IMAGINARY for name in torch_groups.backend_names(group).values()):
            self.current = None
            return
        # Counting each size apart keeps the ranks in step when some of them make a small world of their own.
        size = group.size()
        self._made[size] += 1
        self.current = DefaultGroup(self._made[size] << 24 | size, group.rank(), size)

    def split_off(self, name: str, members: tuple[int, ...]) -> None:
        """Name a group whose members did not find each other by torch's name for it.

        That name depends on the rank's other groups. What all members share is the order of their splits.
        """
        self._splits[members] += 1
        self.aliases[name] = f"{zlib.crc32(repr((members, self._splits[members])).encode()):08x}"

    def identify(self, group: Any, device: torch.device) -> tuple[Group, float]:
        """The group as the checker knows it, and its timeout."""
        backend = "fake" if device.type == "meta" else torch_groups.backend_names(group).get(device.type, "")
        members = torch_groups.group_members(group)
        name = torch_groups.registered_name(group)
        timeout = torch_groups.group_timeout(group, device) or self.timeouts.get(name, math.inf)
        if self.current is None or members is None or backend in IMAGINARY:
            return Group(UNCHECKED, name, tuple(range(group.size())), backend), timeout
        name = self.aliases.get(name, name)
        return Group(self.current.epoch, name, members, backend, group is dist.group.WORLD), timeout
