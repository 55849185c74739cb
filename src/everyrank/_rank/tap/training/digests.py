"""Short numbers that are equal for equal tensors.

A contiguous tensor on the CPU is read as memory, so no operator runs. Any other is copied to the host, which
on a real accelerator waits for the current stream. The caller turns `__torch_function__` off.
"""

from __future__ import annotations

import ctypes
import io
import math
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from types import ModuleType
from typing import Any, TypeVar

import torch
from xxhash import xxh3_64_intdigest

from everyrank._core.compat import torch_training
from everyrank._rank.inspection.tensors import attribute, tensors_in

_Label = TypeVar("_Label")

_SAMPLE = 1024
"""The elements of a tensor that are looked at, evenly spread."""
_RUN = 16
"""They are taken so many at a time, since the cost is in the cache lines that are read."""
_FORMATS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q", 16: "Q"}
_MOST_LEAVES, _MOST_ITEMS = 8, 32
_SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_EMPTY = memoryview(b"")
_AnyLength = ctypes.c_char * (1 << 46)
"""One type for all tensors, since ctypes builds a class for each length."""


def sample(tensor: torch.Tensor) -> bytes | None:
    """None for a tensor that has no plain data."""
    if (plain := torch_training.local_tensor(tensor)) is None:
        return None
    count = plain.numel()
    runs, stride = count // _RUN, _stride(count)
    if not (plain.is_cpu and plain.is_contiguous()):
        with _unseen(plain):
            flat = plain.detach().reshape(-1)
            some = flat if stride == 1 else flat[: runs * _RUN].reshape(runs, _RUN)[::stride]
            return _bytes(some.cpu().contiguous()).tobytes()
    if stride == 1:
        return ctypes.string_at(plain.data_ptr(), plain.nbytes)
    width = _RUN * plain.itemsize
    return _bytes(plain)[: runs * width].cast("B", (runs, width))[::stride].tobytes()


def of(tensor: torch.Tensor) -> int:
    return zlib.crc32(sample(tensor) or b"")


def is_constant(tensor: torch.Tensor) -> bool:
    data, size = sample(tensor) or b"", tensor.dtype.itemsize
    return data[size:] == data[:-size]


def of_all(tensors: Iterable[torch.Tensor]) -> int | None:
    """None if they have no data."""
    samples = [data for tensor in tensors if (data := sample(tensor))]
    return zlib.crc32(b"".join(samples)) if samples else None


def of_rows(batch: object, count: int) -> list[int]:
    """One for each row, of those tensors in the batch that have `count` rows. Empty if none has."""
    digests: list[int] = []
    tensors = leaves(batch)
    # One integer for each row is an index into data that we cannot see, which may be the rank's own.
    if all(tensor.numel() <= count and not tensor.is_floating_point() for tensor in tensors):
        return digests
    for tensor in tensors:
        if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.shape[:1] == (count,):
            if tensor.layout is not torch.strided or not tensor.is_contiguous():
                continue
            elements = _bytes(tensor).cast(_FORMATS[tensor.itemsize]) if tensor.numel() else _EMPTY
            width = len(elements) // count
            rows = (elements[at * width : (at + 1) * width : _stride(16 * width)] for at in range(count))
            seeds = digests or [0] * count
            digests = [zlib.crc32(row.tobytes(), seed) for row, seed in zip(rows, seeds, strict=True)]
    return digests


def of_generators() -> tuple[int, ...]:
    states = [torch.get_rng_state()]
    if (
        (cuda := sys.modules.get("torch.cuda"))
        and cuda.is_initialized()
        and not cuda.is_current_stream_capturing()
    ):
        states.append(cuda.get_rng_state())
    return tuple(zlib.crc32(_bytes(state)) for state in states)


def leaves(value: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in islice(tensors_in(value, width=_MOST_ITEMS), _MOST_LEAVES)]


def of_whole(tensor: torch.Tensor) -> int | None:
    """Of all its elements."""
    if (plain := torch_training.local_tensor(tensor)) is None:
        return None
    if plain.is_cpu and plain.is_contiguous():
        return xxh3_64_intdigest(_bytes(plain))
    with _unseen(plain):
        return xxh3_64_intdigest(_bytes(plain.detach().cpu().contiguous()))


def of_value(value: Any, depth: int = 8) -> int:
    """Of plain data, and of the attributes of any other object."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return of_whole(value) or 0
    if kind in (bytes, bytearray, io.BytesIO):
        return zlib.crc32(value.getvalue() if kind is io.BytesIO else value)
    if kind.__module__ == "numpy" and hasattr(kind, "tobytes"):
        return 0 if value.dtype.hasobject else zlib.crc32(value.tobytes())
    if kind in (str, int, float, bool, complex):
        return zlib.crc32(ascii(value).encode())
    base: Any = next((base for base in (dict, set, frozenset, list, tuple) if issubclass(kind, base)), None)
    if not depth or issubclass(kind, type | ModuleType):
        return 0
    if base is None:
        return 0 if (own := attribute(value, "__dict__")) is None else of_value(own, depth - 1)
    parts = [
        of_value(part, depth - 1) for part in (dict.items(value) if base is dict else base.__iter__(value))
    ]
    return hash(tuple(parts if base in (list, tuple) else sorted(parts)))


def number(tensor: object) -> float | None:
    """The value of a tensor that has one real element."""
    plain = torch_training.local_tensor(tensor) if isinstance(tensor, torch.Tensor) else None
    if plain is None or plain.numel() != 1 or not plain.is_floating_point():
        return None
    with _unseen(plain):
        return float(plain.item())


def not_finite(labelled: Iterable[tuple[_Label, torch.Tensor]]) -> list[_Label]:
    """The labels of the tensors that hold a NaN or an infinity. It waits once for each device."""
    by_device: dict[torch.device, list[tuple[_Label, torch.Tensor]]] = {}
    for label, tensor in labelled:
        if (plain := _floats(tensor)) is not None:
            by_device.setdefault(plain.device, []).append((label, plain))
    found: list[_Label] = []
    for some in by_device.values():
        with _unseen(some[0][1]):
            totals = [plain.sum() for _, plain in some]
            sums = map(float, totals) if some[0][1].is_cpu else torch.stack(totals).tolist()
            # A sum may overflow by itself.
            doubtful = (one for one, total in zip(some, sums, strict=True) if not math.isfinite(total))
            found += [label for label, plain in doubtful if not plain.isfinite().all()]
    return found


def is_a_mask(tensor: torch.Tensor) -> bool:
    """Whether it holds infinities, and no NaN."""
    if (plain := _floats(tensor)) is None or not not_finite([(None, plain)]):
        return False
    with _unseen(plain):
        return not plain.isnan().any()


def _floats(tensor: torch.Tensor) -> torch.Tensor | None:
    plain = torch_training.local_tensor(tensor)
    if plain is None or plain.dtype not in _SUMMED or not plain.numel():
        return None
    with torch_training.no_modes():
        return plain.detach() if plain.requires_grad else plain


def _unseen(tensor: torch.Tensor) -> AbstractContextManager[None]:
    """Hides operators from modes, and from the virtual GPUs' search for races."""
    return _unseen_on_a_gpu() if tensor.is_cuda else torch_training.no_modes()


@contextmanager
def _unseen_on_a_gpu() -> Iterator[None]:
    from everyrank import _virtual_gpu

    with torch_training.no_modes(), _virtual_gpu.unobserved(), torch_training.syncs_allowed():
        yield


def _stride(count: int) -> int:
    # An odd stride visits every column of a matrix whose width is a power of two.
    return count // _SAMPLE | 1


def _bytes(tensor: torch.Tensor) -> memoryview:
    """Those of a contiguous tensor on the CPU."""
    buffer: Any = _AnyLength.from_address(tensor.data_ptr())
    buffer.owner = tensor
    return memoryview(buffer).cast("B")[:size] if (size := tensor.nbytes) else _EMPTY
