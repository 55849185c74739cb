"""What the plugin declares in every project: markers, flags and keys. `settings.py` reads the last two."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import pytest

from everyrank._core.model.options import At, Option, options_at

if TYPE_CHECKING:
    from everyrank._launch.launchers.forkserver.hazards import HazardDetector

HAZARD_DETECTOR: pytest.StashKey[HazardDetector] = pytest.StashKey()
FRESH_SESSION = "everyrank-fresh-session"
"""The name of a plugin that is registered only where pytest collects for a fork server or a rank."""

MARKERS = (
    f"ranks(*sizes, {', '.join(option.name for option in options_at(At.MARKER))}): "
    "run the test on every rank of a world of each size.",
    "ranks_skip(reason, device=None, backend=None): skip the test on these devices and backends.",
    "ranks_xfail(reason, device=None, backend=None, raises=None, strict=False, run=True): "
    "expect the test to fail on these devices and backends.",
    "ranks_need(ops=None, dtypes=None): skip the test where the backend lacks these operations or dtypes.",
)


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("everyrank", "tests on every rank")
    for option in options_at(At.FLAG):
        group.addoption(option.pytest_flag, **option.argument(At.FLAG))
    group.addoption("--ranks-inventory", metavar="FILE", help=argparse.SUPPRESS)
    types: dict[type, Any] = {bool: "bool", list: "linelist"}
    if pytest.version_tuple >= (9,):
        # Its native TOML table refuses a number where a string is declared.
        types |= {int: "int", float: "float"}
    for option in options_at(At.KEY):
        text = option.argument(At.KEY)["help"]
        parser.addini(option.key, text, types.get(option.kind.written, "string"), default=None)


def is_ranked(node: object) -> bool:
    return isinstance(node, pytest.Function) and (
        node.get_closest_marker("ranks") is not None or hasattr(node.cls, "_everyrank_choices")
    )


def any_for_ranks(config: pytest.Config) -> bool:
    """Whether a flag or a key says how ranks are to run."""
    options = [option for option in options_at(At.PYTEST) if not option.whole_process]
    return any(
        config.getoption(option.key, None) is not None or has_key(config, option) for option in options
    )


def any_given(config: pytest.Config) -> bool:
    return any(config.getoption(option.key) is not None for option in options_at(At.FLAG))


def has_key(config: pytest.Config, option: Option) -> bool:
    try:
        return config.getini(option.key) not in (None, "", [])
    except (TypeError, ValueError, pytest.UsageError):
        return True  # `settings.py` says what is wrong with it.


def wants_shards(config: pytest.Config) -> bool:
    given = (config.getoption(f"ranks_{name}") for name in ("shard", "job", "inventory"))
    return any(value is not None for value in given) or bool(config.getoption("ranks_store_durations"))
