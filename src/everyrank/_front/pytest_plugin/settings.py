"""The run's settings: flags first, then the configuration file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from everyrank._core.model import option_kinds
from everyrank._core.model.errors import UsageError
from everyrank._core.model.options import OPTIONS, At, Option, options_at


@dataclass(frozen=True)
class Settings:
    defaults: dict[str, Any]
    """Checked choices, for tests that make none."""
    from_file: dict[str, Any]
    explore: int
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
    keys, flags = read_keys(config), read_flags(config, config.option)
    chosen = keys | flags
    for name in ("virtual_gpus", "shared_gpus"):
        if chosen.get(name) == 0:
            del chosen[name]
            keys.pop(name, None)
    defaults = _for_worlds(chosen)
    repeat = [
        _spelt(OPTIONS[name], getattr(config.option, OPTIONS[name].key))
        for name in flags
        if name in defaults and name != "trace"
    ]
    return Settings(
        defaults,
        _for_worlds(keys),
        chosen.get("explore", 0),
        chosen.get("preload", ()),
        chosen.get("allow_import_reads", ()),
        tuple(repeat),
    )


def _for_worlds(choices: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in choices.items() if At.CALL in OPTIONS[name].at or name == "sizes"}


def _spelt(option: Option, value: object) -> str:
    if value is True:
        return option.pytest_flag
    return f"{option.pytest_flag}={value:g}" if isinstance(value, float) else f"{option.pytest_flag}={value}"


def read_flags(config: pytest.Config, parsed: object) -> dict[str, Any]:
    """Those that were given, checked. `parsed` has them, as far as pytest has come."""
    flags = {}
    for option in options_at(At.FLAG):
        if (value := getattr(parsed, option.key, None)) is not None:
            flags[option.name] = _checked(option, option.pytest_flag, value, config.invocation_params.dir)
    return flags


def read_keys(config: pytest.Config) -> dict[str, Any]:
    keys = {}
    for option in options_at(At.KEY):
        where = f"{option.key} in the configuration file"
        try:
            value = _parsed(option.kind, config.getini(option.key))
        except (TypeError, ValueError, pytest.UsageError) as error:
            raise pytest.UsageError(f"{where}: {error}") from None
        if value not in (None, [], {}):
            keys[option.name] = _checked(option, where, value, config.rootpath)
    return keys


def _parsed(kind: option_kinds.Kind, written: Any) -> Any:
    if written is None or written == "":
        return None
    if kind is option_kinds.VARIABLES:
        if bad := [line for line in written if "=" not in line]:
            raise ValueError(f"write NAME=value, not {bad[0]!r}.")
        return dict(line.split("=", 1) for line in written)
    if kind.written is not list:
        return kind.written(written)
    words = [word for line in written for word in str(line).replace(",", " ").split()]
    return [int(word) if kind is option_kinds.SIZES and word.isdecimal() else word for word in words]


def _checked(option: Option, where: str, value: Any, base: Path) -> Any:
    if option.kind is option_kinds.GPU_COUNT and value == 0:
        return 0  # It takes away those that a key or the environment gives.
    try:
        return option.kind.check(option.name, base / value if option.kind is option_kinds.FOLDER else value)
    except UsageError as error:
        raise pytest.UsageError(f"{where}: {error}") from None
