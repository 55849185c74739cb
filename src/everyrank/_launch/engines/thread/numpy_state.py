"""Gives a rank its own state of `numpy.random`.

Copying that state out and in takes half as long as all the rest of a turn's swap, and most ranks never draw.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from everyrank._rank.worker.rank_locals import RankLocals

_TWISTER_BYTES = 625 * 4
"""Its key, and the position in it."""


def separate(own: RankLocals, rank: int, random: Any) -> None:
    if hasattr(random, "set_bit_generator"):  # From numpy 1.24.
        state = _State(random, _twister(rank, random))
        own.keep(state.save, state.restore)
    else:
        own.keep(random.get_state, random.set_state)


@functools.cache
def _twister(rank: int, random: Any) -> Any:
    """Seeding one is quicker than making one, so it serves that rank in every job."""
    return random.MT19937(rank)


class _State:
    """Each rank has its own bit generator. Only a normal variate that numpy holds back lies outside it."""

    def __init__(self, random: Any, twister: Any) -> None:
        self._random = random
        self._twister = twister
        self._address = twister.ctypes.state_address
        self._first: bytes | None = None
        self._in_use = False
        random.set_bit_generator(twister)

    def save(self) -> tuple[Any, dict[str, Any] | None]:
        generator = self._random.get_bit_generator()
        now = ctypes.string_at(self._address, _TWISTER_BYTES)
        if now == self._first and generator is self._twister and not self._in_use:
            return generator, None
        whole = self._random.get_state(legacy=False)
        self._in_use = self._first is not None or bool(whole["has_gauss"])
        self._first = now
        return generator, whole if whole["has_gauss"] else None

    def restore(self, saved: tuple[Any, dict[str, Any] | None]) -> None:
        self._random.set_bit_generator(saved[0])
        if saved[1] is not None:
            self._random.set_state(saved[1])
