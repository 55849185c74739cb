"""Short numbers that are equal for equal tensors.

A contiguous tensor on the CPU is read as memory, so no operator runs. Of any other, a few kilobytes are
copied to the host, which on a real accelerator waits for the current stream.
"""

from __future__ import annotations

import ctypes
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from everyrank._core.compat import torch_tensors, torch_training

_SAMPLE = 1024
"""The elements of a tensor that are looked at, evenly spread."""
_RUN = 16
"""They are taken so many at a time, since the cost is in the cache lines that are read."""
_FORMATS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q", 16: "Q"}
_MOST_LEAVES = 8
_EMPTY = memoryview(b"")
_AnyLength = ctypes.c_char * (1 << 46)
"""One type for all tensors, since ctypes builds a class for each length."""


def sample(tensor: torch.Tensor) -> bytes | None:
    """None for a tensor that has no plain data."""
    with torch_tensors.plain_tensors():
        plain = torch_training.local_tensor(tensor)
        if plain is None:
            return None
        count = plain.numel()
        runs, stride = count // _RUN, _stride(count)
        if plain.is_cpu and plain.is_contiguous():
            if stride == 1:
                return _memory(plain).tobytes()
            width = _RUN * plain.element_size()
            return _memory(plain).cast("B")[: runs * width].cast("B", (runs, width))[::stride].tobytes()
        from everyrank import _virtual_gpu

        with torch_training.no_modes(), _virtual_gpu.unobserved():
            flat = plain.detach().reshape(-1)
            some = flat if stride == 1 else flat[: runs * _RUN].reshape(runs, _RUN)[::stride]
            return _memory(some.cpu().contiguous()).tobytes()


def of(tensor: torch.Tensor) -> int:
    return zlib.crc32(sample(tensor) or b"")


def is_constant(tensor: torch.Tensor) -> bool:
    data, size = sample(tensor) or b"", tensor.dtype.itemsize
    return data[size:] == data[:-size]


def of_all(value: object) -> int | None:
    """Of the tensors in a nest of containers. None if it has none."""
    samples = [data for tensor in leaves(value) if (data := sample(tensor))]
    return zlib.crc32(b"".join(samples)) if samples else None


def of_rows(batch: object, count: int) -> list[int]:
    """One for each row, of those tensors in the batch that have `count` rows. Empty if none has."""
    digests: list[int] = []
    with torch_tensors.plain_tensors():
        for tensor in leaves(batch):
            if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.shape[:1] == (count,):
                if tensor.layout is not torch.strided or not tensor.is_contiguous():
                    continue
                elements = _memory(tensor)
                width = len(elements) // count
                rows = (elements[at * width : (at + 1) * width : _stride(16 * width)] for at in range(count))
                seeds = digests or [0] * count
                digests = [zlib.crc32(row.tobytes(), seed) for row, seed in zip(rows, seeds, strict=True)]
    return digests


def of_generators() -> tuple[int, ...]:
    states = [torch.get_rng_state()]
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        states.append(cuda.get_rng_state())
    return tuple(zlib.crc32(_memory(state)) for state in states)


def leaves(value: object) -> list[torch.Tensor]:
    return [leaf for leaf, _ in zip(_walk(value, 3), range(_MOST_LEAVES), strict=False)]


def _walk(value: object, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value[:_MOST_LEAVES]:
            yield from _walk(part, depth - 1)


def _stride(count: int) -> int:
    # An odd stride visits every column of a matrix whose width is a power of two.
    return count // _SAMPLE | 1


def _memory(tensor: torch.Tensor) -> memoryview:
    """The elements of a contiguous tensor on the CPU."""
    buffer: Any = _AnyLength.from_address(tensor.data_ptr())
    buffer.owner = tensor
    size = tensor.nbytes
    return memoryview(buffer).cast("B")[:size].cast(_FORMATS[tensor.element_size()]) if size else _EMPTY
