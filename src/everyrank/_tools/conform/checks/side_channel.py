"""How ranks agree on things without the backend under test."""

from __future__ import annotations

import os
import pickle
from collections.abc import Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


class SideChannel:
    """Goes through the store that the supervisor serves."""

    def __init__(self, rank: int, size: int, name: str) -> None:
        # The supervisor's deadline ends a wait for a rank that never comes, so this one need not.
        client = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            timeout=timedelta(days=1),
            use_libuv=False,
        )
        self._store = dist.PrefixStore(name, client)
        self._rank, self._size = rank, size

    def share(self, topic: str, value: T) -> Sequence[T]:
        """Every rank's value. No topic may be used twice."""
        self._store.set(f"{topic}/{self._rank}", pickle.dumps(value))  # type: ignore[arg-type]
        keys = [f"{topic}/{rank}" for rank in range(self._size)]
        return [pickle.loads(each) for each in self._store.multi_get(keys)]

    def raise_flag(self, name: str) -> None:
        # Unlike `set`, `add` returns only when the store has it.
        self._store.add(name, 1)

    def sees_flag(self, name: str) -> bool:
        return self._store.add(name, 0) > 0
