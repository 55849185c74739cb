"""The bytes that a launch reads and writes. This also keeps the interpreter's raw pointers in bounds."""

from __future__ import annotations

import bisect
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_SEGMENT = 2 << 20
"""The least that torch's allocator maps at a time. A GPU lets a kernel read that far past a tensor."""
_JUNK = ctypes.c_int64(-1)
"""What such a read gives here: NaN in every float type."""


class _Storage:
    def __init__(self, tensor: torch.Tensor):
        self.bytes = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.begin = self.bytes.data_ptr()
        self.end = self.begin + len(self.bytes)
        # For reads and for writes. The system provides only the pages that are marked.
        self.marks = [np.zeros(len(self.bytes) + 7 & ~7, np.uint8) for _ in range(2)]
        self.reach = [(len(self.bytes), 0)] * 2

    def mark(self, addresses: Any, size: int, writes: bool) -> None:
        offsets = addresses.astype(np.int64) - self.begin
        lanes = self.marks[writes].view(f"i{size}")
        lanes[offsets // size] = -1
        low, high = self.reach[writes]
        self.reach[writes] = min(low, int(offsets.min())), max(high, int(offsets.max()) + size)

    def views(self, writes: bool) -> Iterator[torch.Tensor]:
        """One for each series of marked runs that have the same length and are evenly spaced."""
        low, high = self.reach[writes]
        edges = np.flatnonzero(np.diff(self.marks[writes][low:high] != 0, prepend=False, append=False)) + low
        starts, lengths = edges[::2], edges[1::2] - edges[::2]
        gaps = np.diff(starts)
        breaks = lengths[1:] != lengths[:-1]
        breaks[1:] |= gaps[1:] != gaps[:-1]
        firsts = [0, *(np.flatnonzero(breaks) + 1).tolist()] if len(starts) else []
        for first, end in zip(firsts, [*firsts[1:], len(starts)], strict=False):
            pitch = gaps[first] if end - first > 1 else lengths[first]
            yield self.bytes.as_strided(
                (end - first, int(lengths[first])), (int(pitch), 1), int(starts[first])
            )


class Footprint:
    def __init__(self, name: str, tensors: Sequence[torch.Tensor]):
        self.name = name
        self.makes_pointers = False
        """Whether it has turned an integer into a pointer, which may lead to any tensor."""
        distinct = {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
        self._begins = sorted(distinct)
        self._storages = [_Storage(distinct[begin]) for begin in self._begins]

    def touch(self, pointers: Any, mask: Any, size: int, writes: bool) -> Any:
        """Returns the pointers that are safe to follow."""
        addresses = pointers[mask]
        if not addresses.size:
            return pointers
        if int(np.bitwise_or.reduce(addresses)) % size:
            raise RuntimeError(f"CUDA error: misaligned address\nIt is in {self.name}.")
        index = bisect.bisect_right(self._begins, int(addresses.min())) - 1
        if index >= 0 and int(addresses.max()) + size <= self._storages[index].end:
            self._storages[index].mark(addresses, size, writes)
            return pointers
        return self._touch_scattered(pointers, mask, size, writes)

    def _touch_scattered(self, pointers: Any, mask: Any, size: int, writes: bool) -> Any:
        outside, far = mask.copy(), mask.copy()
        for storage in self._storages:
            inside = mask & (pointers >= storage.begin) & (pointers <= storage.end - size)
            if inside.any():
                storage.mark(pointers[inside], size, writes)
            outside &= ~inside
            far &= (pointers < storage.begin - _SEGMENT) | (pointers >= storage.end + _SEGMENT)
        if self.makes_pointers and not (outside & (pointers < _SEGMENT)).any():
            return pointers
        if (outside if writes else far).any():
            raise RuntimeError(
                "CUDA error: an illegal memory access was encountered\n"
                f"At this line {self.name} {'writes' if writes else 'reads'} outside its tensors."
            )
        return np.where(outside, np.uint64(ctypes.addressof(_JUNK)), pointers)

    def views(self, writes: bool) -> list[torch.Tensor]:
        return [view for storage in self._storages for view in storage.views(writes)]
