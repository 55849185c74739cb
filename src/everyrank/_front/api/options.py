"""Checks the marker's keywords, for every front end that takes them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from everyrank._core.model.engines import ENGINES
from everyrank._core.model.errors import UsageError
from everyrank._core.model.faults import Fault
from everyrank._core.model.names import unknown
from everyrank._core.model.spec import WorldSpec
from everyrank._core.model.variables import RANK_VARIABLES
from everyrank._core.model.virtual_hardware import VirtualHardware, gpu_count, memory_size
from everyrank._rank import platform
from everyrank._rank.platform import needs
from everyrank._rank.platform.abilities import OPS

CHECK_LEVELS = ("off", "default", "strict", "all")


class Keywords(TypedDict, total=False):
    """Of a call that runs one world."""

    backend: str | None
    device: str | None
    engine: str | None
    timeout: float | None
    check: str | None
    ignore: str | Sequence[str]
    init: bool
    env: Mapping[str, str | os.PathLike[str]] | None
    nodes: int
    same_seed: bool
    share_devices: bool
    faults: Fault | Sequence[Fault]
    virtual_gpus: int | None
    virtual_gpu_memory: int | str | None
    seed: int
    hash_seeds: int
    schedule: int | None
    require: bool


def _whole(name: str, value: object, least: int = 1) -> int:
    if type(value) is not int or value < least:
        fix = f" Write {value} without quotes." if isinstance(value, str) and value.isdigit() else ""
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.{fix}")
    return value


def _size(value: object) -> int | str:
    if isinstance(value, list | tuple | range):
        raise UsageError(f"Give sizes one by one, as in ranks(2, 4), not as {value!r}.")
    return "all" if value == "all" else _whole('A number of ranks, unless it is "all",', value)


def _one_of(kind: str, known: Iterable[str]) -> Callable[[str, object], str]:
    def check(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in known:
            raise UsageError(unknown(kind, value, known))
        return value

    return check


def _names(name: str, value: object) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not names or not all(isinstance(n, str) and n for n in names):
        raise UsageError(f"{name} must be a name or a list of names, not {value!r}.")
    return tuple(dict.fromkeys(names))


def _codes(name: str, value: object) -> tuple[str, ...]:
    from everyrank._core.model.codes import ABOUT_NAMES, CODES

    entries = _names(name, value) if value else ()
    for code, colon, pattern in (entry.partition(":") for entry in entries):
        _one_of("finding code", (*CODES, "advice"))(name, code)
        if colon and code not in ABOUT_NAMES:
            raise UsageError(f"{code} takes no pattern. These codes do: {', '.join(ABOUT_NAMES)}.")
        if colon and not pattern:
            raise UsageError(f"Write a pattern after '{code}:', such as 'experts.*', or leave out the colon.")
    return entries


def _seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise UsageError(f"{name} must be a positive number of seconds, or math.inf for none, not {value!r}.")
    return float(value) if value < 1e9 else math.inf


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return value


def _environment(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise UsageError(f'{name} must be a dict, such as {{"NAME": "value"}}, not {value!r}.')
    checked = {}
    for key, given in value.items():
        text = os.fspath(given) if isinstance(given, os.PathLike) else given
        if (
            not (isinstance(key, str) and isinstance(text, str))
            or not key
            or "=" in key
            or "\0" in key + text
        ):
            raise UsageError(f"{name} takes names and values that are strings, not {key!r}: {given!r}.")
        if key in RANK_VARIABLES:
            raise UsageError(
                f"{name} cannot set {key}, which everyrank sets for each rank. Set it in the test."
            )
        checked[key] = text
    return checked


def _faults(name: str, value: object) -> tuple[Fault, ...]:
    faults = (value,) if isinstance(value, Fault) else value
    if not isinstance(faults, list | tuple) or not all(isinstance(fault, Fault) for fault in faults):
        raise UsageError(
            f'{name} takes an everyrank.Fault, such as Fault("kill", rank=1), or a list, not {value!r}.'
        )
    for fault in faults:
        if fault.op is not None and fault.op not in OPS:
            raise UsageError(unknown("operation", fault.op, OPS))
    return tuple(faults)


_MARKER_KEYWORDS: dict[str, Callable[[str, object], object]] = {
    "backend": _names,
    "device": _names,
    "engine": _one_of("engine", ENGINES),
    "timeout": _seconds,
    "check": _one_of("level of checking", CHECK_LEVELS),
    "ignore": _codes,
    "init": _switch,
    "env": _environment,
    "nodes": _whole,
    "same_seed": _switch,
    "share_devices": _switch,
    "faults": _faults,
    "virtual_gpus": gpu_count,
    "virtual_gpu_memory": memory_size,
}
_RUN_WIDE: dict[str, Callable[[str, object], object]] = {
    "seed": lambda name, value: _whole(name, value, least=0),
    "hash_seeds": _whole,
    "require": _switch,
    "schedule": _whole,
}


def checked(
    sizes: Iterable[object], keywords: Mapping[str, object], *, run_wide: bool = False
) -> dict[str, Any]:
    """The choices that one marker or call makes. None is no choice; the sizes are under `sizes`."""
    known = {**_MARKER_KEYWORDS, **(_RUN_WIDE if run_wide else {})}
    choices: dict[str, Any] = {}
    for name, value in keywords.items():
        if name not in known:
            sized = " The number of ranks needs no keyword: ranks(2)." if "size" in name else ""
            raise UsageError(unknown("keyword", name, known) + sized)
        if value is not None:
            choices[name] = known[name](name, value)
    if given := tuple(dict.fromkeys(map(_size, sizes))):
        choices["sizes"] = given
    return choices


@dataclass(frozen=True)
class Variant:
    """One of the tests that a marker makes."""

    size: int | str
    device: str
    backend: str
    label: str


def variants(choices: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[Variant]:
    devices, backends = choices.get("device"), choices.get("backend")
    if "virtual_gpus" in choices:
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
        for size in choices.get("sizes") or defaults.get("sizes", (2,))
        for pair in found
    ]


def spec_of(variant: Variant, choices: Mapping[str, Any], defaults: Mapping[str, Any]) -> WorldSpec:
    fields = {**defaults, **choices, "device": variant.device, "backend": variant.backend}
    fields.pop("sizes", None)
    virtual = _virtual_hardware(fields.pop("virtual_gpus", None), fields.pop("virtual_gpu_memory", None))
    if isinstance(variant.size, int):
        size = variant.size
    elif "virtual_gpus" in choices:
        size = max(2, choices["virtual_gpus"] * fields.get("nodes", 1))
    else:
        size = platform.all_ranks(variant.device)
    spec = WorldSpec(**fields, size=size, virtual=virtual)
    engine = spec.engine or "fork"
    if size > ENGINES[engine].most_ranks:
        raise UsageError(
            f"The {engine} engine starts at most {ENGINES[engine].most_ranks} ranks, not {size}. Use fewer."
        )
    if size % spec.nodes:
        raise UsageError(
            f"{size} ranks cannot be spread evenly over nodes={spec.nodes}. Use a multiple of it."
        )
    if beyond := [fault for fault in spec.faults if fault.rank >= size]:
        raise UsageError(f"The {beyond[0]} needs more than {size} ranks.")
    if spec.faults and not ENGINES[engine].faults:
        raise UsageError("Faults need ranks that are processes. Use the fork engine for this test.")
    if "virtual_gpus" in choices and not ENGINES[engine].virtual_gpus:
        raise UsageError("Virtual GPUs need ranks that are processes. Use the fork engine for this test.")
    if "virtual_gpus" in choices and (lack := needs.too_few_virtual(spec)):
        raise UsageError(f"The world {lack}. Raise virtual_gpus, or use fewer ranks.")
    if "virtual_gpu_memory" in choices and virtual is None and variant.device != "cuda":
        raise UsageError("virtual_gpu_memory limits virtual GPUs. Ask for them too, with virtual_gpus=2.")
    return spec


def _virtual_hardware(gpus: int | None, memory: int | None) -> VirtualHardware | None:
    """A process that has virtual GPUs gives them to its worlds, as a machine gives its real ones."""
    inherited = VirtualHardware.inherited(os.environ) or VirtualHardware(0)
    hardware = VirtualHardware(gpus or inherited.gpus, memory or inherited.memory)
    return hardware if hardware.gpus else None


def make_spec(size: object, defaults: Mapping[str, Any] | None = None, **keywords: object) -> WorldSpec:
    """For front ends that run one world."""
    choices = checked([size], keywords, run_wide=True)
    found = variants(choices, defaults or {})
    if len(found) > 1:
        raise UsageError("One call runs one world, so name one device and one backend.")
    return spec_of(found[0], choices, defaults or {})
