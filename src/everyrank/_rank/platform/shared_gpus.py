"""Finds and leases the card behind a node's shared GPUs. Their own code is imported only on demand."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from everyrank._core.model.errors import UsageError
from everyrank._core.model.shared_hardware import SharedHardware
from everyrank._core.model.variables import SHARED_GPUS, renumbered
from everyrank._rank.platform import numbering, torch_build
from everyrank._rank.platform.devices import device_of
from everyrank._rank.platform.leases import lease_for_ranks

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_GIB = 1 << 30
"""About what a rank's context and NCCL's buffers take."""


@cache
def library() -> Path:
    """Raises UsageError where there can be no shared GPUs."""
    if sys.platform != "linux":
        raise UsageError(f"Shared GPUs need Linux, and this is {sys.platform}.")
    if torch_build.fact("hip"):
        raise UsageError("Shared GPUs have never been tried with ROCm, and need an NVIDIA card.")
    if not torch_build.fact("cuda"):
        raise UsageError(
            f"Shared GPUs need an NVIDIA card, and {torch_build.built_without('CUDA')}. "
            "Virtual GPUs need none."
        )
    from everyrank._virtual_gpu import shared

    return shared.ensure_built()


def cards() -> list[str]:
    """The entries of those that could be shared. A process that has shared GPUs has their card alone."""
    library()
    from everyrank._virtual_gpu import shared

    if os.environ.get(SHARED_GPUS) and shared.CARD in os.environ:
        return [os.environ[shared.CARD]]
    return _visible_cards(os.environ.get(_VISIBLE))


@cache
def _visible_cards(mask: str | None) -> list[str]:
    from everyrank._virtual_gpu import shared

    count = shared.ask_driver()["count"]
    return numbering.entries(device_of("cuda"), count, {} if mask is None else {_VISIBLE: mask}) or ["0"]


def environment(
    hardware: SharedHardware, environ: Mapping[str, str], card: str | None = None
) -> dict[str, str]:
    """What to add to `environ` for these GPUs. With no `card`, it is for a server whose forks get a lease."""
    from everyrank._virtual_gpu import shared

    added = shared.child_environment(library(), hardware.gpus, card or cards()[0], environ)
    return added | renumbered(SHARED_GPUS, hardware.gpus, environ)


@contextmanager
def held(hardware: SharedHardware, *, nodes: int = 1, loopback: bool = True) -> Iterator[dict[str, str]]:
    """Waits for a card and holds it. Yields the variables that give a process the GPUs."""
    from everyrank._virtual_gpu import shared

    with lease_for_ranks("cuda", cards(), 1) as ((card,), marker):
        known = SharedHardware.inherited(os.environ)
        if known is None or known.gpus < hardware.gpus * nodes:
            _check_room(card, hardware.gpus * nodes)
        network = {} if loopback else {shared.ON_CLUSTER: "1"}
        yield environment(hardware, os.environ, card) | marker | network


@cache
def _check_room(card: str, contexts: int) -> None:
    """Once it has passed it is not asked again, since that takes a context of its own."""
    from everyrank._virtual_gpu import shared

    facts = shared.ask_driver(card)
    if facts["exclusive"] and contexts > 1:
        raise UsageError(
            f"Card {card} is in a compute mode that admits one process, so ranks cannot share it. "
            f"Choose another with {_VISIBLE}, or use virtual GPUs."
        )
    if facts["free"] < contexts * _GIB:
        raise UsageError(
            f"{contexts} shared GPUs need about {contexts} GiB, and card {card} has "
            f"{facts['free'] / _GIB:.1f} GiB free. Ask for fewer, end what else uses it, "
            f"or choose another with {_VISIBLE}."
        )
