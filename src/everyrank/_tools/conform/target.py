"""What is being tested."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from everyrank._core.model.errors import UsageError
from everyrank._core.model.options import At, default_of
from everyrank._core.model.spec import WorldSpec
from everyrank._launch.engines.runner import Runner
from everyrank._tools.conform.cases import Case

SIZES = (2, 3, 4)
LIMIT: float = default_of("timeout", At.CONFORM)
# Beyond this, a sum of different values no longer fits in int8.
_MOST_RANKS = 63


@dataclass(frozen=True)
class Target:
    spec: WorldSpec
    """Its timeout is for starting the ranks."""
    runner: Runner
    limit: float = LIMIT
    """The seconds that one case may take."""
    imports: tuple[str, ...] = ()
    """Modules that register the backend or the device."""

    def script(self, case: Case) -> str:
        """A program that runs `case` alone."""
        given = {
            "backend": self.spec.backend,
            "device": self.spec.device,
            "timeout": self.limit != LIMIT and self.limit,
            "share_devices": self.spec.share_devices,
            "shared_gpus": self.spec.shared and self.spec.shared.gpus,
            "engine": self.spec.engine,
            "imports": list(self.imports),
        }
        keywords = ", ".join(f"{name}={value!r}" for name, value in given.items() if value)
        return f"from everyrank.conformance import repeat\n\nrepeat({case.id!r}, {keywords})\n"


def check_sizes(sizes: Sequence[int]) -> list[int]:
    listed = list(sizes) if isinstance(sizes, list | tuple | range) else []
    if not listed or not all(type(size) is int and 1 <= size <= _MOST_RANKS for size in listed):
        raise UsageError(
            f"ranks is a list of world sizes from 1 to {_MOST_RANKS}, such as [2, 3], not {sizes!r}."
        )
    return list(dict.fromkeys(listed))


def check_limit(limit: float) -> None:
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < math.inf:
        raise UsageError(f"timeout is the seconds that one case may take, such as {LIMIT:g}, not {limit!r}.")


def load(imports: Sequence[str]) -> list[ModuleType]:
    """A module among a job's arguments is imported by the rank as it unpickles them."""
    if isinstance(imports, str):
        raise UsageError(f"imports is a list of modules' names. Write imports=[{imports!r}].")
    try:
        return [import_module(name) for name in imports]
    except (ImportError, TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot import {list(imports)}: {error}. Name a module that is installed or on PYTHONPATH."
        ) from error
