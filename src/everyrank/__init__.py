"""Write a distributed PyTorch test once and run it on every rank.

PYTEST_DONT_REWRITE: or pytest would warn where a program imports this before it calls ``pytest.main()``.
"""

# pytest imports this package in every project that has it installed, so each name is loaded on first use.

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from everyrank._core.model.errors import (
        FindingWarning,
        RankCrashedError,
        RankFailedError,
        UsageError,
        WorldError,
        WorldSkipped,
        WorldTimeoutError,
    )
    from everyrank._core.model.faults import Fault
    from everyrank._core.model.findings import Finding
    from everyrank._core.model.outcomes import Outcome
    from everyrank._front.api.fit import Peak, assert_fits
    from everyrank._front.api.invariance import assert_size_invariant
    from everyrank._front.api.once import once
    from everyrank._front.api.parity import assert_parity
    from everyrank._front.api.resume import assert_resumes
    from everyrank._front.api.run import run
    from everyrank._front.api.script import run_script
    from everyrank._front.api.testcase import DistributedTestCase
    from everyrank._rank.assertions.compiled import Compiled, assert_compiles
    from everyrank._rank.assertions.recording import record
    from everyrank._rank.assertions.same import assert_same
    from everyrank._rank.assertions.traffic import Collective, collectives
    from everyrank._rank.platform.definitions import Backend, Device
    from everyrank._rank.worker.world import World, current_world

__version__ = "0.2.0"

__all__ = [
    "Backend",
    "Collective",
    "Compiled",
    "Device",
    "DistributedTestCase",
    "Fault",
    "Finding",
    "FindingWarning",
    "Outcome",
    "Peak",
    "RankCrashedError",
    "RankFailedError",
    "UsageError",
    "World",
    "WorldError",
    "WorldSkipped",
    "WorldTimeoutError",
    "assert_compiles",
    "assert_fits",
    "assert_parity",
    "assert_resumes",
    "assert_same",
    "assert_size_invariant",
    "collectives",
    "current_world",
    "once",
    "record",
    "run",
    "run_script",
]

_HOMES = {
    "_rank.assertions.compiled": ("Compiled", "assert_compiles"),
    "_rank.assertions.recording": ("record",),
    "_rank.assertions.same": ("assert_same",),
    "_rank.assertions.traffic": ("Collective", "collectives"),
    "_front.api.fit": ("Peak", "assert_fits"),
    "_front.api.invariance": ("assert_size_invariant",),
    "_front.api.script": ("run_script",),
    "_front.api.once": ("once",),
    "_front.api.parity": ("assert_parity",),
    "_front.api.resume": ("assert_resumes",),
    "_front.api.run": ("run",),
    "_front.api.testcase": ("DistributedTestCase",),
    "_core.model.faults": ("Fault",),
    "_core.model.findings": ("Finding",),
    "_core.model.outcomes": ("Outcome",),
    "_rank.platform.definitions": ("Backend", "Device"),
    "_rank.worker.world": ("World", "current_world"),
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'everyrank' has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names), "_core.model.errors")
        value = globals()[name] = getattr(_import_module(f"everyrank.{home}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
