"""Follows the making of groups.

torch names a new group by counting the calls of ``new_group``, and its members find each other under that
name. So ranks that make different calls give one name to different groups.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from everyrank._checker.state import Op


@dataclass(eq=False)
class Birth:
    """The calls that gave a group the same name."""

    name: str
    counted: bool
    """False under ``use_local_synchronization``, where the name is a hash and only members call."""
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


class Births:
    def __init__(self, size: int):
        self._size = size
        self._open: dict[tuple[int, str], Birth] = {}

    def enter(self, op: Op) -> Birth | None:
        group = op.call.group
        key = group.epoch, group.name
        birth = self._open.get(key) or Birth(group.name, group.name.isdigit() and len(group.name) < 20)
        if not birth.counted and op.rank not in group.members:
            return None
        self._open[key] = birth
        birth.ops[op.rank] = op
        birth.lists.setdefault(group.members, set()).add(op.rank)
        op.index = 0
        if len(birth.lists) == 1 and len(birth.ops) == (self._size if birth.counted else len(group.members)):
            del self._open[key]
        return birth

    def of(self, op: Op) -> Birth | None:
        """None once every rank has made the same call."""
        birth = self._open.get((op.call.group.epoch, op.call.group.name))
        return birth if birth is not None and birth.ops.get(op.rank) is op else None

    def unfinished(self) -> Iterator[Birth]:
        return (birth for birth in self._open.values() if birth.counted)
