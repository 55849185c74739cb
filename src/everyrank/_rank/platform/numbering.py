"""Which entry of a visibility variable means which device. They are not always 0 to n-1."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping
from functools import cache

from everyrank._core.model.errors import warn_without_raising
from everyrank._rank.platform import joining, throwaway
from everyrank._rank.platform.definitions import Device
from everyrank._rank.platform.devices import device_of

# ROCm's runtime applies its own list first, and HIP's entries are places in that one.
_BENEATH = {"HIP_VISIBLE_DEVICES": "ROCR_VISIBLE_DEVICES"}


def variables(row: Device) -> list[str]:
    """All that decide which of its devices are visible."""
    return [*row.visible, *(_BENEATH[name] for name in row.visible if name in _BENEATH)]


def entries(row: Device, count: int, values: Mapping[str, str]) -> list[str] | None:
    """What the row's variable calls each of `count` visible devices, by index. None if that is not known.

    `values` are those of its `variables` that are set.
    """
    listed = _split(next((values[name] for name in row.visible if name in values), ""))
    if "ZE_AFFINITY_MASK" in row.visible:
        listed = _intel_gpus(row.name, count, tuple(listed))
    elif not listed:
        listed = _gaudi_modules(count) if "HABANA_VISIBLE_MODULES" in row.visible else _indices(count)
    return listed[:count] if len(set(listed[:count])) == count else None


def identity(row: Device, entry: str, values: Mapping[str, str]) -> str:
    """A name for the device that is the same in processes that see different ones."""
    beneath = _split(next((values.get(_BENEATH[name], "") for name in row.visible if name in _BENEATH), ""))
    return dict(zip(_indices(len(beneath)), beneath, strict=True)).get(entry, entry)


def _split(value: str) -> list[str]:
    return [entry.strip() for entry in value.split(",") if entry.strip()]


def _indices(count: int) -> list[str]:
    return [str(index) for index in range(count)]


@cache
def _gaudi_modules(count: int) -> list[str]:
    """A card keeps the id of its slot in a container that was given only some of the cards."""
    command = ["hl-smi", "-Q", "module_id", "-f", "csv"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=throwaway.TIMEOUT
        )
        found = sorted(filter(str.isdigit, map(str.strip, done.stdout.splitlines())), key=int)
        if len(found) == count:
            return found
        trouble = f"it lists {len(found)} modules"
    except (OSError, subprocess.TimeoutExpired) as error:
        trouble = str(error)
    warn_without_raising(
        f"hl-smi did not give the module ids of the {count} Gaudi cards ({trouble}), so everyrank takes them "
        f"for 0 to {count - 1}. Set HABANA_VISIBLE_MODULES to the right ones."
    )
    return _indices(count)


@cache
def _intel_gpus(name: str, count: int, listed: tuple[str, ...]) -> list[str]:
    """The mask counts an integrated GPU, which torch leaves out wherever it sees a discrete one.

    So an entry is dropped if torch sees the same without it. The driver ignores the order of the mask.
    """

    def seen(mask: list[str]) -> object:
        return throwaway.ask(_seen, name, {"ZE_AFFINITY_MASK": ",".join(mask)})

    kept = sorted(set(listed or _indices(count + 1)), key=lambda e: [*map(int, re.findall(r"\d+", e))])
    try:
        everything = seen(list(listed)) if len(kept) > count else None
        for entry in kept[::-1]:
            if len(kept) > count and seen(rest := [other for other in kept if other != entry]) == everything:
                kept = rest
    except throwaway.NoAnswer:
        return []
    return kept if len(kept) == count else []


def _seen(name: str) -> tuple[int, str]:
    if not os.environ["ZE_AFFINITY_MASK"]:
        del os.environ["ZE_AFFINITY_MASK"]
    row = device_of(name)
    count = joining.count(row)
    return count, row.describe() if count and row.describe else ""
