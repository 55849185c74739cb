"""The collectives on Python objects."""

from __future__ import annotations

import pickle
import random
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from everyrank._tools.conform.checks.pairs import around_ring
from everyrank._tools.conform.checks.running_case import RunningCase, WrongResult


def _objects(t: RunningCase) -> list[Any]:
    """One for each rank, and no two of the same size."""
    if t.case.layout == "empty":
        return [[(), "", None][rank % 3] for rank in range(t.size)]
    length = 300_007 if t.case.layout == "large" else 11
    source = random.Random(t.topic)
    return [{"rank": rank, "bytes": source.randbytes(length + 13 * rank)} for rank in t.members]


@contextmanager
def _receiving(expected: list[Any]) -> Iterator[list[Any]]:
    received: list[Any] = ["nothing arrived"] * len(expected)
    try:
        yield received
    except (pickle.UnpicklingError, EOFError, UnicodeDecodeError) as error:
        raise WrongResult(f"the bytes that arrived are no object: {error}") from error
    if received != expected:
        raise WrongResult(f"got {reprlib.repr(received)}, expected {reprlib.repr(expected)}")


def all_gather_object(t: RunningCase) -> None:
    objects = _objects(t)
    with _receiving(objects) as received:
        dist.all_gather_object(received, objects[t.rank], t.group)


def gather_object(t: RunningCase) -> None:
    objects = _objects(t)
    with _receiving(objects if t.rank == t.root else []) as received:
        dist.gather_object(objects[t.rank], received or None, t.world_root, t.group)


def broadcast_object_list(t: RunningCase) -> None:
    objects = _objects(t)
    with _receiving(objects) as received:
        if t.rank == t.root:
            received[:] = objects
        dist.broadcast_object_list(received, t.world_root, t.group)


def scatter_object_list(t: RunningCase) -> None:
    objects = _objects(t)
    with _receiving([objects[t.rank]]) as received:
        dist.scatter_object_list(received, objects if t.rank == t.root else None, t.world_root, t.group)


def send_recv_object_list(t: RunningCase) -> None:
    objects = _objects(t)
    with _receiving([objects[t.rank - 1], t.members[t.rank - 1]]) as received:
        around_ring(
            t,
            lambda peer: dist.send_object_list([objects[t.rank], t.context.rank], peer, t.group),
            lambda peer: dist.recv_object_list(received, peer, t.group),
        )
