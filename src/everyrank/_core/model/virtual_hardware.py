"""The virtual GPUs of a node, as users ask for them and as the environment passes them on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from everyrank._core.model.cards import CARDS, Card
from everyrank._core.model.option_kinds import UNITS
from everyrank._core.model.options import OPTIONS, default_of
from everyrank._core.model.variables import VIRTUAL_GPUS


class VirtualHardware(NamedTuple):
    """Each field is an option: `virtual_gpus`, and then `virtual_gpu_` with the field's name."""

    gpus: int
    memory: int | None = None
    """The bytes of each, if they are not the card's."""
    model: str = default_of("virtual_gpu_model")
    compiler: str = default_of("virtual_gpu_compiler")

    @property
    def kind(self) -> str:
        return "virtual"

    @property
    def card(self) -> Card:
        return CARDS[self.model]

    @property
    def capacity(self) -> int:
        return self.memory or self.card.memory

    @classmethod
    def checked(cls, *values: object) -> VirtualHardware:
        named = zip(cls._fields, HARDWARE_OPTIONS, values, strict=False)
        given = ((field, name, value) for field, name, value in named if value is not None)
        return cls(**{field: OPTIONS[name].kind.check(name, value) for field, name, value in given})

    @classmethod
    def chosen(cls, choices: Mapping[str, Any], environ: Mapping[str, str]) -> VirtualHardware | None:
        """A process that has virtual GPUs gives them to its worlds, as a machine gives its real ones."""
        if "virtual_gpus" not in choices and not environ.get(VIRTUAL_GPUS):
            return None
        values = {}
        for field, name in zip(cls._fields, HARDWARE_OPTIONS, strict=True):
            if name in choices:
                values[field] = choices[name]
            elif environ.get(VIRTUAL_GPUS) and (text := environ.get(_variable(name))):
                values[field] = OPTIONS[name].kind.check(
                    _variable(name), int(text) if text.isdecimal() else text
                )
        return cls(**values)

    @classmethod
    def inherited(cls, environ: Mapping[str, str]) -> VirtualHardware | None:
        return cls.chosen({}, environ)

    def variables(self) -> dict[str, str]:
        """From which a descendant inherits this."""
        named = zip(HARDWARE_OPTIONS, self, strict=True)
        return {_variable(name): "" if value is None else str(value) for name, value in named}

    def __str__(self) -> str:
        unit = next(unit for unit in ("GiB", "MiB", "KiB", "B") if self.capacity % UNITS[unit.lower()] == 0)
        kind = "GPU" if self.model == default_of("virtual_gpu_model") else self.card.model
        gpus = f"1 virtual {kind}" if self.gpus == 1 else f"{self.gpus} virtual {kind}s"
        return f"{gpus} of {self.capacity // UNITS[unit.lower()]} {unit}"


HARDWARE_OPTIONS = ("virtual_gpus", *(f"virtual_gpu_{field}" for field in VirtualHardware._fields[1:]))


def _variable(option: str) -> str:
    return f"EVERYRANK_{option.upper()}"
