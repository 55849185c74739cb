"""One real card that a node shows as several GPUs, and the choice between those and virtual ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from everyrank._core.model.errors import UsageError
from everyrank._core.model.options import OPTIONS
from everyrank._core.model.variables import SHARED_GPUS
from everyrank._core.model.virtual_hardware import VirtualHardware


class SharedHardware(NamedTuple):
    gpus: int

    @property
    def kind(self) -> str:
        return "shared"

    @classmethod
    def inherited(cls, environ: Mapping[str, str]) -> SharedHardware | None:
        if not (text := environ.get(SHARED_GPUS)):
            return None
        return cls(OPTIONS["shared_gpus"].kind.check(SHARED_GPUS, int(text) if text.isdecimal() else text))

    def __str__(self) -> str:
        gpus = "1 shared GPU" if self.gpus == 1 else f"{self.gpus} shared GPUs"
        return f"{gpus} of one real card"


Hardware = VirtualHardware | SharedHardware
"""The GPUs that we give each node, in place of those that it has."""


def chosen_hardware(choices: Mapping[str, Any], environ: Mapping[str, str]) -> Hardware | None:
    """What `choices` ask for, or else what the process has. A count of 0 takes that kind away."""
    virtual = None if choices.get("virtual_gpus") == 0 else VirtualHardware.chosen(choices, environ)
    count = choices.get("shared_gpus")
    shared = SharedHardware.inherited(environ) if count is None else SharedHardware(count) if count else None
    if virtual and shared:
        raise UsageError(
            f"Both {virtual} and {shared} were asked for, and a node can have only one kind. "
            "Leave one out. In pytest, --ranks-virtual-gpus=0 or --ranks-shared-gpus=0 takes the run's away."
        )
    return virtual or shared


def inherited_hardware(environ: Mapping[str, str]) -> Hardware | None:
    return chosen_hardware({}, environ)
