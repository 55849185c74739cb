"""Which ranks of the world run, and which of those each of the others is taken to resemble."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

ALL_RUN = 8
"""Up to this many ranks, none is stood in for."""
_MOST_STAGES = 32


@dataclass(frozen=True)
class Cast:
    size: int
    local_size: int
    running: tuple[int, ...]
    stride: int = 1
    """Between the stages of a pipeline."""
    stages: int = 1

    @classmethod
    def first(cls, size: int, local_size: int, asked: Iterable[int]) -> Cast:
        """The first rank does the chores and has the largest of uneven shards, and the last has the least."""
        running = range(size) if size <= ALL_RUN else sorted({0, size - 1, *asked})
        return cls(size, local_size, tuple(running))

    @property
    def is_whole(self) -> bool:
        return len(self.running) == self.size

    def stage(self, rank: int) -> int:
        return rank // self.stride % self.stages

    def twin(self, rank: int, among: Sequence[int]) -> int:
        """The next of its stage. Not the one before, since rank 0 is the likeliest to differ."""
        return self.neighbours(rank, among)[-1]

    def neighbours(self, rank: int, among: Sequence[int]) -> list[int]:
        """Those on either side of it, of its own stage if there are any. `among` is sorted."""
        alike = [other for other in among if self.stage(other) == self.stage(rank)] or among
        return [other for other in alike if other <= rank][-1:] + [o for o in alike if o >= rank][:1]

    def with_ranks(self, ranks: Iterable[int]) -> Cast:
        """Each brings the other stages of its pipeline."""
        firsts = {rank - self.stage(rank) * self.stride for rank in (*self.running, *ranks)}
        running = {first + stage * self.stride for first in firsts for stage in range(self.stages)}
        return replace(self, running=tuple(sorted(running)))

    def with_all(self) -> Cast:
        return self.with_ranks(range(self.size))

    def with_message(self, rank: int, peer: int, members: Sequence[int]) -> Cast:
        """Ranks that send to each other are taken for neighbouring stages, which span their group."""
        span = members[-1] - members[0] + (members[1] - members[0])
        stride = min(abs(peer - rank), span - abs(peer - rank))
        is_regular = stride > 0 and span % stride == 0 and self.size % span == 0
        if self.stages == 1 and is_regular and span // stride <= _MOST_STAGES:
            return replace(self, stride=stride, stages=span // stride).with_ranks([peer])
        return self.with_ranks([peer])
