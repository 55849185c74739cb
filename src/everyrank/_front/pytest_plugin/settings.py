"""The run's settings: flags first, then the configuration file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from everyrank._core.model.errors import UsageError
from everyrank._front.api import options
from everyrank._front.pytest_plugin.flags import FLAGS, KEYS


@dataclass(frozen=True)
class Settings:
    defaults: dict[str, Any]
    """Checked choices, for tests that make none."""
    from_file: dict[str, Any]
    explore: int
    trace: Path | None
    preload: tuple[str, ...]
    allowed_readers: tuple[str, ...]
    repeat: tuple[str, ...]
    """The flags without which a failure might not repeat."""


_SETTINGS = pytest.StashKey[Settings]()


def of(config: pytest.Config) -> Settings:
    if _SETTINGS not in config.stash:
        config.stash[_SETTINGS] = _read(config)
    return config.stash[_SETTINGS]


def _read(config: pytest.Config) -> Settings:
    kinds = {name: flag[0] for name, flag in FLAGS.items()} | {name: row[0] for name, row in KEYS.items()}
    keys = {name: key(config, name, kind) for name, kind in kinds.items()}
    keys = {name: value for name, value in keys.items() if value not in (None, "", [])}
    flags = {name: value for name in FLAGS if (value := config.getoption(f"ranks_{name}")) is not None}
    for given in (keys, flags):
        given.pop("fast_spawn", None)
    if flags.get("virtual_gpus", keys.get("virtual_gpus")) == 0:
        for given in (keys, flags):
            given.pop("virtual_gpus", None)
    explore = flags.pop("explore", keys.pop("explore", 0))
    if explore < 0:
        raise pytest.UsageError(f"--ranks-explore takes a number of schedules, such as 20, not {explore}.")
    trace = config.rootpath / keys.pop("trace") if "trace" in keys else None
    if "trace" in flags:
        trace = config.invocation_params.dir / flags.pop("trace")
    if trace is not None:
        _check_folder(trace)
    preload, allowed = (tuple(keys.pop(name, ())) for name in ("preload", "allow_import_reads"))
    from_file: dict[str, Any] = {}
    for name, value in keys.items():
        from_file |= _checked(f"ranks_{name} in the configuration file", name, value)
    defaults = dict(from_file)
    repeat = []
    for name, value in flags.items():
        flag = f"--ranks-{name.replace('_', '-')}"
        defaults |= _checked(flag, name, value)
        repeat.append(
            flag if value is True else f"{flag}={value:g}" if name == "timeout" else f"{flag}={value}"
        )
    return Settings(defaults, from_file, explore, trace, preload, allowed, tuple(repeat))


def _check_folder(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir():
        raise pytest.UsageError(
            f"--ranks-trace needs a folder, and {existing} is a file. Name another place."
        )


def key(config: pytest.Config, name: str, kind: type) -> Any:
    try:
        value = config.getini(f"ranks_{name}")
        if value is None or value == "":
            return None
        if kind is list and name != "env":
            return [word for line in value for word in str(line).replace(",", " ").split()]
        return kind(value)
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise pytest.UsageError(f"ranks_{name} in the configuration file: {error}") from None


def _checked(where: str, name: str, value: Any) -> dict[str, Any]:
    try:
        if name == "sizes":
            return options.checked([int(size) if size.isdigit() else size for size in value], {})
        if name == "env":
            if bad := [line for line in value if "=" not in line]:
                raise UsageError(f"write NAME=value, not {bad[0]!r}.")
            value = dict(line.split("=", 1) for line in value)
        return options.checked((), {name: value}, run_wide=True)
    except UsageError as error:
        raise pytest.UsageError(f"{where}: {error}") from None
