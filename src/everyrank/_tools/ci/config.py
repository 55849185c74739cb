"""``[tool.everyrank.ci]``: the runners that a project has."""

from __future__ import annotations

import math
import re
import sys
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._core.model.names import unknown
from everyrank._core.model.option_kinds import MOST_GPUS
from everyrank._tools.ci.files import read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_SHARDS = 256
"""The most jobs that GitHub makes of one matrix."""


@dataclass(frozen=True)
class RunnerConfig:
    """One kind of machine, set up in one way."""

    name: str = "cpu"
    label: tuple[str, ...] = ("ubuntu-latest",)
    """Empty for an accelerator that only CircleCI has."""
    device: str = "cpu"
    devices: int | None = None
    """None on a CPU runner that takes worlds of any size."""
    virtual_gpus: int = 0
    shared_gpus: int = 0
    """With either, `device` is cuda and `devices` is their number."""
    backends: tuple[str, ...] = ()
    """Empty for the device's own backend and gloo."""
    cost: float = 1
    always: bool = False
    shards: int = 1
    minutes: float | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: tuple[str, ...] = ()
    setup: tuple[str, ...] = ("python -m pip install --editable .",)
    python: str = "3.12"
    interpreter: str = "python"
    image: str = ""
    resource_class: str = ""

    @property
    def devices_key(self) -> str:
        """The key that has said how many it has."""
        return "virtual_gpus" if self.virtual_gpus else "shared_gpus" if self.shared_gpus else "devices"

    @property
    def default_device(self) -> str:
        """Of tests that name none. Virtual GPUs only supply hardware, unless they are to run every test."""
        return "cpu" if self.virtual_gpus and not self.always else self.device


@dataclass(frozen=True)
class Config:
    root: Path = Path()
    runners: tuple[RunnerConfig, ...] = (RunnerConfig(),)
    args: tuple[str, ...] = ()
    unplanned: tuple[str, ...] = ()
    branch: str = "main"
    directory: str = "."

    @property
    def by_cost(self) -> list[RunnerConfig]:
        """At equal cost a runner of the version matrix comes last, since it gets its tests anyway."""
        return sorted(self.runners, key=lambda runner: (runner.cost, runner.always))


@dataclass(frozen=True)
class _ValueType:
    """What a key's value must be."""

    wanted: str
    accepts: Callable[[Any], object]
    convert: Callable[[Any], Any] = lambda value: value


def _text(wanted: str, pattern: str = r"[^\0\n]*\S[^\0\n]*") -> _ValueType:
    return _ValueType(wanted, lambda value: isinstance(value, str) and re.fullmatch(pattern, value))


def _texts(item: _ValueType, at_least: int = 0) -> _ValueType:
    return _ValueType(
        f"{item.wanted}, or a list of such",
        lambda value: (
            len(value) >= at_least and all(map(item.accepts, value))
            if isinstance(value, list)
            else item.accepts(value)
        ),
        lambda value: tuple(value) if isinstance(value, list) else (value,),
    )


def _count(most: int) -> _ValueType:
    return _ValueType(
        f"a whole number from 1 to {most}", lambda value: type(value) is int and 1 <= value <= most
    )


_LINE = _text("a string of one line")
_VARIABLE = _text("the name of an environment variable", r"[A-Za-z_][A-Za-z0-9_]*")
_POSITIVE = _ValueType("a number above 0", lambda value: type(value) in (int, float) and 0 < value < math.inf)

_SHARED = {
    "env": _ValueType(
        'a table of variables and strings, such as { NCCL_DEBUG = "WARN" }',
        lambda table: (
            isinstance(table, dict)
            and all(_VARIABLE.accepts(name) and type(value) in (str, int) for name, value in table.items())
        ),
        lambda table: {name: str(value) for name, value in table.items()},
    ),
    "secrets": _texts(_VARIABLE),
    "setup": _texts(_text("a shell command", r"[^\0]+")),
    "python": _text('a version in quotes, such as "3.12"', r"3\.\d+(\.\d+)?"),
    "interpreter": _LINE,
}
_RUNNER = {
    "name": _text("a letter and then letters, digits, '-' or '_'", r"[A-Za-z][A-Za-z0-9_-]*"),
    "label": _texts(_LINE, at_least=1),
    "device": _text('a type of device, such as "cuda"', r"(?!auto$)[a-z][a-z0-9_]*"),
    "devices": _count(4096),
    "virtual_gpus": _count(MOST_GPUS),
    "shared_gpus": _count(MOST_GPUS),
    "backends": _texts(_text('a backend, such as "gloo"', r"[a-z][a-z0-9_:,-]*"), at_least=1),
    "cost": _POSITIVE,
    "always": _ValueType("true or false", lambda value: isinstance(value, bool)),
    "shards": _count(MAX_SHARDS),
    "minutes": _POSITIVE,
    "image": _LINE,
    "resource_class": _LINE,
    **_SHARED,
}
_GIVEN_GPUS: dict[str, dict[str, Any]] = {
    "virtual_gpus": {"name": "virtual-gpus", "label": RunnerConfig.label, "cost": 2},
    "shared_gpus": {"name": "shared-gpus", "cost": 10},
}
"""The keys that give a runner GPUs, each with the defaults that it brings."""
_PROJECT = {
    "runners": _ValueType(
        "one or more [[tool.everyrank.ci.runners]] tables",
        lambda value: isinstance(value, list) and value and all(isinstance(one, dict) for one in value),
    ),
    "args": _ValueType(
        'a list of strings, such as ["tests", "-m", "not slow"]',
        lambda value: isinstance(value, list) and all(map(_LINE.accepts, value)),
        tuple,
    ),
    "unplanned": _texts(_LINE),
    "branch": _text("the name of a branch", r"\w[\w./-]*"),
    "directory": _text("a folder of the repository, such as 'packages/core'", r"(?!.*\.\.)[\w.][\w./ -]*"),
    **_SHARED,
}


def load(start: Path) -> Config:
    """From the nearest ``pyproject.toml`` at or above `start`. With no table there is one CPU runner."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        if path.is_file():
            text = read_text(path)
            try:
                return parse(text, folder)
            except UsageError as error:
                raise UsageError(f"{path}: {error}") from None
    return Config(start)


def parse(text: str, root: Path = Path()) -> Config:
    try:
        table: Any = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"not valid TOML: {error}.") from None
    for key in ("tool", "everyrank", "ci"):
        # A table that is passed over would silently leave one CPU runner.
        for given in table:
            if given != key and given.strip().lower() == key:
                raise UsageError(f"{given!r} must be spelt {key!r}, as in [tool.everyrank.ci].")
        table = table.get(key, {})
        if not isinstance(table, dict):
            raise UsageError(f"{key!r} must be a table, as in [tool.everyrank.ci].")
    values = _checked(table, _PROJECT, "[tool.everyrank.ci]")
    shared = {key: values.pop(key) for key in _SHARED if key in values}
    runners = tuple(_runner(one, shared, at) for at, one in enumerate(values.pop("runners", [{}]), 1))
    names = [runner.name.lower() for runner in runners]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"Two runners are called {name!r}. Give each a `name` of its own.")
    return Config(root, runners, **values)


def _checked(table: Mapping[str, Any], kinds: Mapping[str, _ValueType], where: str) -> dict[str, Any]:
    for key, value in table.items():
        if key not in kinds:
            raise UsageError(f"{where}: {unknown('key', key, kinds)}")
        if not kinds[key].accepts(value):
            raise UsageError(f"{where}: `{key}` must be {kinds[key].wanted}, not {value!r}.")
    return {key: kinds[key].convert(value) for key, value in table.items()}


def _runner(table: Mapping[str, Any], shared: Mapping[str, Any], number: int) -> RunnerConfig:
    where = f"runner {number} of [tool.everyrank.ci]"
    values = {**shared, **_checked(table, _RUNNER, where)}
    values["env"] = {**shared.get("env", {}), **values.get("env", {})}
    if "shards" in values and "minutes" in values:
        raise UsageError(f"{where} has both `shards` and `minutes`. Keep one.")
    if "virtual_gpus" in values and "shared_gpus" in values:
        raise UsageError(f"{where} has both `virtual_gpus` and `shared_gpus`. Keep one.")
    for key, defaults in _GIVEN_GPUS.items():
        if key in values:
            if "devices" in values or values.get("device", "cuda") != "cuda":
                raise UsageError(
                    f"{where} has `{key}`, which are its devices. Remove `device` and `devices`."
                )
            values = {**defaults, **values, "device": "cuda", "devices": values[key]}
    device = values.get("device", "cpu")
    if device != "cpu":
        if "devices" not in values:
            raise UsageError(f"{where} must say how many {device} devices it has, as in `devices = 4`.")
        if "label" not in values and "resource_class" not in values:
            raise UsageError(f"{where} needs the `label` of a machine that has {device} devices.")
        values.setdefault("label", ())
        values.setdefault("cost", 10 * values["devices"])
    label = unicodedata.normalize("NFKD", "-".join(values.get("label", [])))
    words = re.findall(r"\w+", label.encode("ascii", "ignore").decode())
    values.setdefault("name", "-".join(words if words and words[0][0].isalpha() else [device, *words]))
    return RunnerConfig(**values)
