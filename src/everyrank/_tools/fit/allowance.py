"""What CUDA and NCCL take of a card, which torch does not count. These are round estimates."""

from __future__ import annotations

from everyrank._virtual_gpu import hollow

_CONTEXT, _COMMUNICATOR, _PAIR = 768 << 20, 512 << 20, 128 << 20
_SMALLEST_CARD = 8 << 30
"""A smaller size is a budget for torch's own memory."""


class Allowance:
    def __init__(self, capacity: int, parts: dict[str, int]) -> None:
        """It keeps `parts` up to date."""
        self._applies, self._parts = capacity >= _SMALLEST_CARD, parts
        self._add("context", _CONTEXT)

    def add_communicator(self, *, pair: bool) -> None:
        self._add("nccl", _PAIR if pair else _COMMUNICATOR)

    def _add(self, part: str, size: int) -> None:
        if self._applies:
            self._parts[part] = self._parts.get(part, 0) + size
        hollow.lend_memory(sum(self._parts.values()))
