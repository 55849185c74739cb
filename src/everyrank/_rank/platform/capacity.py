"""What there is to run on: this machine, or the cluster that this process leads."""

from __future__ import annotations

import os
from typing import Protocol

from everyrank._core.model.spec import WorldSpec
from everyrank._rank.platform import needs


class Capacity(Protocol):
    def all_ranks(self, device: str) -> int: ...

    def missing(self, spec: WorldSpec) -> str | None: ...


clusters: dict[int, Capacity] = {}
"""By the id of the leading process: a forked child has its own machine and no more."""


def all_ranks(device: str) -> int:
    """The size of ``ranks("all")``."""
    return clusters.get(os.getpid(), needs).all_ranks(device)


def missing(spec: WorldSpec) -> str | None:
    """Why the world cannot run here, or None if it can."""
    return clusters.get(os.getpid(), needs).missing(spec)
