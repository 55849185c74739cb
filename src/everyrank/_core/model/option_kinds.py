"""The kinds of value that options take, each with its check."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from everyrank._core.model.codes import ABOUT_NAMES, CODES
from everyrank._core.model.errors import UsageError
from everyrank._core.model.faults import Fault
from everyrank._core.model.names import unknown
from everyrank._core.model.variables import RANK_VARIABLES

MOST_GPUS = 64
UNITS = {"": 1, "b": 1} | {
    f"{prefix}{unit}": base**power
    for unit, base in (("b", 1000), ("ib", 1024))
    for power, prefix in enumerate("kmgt", 1)
}


class Kind(NamedTuple):
    check: Callable[[str, Any], Any]
    """Takes what to call the value in an error, and the value. Returns it in its one stored form."""
    written: type
    """What a flag, a key or a variable is read as. A `bool` is a switch, and a `list` may be repeated."""
    placeholder: str
    annotation: str


def _whole(name: str, value: object, least: int = 1) -> int:
    if type(value) is not int or value < least:
        fix = f" Write {value} without quotes." if isinstance(value, str) and value.isdigit() else ""
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.{fix}")
    return value


def _sizes(name: str, values: Iterable[object]) -> tuple[int | str, ...]:
    sizes: list[int | str] = []
    for value in values:
        if isinstance(value, list | tuple | range):
            raise UsageError(f"Give sizes one by one, as in ranks(2, 4), not as {value!r}.")
        sizes.append("all" if value == "all" else _whole('A number of ranks, unless it is "all",', value))
    return tuple(dict.fromkeys(sizes))


def _names(name: str, value: object) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not names or not all(isinstance(n, str) and n for n in names):
        raise UsageError(f"{name} must be a name or a list of names, not {value!r}.")
    return tuple(dict.fromkeys(names))


def _codes(name: str, value: object) -> tuple[str, ...]:
    entries = _names(name, value) if value else ()
    for code, colon, pattern in (entry.partition(":") for entry in entries):
        one_of("finding code", (*CODES, "advice")).check(name, code)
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
    return tuple(faults)


def _gpu_count(name: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= MOST_GPUS:
        raise UsageError(f"{name} must be a whole number from 1 to {MOST_GPUS}, not {value!r}.")
    return value


def _bytes(name: str, value: object) -> int:
    size = value
    if isinstance(value, str):
        found = re.fullmatch(r"(\d{1,19}(?:\.\d{1,9})?) ?([a-z]*)", value.strip().lower())
        size = int(float(found[1]) * UNITS.get(found[2], 0)) if found else 0
    if type(size) is not int or not 0 < size < 1 << 62:
        raise UsageError(
            f'{name} must be a number of bytes, or a size such as "2GiB" or "500MB", not {value!r}.'
        )
    return size


def _folder(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be a folder's path, not {value!r}.")
    folder = Path(value).absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        raise UsageError(f"{name} needs a folder, and {existing} is a file. Name another place.")
    return folder


def one_of(what: str, known: Iterable[str], placeholder: str = "NAME") -> Kind:
    def check(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in known:
            raise UsageError(unknown(what, value, known))
        return value

    return Kind(check, str, placeholder, "str")


def text(placeholder: str) -> Kind:
    """Its use is what checks it."""
    return Kind(lambda name, value: value, str, placeholder, "str")


SWITCH = Kind(_switch, bool, "", "bool")
COUNT = Kind(_whole, int, "N", "int")
NUMBER = Kind(partial(_whole, least=0), int, "N", "int")
SECONDS = Kind(_seconds, float, "SECONDS", "float")
SIZES = Kind(_sizes, list, "N", "Sequence[int | str]")
NAMES = Kind(_names, str, "NAME", "str")
MODULES = Kind(_names, list, "MODULE", "Sequence[str]")
FINDING_CODES = Kind(_codes, list, "CODE[:PATTERN]", "str | Sequence[str]")
VARIABLES = Kind(_environment, list, "NAME=VALUE", "Mapping[str, str | os.PathLike[str]]")
FAULTS = Kind(_faults, list, "", "Fault | Sequence[Fault]")
GPU_COUNT = Kind(_gpu_count, int, "N", "int")
BYTES = Kind(_bytes, str, "SIZE", "int | str")
FOLDER = Kind(_folder, str, "DIR", "str | os.PathLike[str]")
