"""The installed libraries that the pytest server keeps imported, and when it may no longer use them."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module

from everyrank import _virtual_gpu
from everyrank._core.model.virtual_hardware import VirtualHardware
from everyrank._core.system.environment_reads import Watcher, file_of, is_installed
from everyrank._core.system.patching import when_imported
from everyrank._launch.fast_spawn.inheritance import InheritedState, LoadedModules, difference
from everyrank._launch.launchers.forkserver.hazards import HazardDetector
from everyrank._launch.launchers.forkserver.preloading import LAZY, stop_openmp

# The interpreter read these before any conftest.py could change them, under plain pytest too.
_READ_AT_START = ("PYTHON", "LD_")
_CONFIGURATION = ("pytest.ini", ".pytest.ini", "pytest.toml", "pyproject.toml", "tox.ini", "setup.cfg")


@dataclass
class ImportPlan:
    """What earlier runs have shown. It outlives a server that has to start again."""

    modules: list[str] = field(default_factory=list)
    excluded: dict[str, str] = field(default_factory=dict)
    """Packages that each run imports for itself, with the reason."""
    hardware: VirtualHardware | None = None
    """The runs' virtual GPUs. A library may look for CUDA as it is imported."""


def loaded_libraries() -> list[str]:
    """The installed modules of this process, and the parts of torch that its ranks are likely to need."""
    names = [
        name
        for name, module in list(sys.modules.items())
        if (file := file_of(module)) and (is_installed(file) or name.startswith("everyrank."))
    ]
    return [*names, *LAZY] if "torch" in names else names


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


class PreloadedLibraries:
    def __init__(self, plan: ImportPlan) -> None:
        self.plan = plan
        self._packages: dict[str, LoadedModules] = {}
        self._stamps: dict[str, object] = {}
        # A folder's stamp changes when pip puts a package into it, or takes one out.
        self.depend_on(entry for entry in sys.path if is_installed(entry))
        self.depend_on(map(os.path.abspath, _CONFIGURATION))
        self._environment = InheritedState.now()

    def depend_on(self, paths: Iterable[str | None]) -> None:
        self._stamps.update({path: _stamp(path) for path in paths if path and path not in self._stamps})

    def changed_file(self) -> str | None:
        """A file or folder that is no longer what the imports saw."""
        return next((path for path, stamp in self._stamps.items() if _stamp(path) != stamp), None)

    def load(self) -> bool:
        """Imports what the plan has gained. False says that this spoiled the process, and the plan knows."""
        if (hardware := self.plan.hardware) and not self._packages:
            when_imported("torch", lambda torch: _virtual_gpu.install(*hardware))
        wanted: dict[str, list[str]] = {}
        # Ours come last, since the hook on torch's import needs some of them whole.
        for name in sorted(self.plan.modules, key=lambda name: name.startswith("everyrank")):
            wanted.setdefault(name.partition(".")[0], []).append(name)
        for package, names in wanted.items():
            if package not in self.plan.excluded and (reason := self._load(package, names)):
                self.plan.excluded[package] = reason
                return False
        self.depend_on(map(file_of, list(sys.modules.values())))
        self._environment = InheritedState.now()
        return True

    def _load(self, package: str, names: list[str]) -> str | None:
        before = set(sys.modules)
        if before.issuperset(names) and package in self._packages:
            return None
        detector = HazardDetector()
        watcher = Watcher()
        # Only modules that a run has imported are here, so the project's filters have judged their warnings.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            filters = list(warnings.filters)
            for name in names:
                with suppress(Exception):
                    import_module(name)
            added = [entry for entry in warnings.filters if entry not in filters]
        warnings.filters[:0] = added  # type: ignore[index]
        watcher.close()
        detector.close()
        new = {name for name in sys.modules.keys() - before if "." not in name}
        known = self._packages.get(package, LoadedModules({}, {}, {}))
        self._packages[package] = LoadedModules(
            {**known.packages, **{name: file_of(sys.modules.get(name)) for name in (package, *new)}},
            {**{read.name: read.module for read in reversed(watcher.reads())}, **known.readers},
            {},
        )
        reasons = [self.plan.excluded[name] for name in new if name in self.plan.excluded]
        if package not in sys.modules:
            reasons.append(f"{package} cannot be imported ahead of pytest")
        hazards = [*detector.hazards(()), *stop_openmp()] if sys.modules.keys() - before else []
        return next(iter([*reasons, *(hazard.reason for hazard in hazards)]), None)

    def conflicts(self) -> dict[str, str]:
        """In a run: the packages whose import might have gone differently here, with the reason."""
        then, now = self._environment, InheritedState.now()
        kept = {name: value for name, value in then.environment.items() if name.startswith(_READ_AT_START)}
        rest = {name: value for name, value in now.environment.items() if not name.startswith(_READ_AT_START)}
        now = replace(now, environment=kept | rest, traits=then.traits)
        found = {package: difference(then, contents, now) for package, contents in self._packages.items()}
        return {package: reason for package, reason in found.items() if reason}
