"""What a rank says about one call. Ranks are always numbered as in the world."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

UNCHECKED = -1
"""The epoch of a group whose members may not be our ranks: a fake one, or one with a store of its own."""
GATE = -2
"""The epoch of the harness's own meeting points."""

IMAGINARY = ("fake", "threaded")
"""Backends whose ranks are not processes."""

PATIENCE = 60.0
"""A wait with a shorter timeout than this is left to time out, because the test may expect that."""

POINT_TO_POINT = frozenset({"send", "recv"})


@dataclass(frozen=True)
class Group:
    """Names repeat between ranks and between inits, so all of the fields together identify a group."""

    epoch: int
    """Which of the test's default groups it descends from."""
    name: str
    members: tuple[int, ...]
    backend: str
    """A group with one backend for each device keeps a separate order of calls in each."""
    default: bool = False

    @property
    def nccl_like(self) -> bool:
        """Calls are queued on a device and pair by order alone, and no error tells that a peer has gone."""
        return "ccl" in self.backend

    @cached_property
    def _hash(self) -> int:
        # Integers hash alike in every interpreter, so the cached value may travel with the group.
        return hash((self.epoch, self.members, *self.name.encode()))

    def __hash__(self) -> int:
        return self._hash


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} in {self.function}"


class Site(NamedTuple):
    """Where a call came from."""

    lines: tuple[Line, ...] = ()
    """The user's own line, then its nearest callers."""
    api: str = ""
    """The function of `torch.distributed` that was called, such as ``all_gather_object``."""
    via: str = ""
    """The library code between that function and the user's line."""
    handling: str = ""
    """The exception that the rank was handling."""


class Call(NamedTuple):
    op: str
    """Forms that a backend can pair share a name: ``all_gather`` covers lists, tensors and coalescing."""
    group: Group
    site: Site = Site()
    dtype: str = ""
    shapes: tuple[tuple[int, ...], ...] = ()
    """Of the tensors as the caller would recognise them."""
    counts: tuple[int, ...] = ()
    """The numbers of elements, which all ranks must agree on."""
    reduce: str = ""
    """Empty also where torch does not tell."""
    peer: int | None = None
    """The root, or the other end of a send. None in a receive from any rank."""
    tag: int = 0
    sends: tuple[int, ...] = ()
    """For ``all_to_all``: the elements for each member, or one number if all splits are equal."""
    receives: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    """Of a tensor that is not contiguous, where the backend reads raw memory."""
    misfilled: bool = False
    """The backend gets this layout wrong whatever the other ranks pass."""
    nbytes: int = 0
    timeout: float = math.inf
    blocks: bool = False
    """torch waits for it at once. False also where torch does not tell."""
    split_off: bool = False
    """For ``new_group``: it is split off the default group's communicator, which takes every rank."""


def share(splits: tuple[int, ...], place: int) -> int:
    """What `Call.sends` or `Call.receives` holds for the member at `place`."""
    return splits[place % len(splits)]
