"""Follows the making of groups.

torch names a new group by counting the calls of ``new_group``, and its members find each other under that
name. So ranks that make different calls give one name to different groups.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from everyrank._rules.checker.state import Op


def is_hashed(name: str) -> bool:
    """As under ``use_local_synchronization``."""
    return len(name) == 40


@dataclass(eq=False)
class Creation:
    """The calls that gave a group the same name."""

    name: str
    counted: bool
    """Every rank must call. Not so where the name is a hash, or one that a library chose."""
    ops: dict[int, Op] = field(default_factory=dict)
    lists: dict[tuple[int, ...], set[int]] = field(default_factory=dict)
    """Who passed each list of ranks."""

    @property
    def broken(self) -> bool:
        """Whether some group cannot come about. A list that only outsiders pass does no harm."""
        built = [
            members for members, callers in self.lists.items() if len(members) > 1 and callers & {*members}
        ]
        return len(built) > 1 or any(
            rank in self.ops and rank not in self.lists[members] for members in built for rank in members
        )


class Creations:
    def __init__(self, size: int):
        self._size = size
        self._open: dict[tuple[int, str], Creation] = {}
        self._splits: Counter[tuple[int, int]] = Counter()
        """By epoch and rank."""

    def enter(self, op: Op) -> Creation | None:
        group = op.call.group
        key = group.epoch, group.name
        if op.call.split_off:
            self._splits[group.epoch, op.rank] += 1
        creation = self._open.get(key) or Creation(
            group.name, group.name.isdigit() and not is_hashed(group.name)
        )
        if not creation.counted and op.rank not in group.members:
            return None
        self._open[key] = creation
        creation.ops[op.rank] = op
        creation.lists.setdefault(group.members, set()).add(op.rank)
        op.index = 0
        if len(creation.lists) == 1 and len(creation.ops) == (
            self._size if creation.counted else len(group.members)
        ):
            del self._open[key]
        return creation

    def awaited_from(self, op: Op) -> frozenset[int]:
        """The ranks that must still call before the group of a rank's latest call can come about."""
        group = op.call.group
        if op.call.split_off:
            # Splits pair by their order, whatever the names and the members.
            made = self._splits[group.epoch, op.rank]
            return frozenset(rank for rank in range(self._size) if self._splits[group.epoch, rank] < made)
        creation = self._open.get((group.epoch, group.name))
        if creation is None or creation.ops.get(op.rank) is not op or op.rank not in group.members:
            return frozenset()
        return frozenset(group.members) - creation.lists[group.members]

    def unfinished(self) -> Iterator[Creation]:
        return (creation for creation in self._open.values() if creation.counted)
