"""What this machine has. Each question is put once to a throwaway process."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from everyrank._core.model.shared_hardware import inherited_hardware
from everyrank._rank.platform import joining, numbering, throwaway, torch_build
from everyrank._rank.platform.backends import GLOO, backend_of, listed_backend
from everyrank._rank.platform.definitions import Device
from everyrank._rank.platform.devices import CPU, device_names, device_of, listed_device
from everyrank._rank.platform.runtimes import initialised


@dataclass(frozen=True)
class Survey:
    count: int
    """How many devices there are. For a backend, 1 if it can run."""
    why_none: str = ""
    broken: bool = False
    """The probe gave no answer, which is not the same as an answer of none."""


def visibility(row: Device, env: Mapping[str, str]) -> dict[str, str]:
    """Those of the device's visibility variables that are set, in `env` or else in this process."""
    values = {name: env.get(name, os.environ.get(name)) for name in numbering.variables(row)}
    return {name: value for name, value in values.items() if value is not None}


def survey_device(name: str, env: Mapping[str, str] | None = None) -> Survey:
    if name == CPU.name:
        return Survey(1)
    if name == "cuda" and (hardware := inherited_hardware(os.environ)):
        return Survey(hardware.gpus)
    return _survey_device(name, tuple(visibility(device_of(name), env or {}).items()))


@cache
def _survey_device(name: str, visible: tuple[tuple[str, str], ...]) -> Survey:
    row = device_of(name)
    if row.absent and (reason := row.absent()):
        return Survey(0, reason)
    if listed_device(name) is None and initialised():
        # A new interpreter would not know this device, and this process has started a runtime already.
        return Survey(_count(name))
    try:
        return Survey(throwaway.ask(_count, name, dict(visible)))
    except throwaway.NoAnswer as error:
        return Survey(0, str(error), broken=True)


def _count(name: str) -> int:
    return int(joining.count(device_of(name)))


@cache
def survey_backend(name: str) -> Survey:
    """Whether one backend, not a pairing, can run here."""
    row = backend_of(name)
    if row is GLOO or listed_backend(name) is None:  # Registered with torch, so it is here.
        return Survey(1)
    try:
        reason = throwaway.ask(_probe, name, {})
    except throwaway.NoAnswer as error:
        return Survey(0, str(error), broken=True)
    if not reason and row.launcher and not shutil.which(row.launcher):
        reason = f"{row.launcher}, which starts its ranks, is not on PATH"
    return Survey(0, reason) if reason else Survey(1)


def _probe(name: str) -> str | None:
    import torch.distributed as dist

    row = backend_of(name)
    if row.probe:
        return row.probe()
    _load_with_device(name)
    if dist.is_backend_available(row.torch_name):
        return None
    return (
        torch_build.built_without(row.torch_name)
        if row.load is None
        else "torch does not know it once loaded"
    )


def _load_with_device(name: str) -> None:
    row = backend_of(name)
    if row.devices[0] in device_names():
        joining.load(device_of(row.devices[0]))
    joining.load(row)


def describe_device(name: str) -> str:
    """A few words on a device that this machine has."""
    return _described(_describe_device, name) if device_of(name).describe else ""


def describe_backend(name: str) -> str:
    """A few words on which implementation of a backend this machine has."""
    return _described(_describe_backend, name) if backend_of(name).describe else ""


def _described(function: Callable[[str], str], name: str) -> str:
    try:
        return str(throwaway.ask(function, name, {}))
    except throwaway.NoAnswer as error:
        return f"no description: {error}"


def _describe_device(name: str) -> str:
    row = device_of(name)
    joining.load(row)
    return row.describe() if row.describe else ""


def _describe_backend(name: str) -> str:
    row = backend_of(name)
    _load_with_device(name)
    return row.describe() if row.describe else ""
