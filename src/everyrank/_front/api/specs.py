"""Turns checked choices into the worlds to run, for every front end."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from everyrank._core.model.engines import ENGINES
from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._core.model.options import OPTIONS, At, Option, checked
from everyrank._core.model.shared_hardware import SharedHardware, chosen_hardware
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.virtual_hardware import HARDWARE_OPTIONS, VirtualHardware
from everyrank._rank import platform
from everyrank._rank.platform import needs
from everyrank._rank.platform.abilities import OPS


@dataclass(frozen=True)
class Variant:
    """One of the tests that a marker makes."""

    size: int | str
    device: str
    backend: str
    label: str


def own_gpus(choices: Mapping[str, Any]) -> str | None:
    """The keyword by which a test asks for GPUs of its own, if it does."""
    return next((name for name in ("virtual_gpus", "shared_gpus") if choices.get(name)), None)


def variants(choices: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Variant]:
    devices, backends = choices.get("device"), choices.get("backend")
    if own_gpus(choices):
        devices = tuple("cuda" if name == "auto" else name for name in devices or ("auto",))
    try:
        found = platform.pairs(devices or defaults.get("device"), backends or defaults.get("backend"))
    except UsageError:
        if not devices and not backends:
            raise
        # A default is for tests that name none, so it gives way where it does not fit. A misspelt one raises.
        platform.pairs(
            None if devices else defaults.get("device"), None if backends else defaults.get("backend")
        )
        found = platform.pairs(devices, backends)
    listed = [len(choices.get(name) or defaults.get(name, ())) > 1 for name in ("device", "backend")]
    return [
        Variant(
            size,
            *pair,
            "-".join((f"ranks{size}", *(n for n, shown in zip(pair, listed, strict=True) if shown))),
        )
        for size in choices.get("sizes") or defaults.get("sizes", (OPTIONS["sizes"].default,))
        for pair in found
    ]


def spec_of(variant: Variant, choices: Mapping[str, Any], defaults: Mapping[str, Any]) -> WorldSpec:
    fields = {**defaults, **choices, "device": variant.device, "backend": variant.backend}
    hardware = chosen_hardware(fields, os.environ)
    virtual = hardware if isinstance(hardware, VirtualHardware) else None
    shared = hardware if isinstance(hardware, SharedHardware) else None
    own = own_gpus(choices)
    for name in ("sizes", "shared_gpus", *HARDWARE_OPTIONS):
        fields.pop(name, None)
    if isinstance(variant.size, int):
        size = variant.size
    elif own:
        size = max(2, choices[own] * fields.get("nodes", 1))
    else:
        size = platform.all_ranks(variant.device)
    spec = WorldSpec(**fields, size=size, virtual=virtual, shared=shared)
    if not own and needs.wants_one_card(spec) and platform.missing(spec):
        spec = replace(spec, shared=SharedHardware(spec.local_size))
    engine = spec.engine or "fork"
    if size > ENGINES[engine].most_ranks:
        raise UsageError(
            f"The {engine} engine starts at most {ENGINES[engine].most_ranks} ranks, not {size}. Use fewer."
        )
    if size % spec.nodes:
        raise UsageError(
            f"{size} ranks cannot be spread evenly over nodes={spec.nodes}. Use a multiple of it."
        )
    if odd := [fault.op for fault in spec.faults if fault.op is not None and fault.op not in OPS]:
        raise UsageError(unknown("operation", odd[0], OPS))
    if beyond := [fault for fault in spec.faults if fault.rank >= size]:
        raise UsageError(f"The {beyond[0]} needs more than {size} ranks.")
    if spec.faults and not ENGINES[engine].faults:
        raise UsageError("Faults need ranks that are processes. Use the fork engine for this test.")
    if own and not ENGINES[engine].virtual_gpus:
        kind = own.removesuffix("_gpus").capitalize()
        raise UsageError(f"{kind} GPUs need ranks that are processes. Use the fork engine for this test.")
    if own == "shared_gpus" and variant.device == "rocm":
        raise UsageError('Shared GPUs have never been tried with ROCm. Use device="cuda", on an NVIDIA card.')
    if own and (lack := needs.too_few_given(spec)):
        raise UsageError(f"The world {lack}. Raise {own}, or use fewer ranks.")
    if virtual is None and variant.device != "cuda":
        refuse_hardware_options(choices, lambda option: option.name, "virtual_gpus=2")
    return spec


def refuse_hardware_options(choices: Mapping[str, Any], spell: Callable[[Option], str], fix: str) -> None:
    """For a run with no virtual GPUs, in which those options would have no effect."""
    for name in HARDWARE_OPTIONS:
        if name in choices:
            raise UsageError(f"{spell(OPTIONS[name])} describes virtual GPUs. Ask for them too, with {fix}.")


def make_spec(size: object, defaults: Mapping[str, Any] | None = None, **keywords: object) -> WorldSpec:
    """For front ends that run one world."""
    choices = checked([size], keywords, At.CALL)
    found = variants(choices, defaults or {})
    if len(found) > 1:
        raise UsageError("One call runs one world, so name one device and one backend.")
    return spec_of(found[0], choices, defaults or {})
