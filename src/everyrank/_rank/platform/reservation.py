"""What a world holds while its ranks live: devices, and whatever its backend needs set up."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from everyrank._core.model.errors import WorldSkipped
from everyrank._core.model.spec import WorldSpec
from everyrank._rank.platform import numbering, shared_gpus
from everyrank._rank.platform.backends import backend_of
from everyrank._rank.platform.devices import CPU, device_of
from everyrank._rank.platform.leases import lease_for_ranks
from everyrank._rank.platform.needs import device_count, missing
from everyrank._rank.platform.network import loopback_defaults
from everyrank._rank.platform.probes import survey_device, visibility


@dataclass(frozen=True)
class Reservation:
    env: dict[str, str]
    """Variables for every rank. The world's own `env` goes on top."""
    indices: tuple[int | None, ...]
    """Each rank's device index, as the rank sees it. None on the CPU."""


@contextmanager
def reserve(spec: WorldSpec, *, loopback: bool = True) -> Iterator[Reservation]:
    """Wait for the world's devices and hold them. Pass ``loopback=False`` for a world that spans machines."""
    if reason := missing(spec):
        raise WorldSkipped(reason)
    env = loopback_defaults() if loopback else {}
    if spec.device == CPU.name:
        # Without this, Accelerate reports a world of one.
        env["ACCELERATE_USE_CPU"] = os.environ.get("ACCELERATE_USE_CPU", "true")
    indices: tuple[int | None, ...] = (None,) * spec.size
    with ExitStack() as stack:
        if spec.shared is not None:
            env.update(
                stack.enter_context(shared_gpus.held(spec.shared, nodes=spec.nodes, loopback=loopback))
            )
        if spec.device == "cuda" and spec.hardware is not None:
            # Each world has all of these to itself.
            if not spec.script:
                indices = tuple(rank % spec.local_size % device_count(spec) for rank in range(spec.size))
        elif spec.device != CPU.name:
            devices = stack.enter_context(_devices(spec))
            env.update(devices.env)
            indices = devices.indices
        if environment := backend_of(spec.backend).environment:
            env.update(stack.enter_context(environment()))
        yield Reservation({name: value for name, value in env.items() if name not in spec.env}, indices)


@contextmanager
def _devices(spec: WorldSpec) -> Iterator[Reservation]:
    row = device_of(spec.device)
    count = survey_device(spec.device, spec.env).count
    variables = visibility(row, spec.env)
    # A device goes by its entry in the variable, which is the same in every process; its index is not.
    entries = numbering.entries(row, count, variables)
    names = [numbering.identity(row, entry, variables) for entry in entries or map(str, range(count))]
    needed = min(spec.size, count)
    with lease_for_ranks(row.torch_type, names, needed) as (chosen, env):
        seen = [names.index(name) for name in chosen]
        if row.visible and entries and not spec.env.keys() & set(row.visible):
            # Then `cuda:{LOCAL_RANK}` is the rank's own device, as it is under torchrun.
            narrowed = [row.visible[0], *(name for name in row.visible if name in variables)]
            env.update(dict.fromkeys(narrowed, ",".join(entries[index] for index in seen)))
            seen = list(range(needed))
        yield Reservation(env, tuple(seen[rank % needed] for rank in range(spec.size)))
