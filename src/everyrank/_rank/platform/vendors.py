"""Rows that installed packages add to the tables. A row is imported only when its name is asked for."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, TypeVar

from everyrank._core.model.errors import UsageError
from everyrank._rank.platform.definitions import Backend, Device

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Row = TypeVar("Row", Device, Backend)
GROUPS = {Device: "everyrank.devices", Backend: "everyrank.backends"}


@cache
def _published(group: str) -> dict[str, list[EntryPoint]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for entry in entry_points(group=group):
        found.setdefault(entry.name, []).append(entry)
    return found


def names(kind: type[Row]) -> list[str]:
    return sorted(_published(GROUPS[kind]))


def row(kind: type[Row], name: str) -> Row | None:
    """The row that a package has published under `name`, if any has."""
    entries = _published(GROUPS[kind]).get(name)
    if not entries:
        return None
    subject = f"The {kind.__name__.lower()} {name!r}"
    packages = " and ".join(entry.dist.name if entry.dist else entry.value for entry in entries)
    if len({entry.value for entry in entries}) > 1:
        raise UsageError(f"{subject} is published by {packages}. Uninstall all but one.")
    try:
        found = entries[0].load()
    except Exception as error:
        raise UsageError(
            f"{subject} could not be loaded from {entries[0].value}: {type(error).__name__}: {error}\n"
            f"Repair or uninstall {packages}."
        ) from error
    if not isinstance(found, kind) or found.name != name:
        raise UsageError(
            f"{subject} of {packages} must be an everyrank.{kind.__name__} named {name!r}, "
            f"but {entries[0].value} is {found!r}."
        )
    return found
