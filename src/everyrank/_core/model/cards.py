"""The cards that a virtual GPU can stand for."""

from __future__ import annotations

from typing import NamedTuple


class Card(NamedTuple):
    model: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int
    shared_memory: int
    """The bytes of each multiprocessor."""
    l2_cache: int
    clock_khz: int
    memory_clock_khz: int
    memory_bus_bits: int

    @property
    def name(self) -> str:
        return f"everyrank virtual {self.model}"


CARDS = {
    "a100": Card("A100", (8, 0), 80 << 30, 108, 164 << 10, 40 << 20, 1410000, 1593000, 5120),
    "h100": Card("H100", (9, 0), 81090 << 20, 132, 228 << 10, 50 << 20, 1980000, 2619000, 5120),
    "h200": Card("H200", (9, 0), 143155 << 20, 132, 228 << 10, 60 << 20, 1980000, 3201000, 6016),
}
