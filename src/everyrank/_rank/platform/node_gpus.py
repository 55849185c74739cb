"""The GPUs that we give a node, whether they are virtual or shared."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from everyrank._core.model.shared_hardware import Hardware, SharedHardware
from everyrank._rank.platform import shared_gpus, virtual_gpus

Uncaptured = Callable[[], AbstractContextManager[object]]


def prepare(hardware: Hardware, uncaptured: Uncaptured = nullcontext) -> None:
    """Compiles what they need. Raises UsageError where there can be none."""
    if isinstance(hardware, SharedHardware):
        shared_gpus.cards()
    else:
        virtual_gpus.build(uncaptured)


def environment(hardware: Hardware | None, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ` for a server whose forks are to have this hardware."""
    if isinstance(hardware, SharedHardware):
        return shared_gpus.environment(hardware, environ)
    return virtual_gpus.environment(hardware, environ)


@contextmanager
def for_descendants(
    hardware: Hardware | None, check: str, ignore: Iterable[str], uncaptured: Uncaptured = nullcontext
) -> Iterator[dict[str, str]]:
    """Yields the variables with which all that this process starts has them, until the block ends."""
    if hardware is None:
        yield {}
    elif isinstance(hardware, SharedHardware):
        with shared_gpus.held(hardware) as variables:
            yield variables
    else:
        virtual_gpus.build(uncaptured)
        yield virtual_gpus.environment(hardware, os.environ) | virtual_gpus.ignoring(check, ignore)
