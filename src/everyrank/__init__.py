"""Write a distributed PyTorch test once and run it on every rank."""

# pytest imports this package in every project that has it installed, so each name is loaded on first use.

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from everyrank._frontends.once import once
    from everyrank._frontends.run import run
    from everyrank._frontends.testcase import DistributedTestCase
    from everyrank._model.errors import (
        FindingWarning,
        RankCrashedError,
        RankFailedError,
        UsageError,
        WorldError,
        WorldSkipped,
        WorldTimeoutError,
    )
    from everyrank._platform.rows import Backend, Device
    from everyrank._rank.world import World, current_world

__all__ = [
    "Backend",
    "Device",
    "DistributedTestCase",
    "FindingWarning",
    "RankCrashedError",
    "RankFailedError",
    "UsageError",
    "World",
    "WorldError",
    "WorldSkipped",
    "WorldTimeoutError",
    "current_world",
    "once",
    "run",
]

_HOMES = {
    "_frontends.once": ("once",),
    "_frontends.run": ("run",),
    "_frontends.testcase": ("DistributedTestCase",),
    "_platform.rows": ("Backend", "Device"),
    "_rank.world": ("World", "current_world"),
}

if not _TYPE_CHECKING:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'everyrank' has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names), "_model.errors")
        value = globals()[name] = getattr(_import_module(f"everyrank.{home}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
