"""Turns a tensor, a number, a generator or a batch into a reading."""

from __future__ import annotations

import ctypes
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from everyrank._tools.parity.pieces import Values
from everyrank._tools.parity.shards import shard_of
from everyrank._tools.resume.trace import Reading

_SUMS = 251
"""A prime, so that no sum follows a column of a matrix."""
_BLOCK = 128
"""So many rows of them at a time stay in the cache."""


def _content(tensor: torch.Tensor) -> Any:
    """Of a contiguous tensor on the CPU, which must outlive the result."""
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().cpu().contiguous()


def read_number(number: object) -> Reading:
    # Loading may turn a number into a tensor, or an int into a float.
    if isinstance(number, bool):
        return Reading(number, str(number))
    text = repr(float(number)).removesuffix(".0") if isinstance(number, int | float) else repr(number)
    return Reading(zlib.crc32(text.encode()), text)


class Reader:
    """With a `folder`, it keeps each tensor's values there."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self.keeps_values = folder, folder is not None

    def read(self, value: object, *, sketch: bool = False) -> Reading | None:
        """None for what has no values on this rank, or is neither a tensor nor a number."""
        if not isinstance(value, torch.Tensor):
            return read_number(value) if isinstance(value, int | float) else None
        if (shard := shard_of(value)) is None or not shard.tensor.numel():
            return None
        data = _on_host(shard.tensor)
        if not data.ndim and not sketch:
            return read_number(data.item())
        if data.is_complex():
            data, shard = torch.view_as_real(data), shard._replace(placement=None)
        return Reading(
            xxh3_64_intdigest(_content(data)),
            head=tuple(data.view(-1)[:16].tolist()),
            sketch=_sketch(data) if sketch else b"",
            values=Values.save(data, self._folder) if self._folder else None,
            placement=shard.placement if self._folder else None,
        )

    def parts(self, tensor: torch.Tensor) -> list[int]:
        """The digest of an input, or where values are kept, of each of its rows."""
        if (shard := shard_of(tensor)) is None:
            return []
        data = _on_host(shard.tensor)
        rows = [data] if not self.keeps_values else data if data.ndim > 1 else []
        return [xxh3_64_intdigest(_content(row)) for row in rows]


def digest_of(plain: object) -> int:
    return zlib.crc32(repr(plain).encode())


def coarsest_dtype(reading: Reading) -> str:
    """That holds its values, if they are enough to tell."""
    some = torch.tensor(reading.head, dtype=torch.float64, device="cpu")
    for dtype in (torch.bfloat16, torch.float16, torch.float32) if len(set(reading.head)) > 1 else ():
        if torch.equal(some.to(dtype).double(), some):
            return str(dtype).removeprefix("torch.")
    return ""


def _sketch(data: torch.Tensor) -> bytes:
    sums = torch.zeros(min(data.numel(), _SUMS), dtype=torch.float64, device="cpu")
    rest = data.numel() % len(sums)
    sums[:rest] = data.view(-1)[:rest]
    for block in data.view(-1)[rest:].view(-1, len(sums)).split(_BLOCK):
        sums += block.double().sum(0)
    return bytes(_content(sums))


def sketched(reading: Reading) -> torch.Tensor:
    return torch.frombuffer(bytearray(reading.sketch), dtype=torch.float64)


def shared_generators() -> Iterator[tuple[str, Callable[[], object]]]:
    """The name of each, and what gives its state."""
    yield "torch's CPU generator", torch.get_rng_state
    if (accelerator := _accelerator()) is not None:
        yield f"torch's {accelerator.__name__.rpartition('.')[2]} generator", accelerator.get_rng_state
    yield "Python's random", random.getstate
    if numpy := sys.modules.get("numpy.random"):
        yield "numpy.random", numpy.get_state


def _accelerator() -> Any:
    for name in ("cuda", "xpu"):
        if (module := getattr(torch, name)).is_initialized():
            return module
    return None


def state_getter(value: Any) -> Callable[[], object] | None:
    """If it is a generator."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if kind is torch.Generator or (numpy and kind is numpy.RandomState):
        return value.get_state  # type: ignore[no-any-return]
    if numpy and kind is numpy.Generator:
        return partial(getattr, value.bit_generator, "state")
    return value.getstate if kind is random.Random else None


def read_generator(get_state: Callable[[], object]) -> Reading:
    state = get_state()
    return Reading(zlib.crc32(_content(state) if isinstance(state, torch.Tensor) else pickle.dumps(state)))
