"""Coverage of the ranks. Each measures in memory, and the supervisor adds the result to its own."""

from __future__ import annotations

import sys
from typing import Any

from everyrank._core.model.messages import CoverageData

_OPTIONS = (
    "branch",
    "concurrency",
    "cover_pylib",
    "include",
    "omit",
    "relative_files",
    "source",
    "source_pkgs",
)


def _running() -> Any:
    coverage_class = getattr(sys.modules.get("coverage"), "Coverage", None)
    return coverage_class and coverage_class.current()


def settings() -> dict[str, Any] | None:
    """How this process is being measured, if it is."""
    running = _running()
    if running is None:
        return None
    return {name: running.get_option(f"run:{name}") for name in _OPTIONS}


def add(covered: CoverageData) -> None:
    running = _running()
    if running is not None and covered.lines:
        running.get_data().add_lines(covered.lines)
    if running is not None and covered.arcs:
        running.get_data().add_arcs(covered.arcs)


def stop_inherited() -> None:
    """A forked copy of the measurement would write to the parent's file."""
    while (running := _running()) is not None:
        running.stop()


def start(options: dict[str, Any]) -> Any:
    from coverage import Coverage

    measurement = Coverage(data_file=None, config_file=False)
    for name, value in options.items():
        measurement.set_option(f"run:{name}", value)
    # One rank of one test sees little of the project, and that is no cause for a warning.
    quiet = ["no-data-collected", "module-not-imported", "module-not-measured", "already-imported"]
    measurement.set_option("run:disable_warnings", quiet)
    measurement.start()
    return measurement


def finish(measurement: Any) -> CoverageData:
    measurement.stop()
    data = measurement.get_data()
    files = [name for name in data.measured_files() if data.lines(name)]
    if data.has_arcs():
        return CoverageData({}, {name: data.arcs(name) for name in files})
    return CoverageData({name: data.lines(name) for name in files}, {})
