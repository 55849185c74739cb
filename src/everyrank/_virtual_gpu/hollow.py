"""A run that computes only integers and small tensors, on virtual GPUs and on the CPU (``csrc/hollow.cpp``).

Other kernels are checked and ordered, and their results have the right shapes and take room on the card, but
none on the host. A small result of such a kernel is a guess: 1.0, 0 or False, but True for ``all`` and
0.001 for a norm. Indices that were to be chosen by such values are spread evenly. Each storage remembers what
its values are worth.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from everyrank._core.system.patching import wrap
from everyrank._virtual_gpu import native

MOST_FLOATS = 1 << 14
MOST_HOST_FLOATS = 1 << 20
MOST_INTEGERS = 1 << 24
"""On a GPU. The host's are all computed."""
_MOST_DERIVED = 1 << 21
"""Of floats that may be a mask: those from integers, from zeros and ones, and from `rand`."""

_is_on = False


class Values(enum.IntEnum):
    """A result is no better than the worst of its inputs."""

    COMPUTED = 0
    MIRRORED = 1
    """They rest on an answer that was made up for a rank that does not run."""
    SPREAD = 2
    GUESSED = 3
    ABSENT = 4
    """The bytes hold anything. A small part of them becomes a guess when it is read."""


def begin(on_read: Callable[[str, int, str], object] = lambda *_: None) -> None:
    """For the rest of this process's life.

    `on_read` is told when the host reads values that were not computed, or a shape that follows from them:
    the operator, their `Values`, and the answer if that is a number. What it raises, the main thread raises.
    """
    global _is_on
    _is_on = True
    limits = (ctypes.c_int64 * 4)(MOST_FLOATS, MOST_HOST_FLOATS, MOST_INTEGERS, _MOST_DERIVED)
    native.library().everyrank_allocate_lazily()
    native.library().everyrank_begin_hollow(limits, ctypes.py_object(on_read))

    def around(plain: Any) -> Any:
        def read(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
            if values := values_of(self):
                make_readable(self)
                on_read(plain.__name__, min(values, Values.GUESSED), "")
            return plain(self, *arguments, **keywords)

        return read

    # These read a tensor's bytes without any operator.
    wrap(Tensor, "tolist", around)
    wrap(Tensor, "numpy", around)


def watch_blocks(on_taken: Callable[[int, int, int, list[int]], object]) -> None:
    """It gets each new block's address, bytes and device, and the addresses that were freed before it."""
    native.library().everyrank_watch_blocks(ctypes.py_object(on_taken))


def lend_memory(set_aside: int) -> None:
    """Each card has so many bytes less. Where it has none left it empties its cache, and then goes on."""
    native.library().everyrank_lend_memory(ctypes.c_int64(set_aside))


def has_skipped() -> bool:
    return bool(native.library().everyrank_has_skipped())


def is_large(dtype: torch.dtype, elements: int) -> bool:
    """On a GPU."""
    return elements > (MOST_FLOATS if dtype.is_floating_point or dtype.is_complex else MOST_INTEGERS)


def values_of(tensor: Tensor) -> int:
    return int(native.library().everyrank_values_of(ctypes.c_void_p(tensor._cdata)))


def mark(tensor: Tensor, values: int) -> None:
    """Its whole storage."""
    native.library().everyrank_mark_values(ctypes.c_void_p(tensor._cdata), int(values))


def make_readable(tensor: Tensor) -> None:
    if tensor.numel() <= MOST_FLOATS and values_of(tensor) == Values.ABSENT:
        native.library().everyrank_fill_with_guess(ctypes.c_void_p(tensor._cdata))


def is_beyond(tensor: Tensor) -> bool:
    """Whether a kernel with this tensor is skipped."""
    elements = tensor.numel()
    return elements > MOST_FLOATS and (is_large(tensor.dtype, elements) or values_of(tensor) == Values.ABSENT)


def skips(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> bool:
    """Decides for a kernel that is not torch's own, and marks its results.

    A tensor that is among both may be only read, so it keeps its values unless it is large.
    """
    if not _is_on:
        return False
    skipped = any(map(is_beyond, [*reads, *writes]))
    values = Values.GUESSED if skipped else min(max(map(values_of, reads), default=0), Values.GUESSED)
    for tensor in () if skipped else reads:
        make_readable(tensor)
    for tensor in writes:
        mark(tensor, Values.ABSENT if is_beyond(tensor) else max(values, values_of(tensor)))
    return skipped
