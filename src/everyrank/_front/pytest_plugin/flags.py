"""What the plugin declares in every project: markers, flags and keys. `settings.py` reads the last two."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from everyrank._launch.launchers.forkserver.hazards import HazardDetector

HAZARD_DETECTOR: pytest.StashKey[HazardDetector] = pytest.StashKey()
FRESH_SESSION = "everyrank-fresh-session"
"""The name of a plugin that is registered only where pytest collects for a fork server or a rank."""

MARKERS = (
    "ranks(*sizes, backend, device, engine, timeout, check, ignore, init, env, nodes, same_seed, "
    "share_devices, faults, virtual_gpus, virtual_gpu_memory): "
    "run the test on every rank of a world of each size.",
    "ranks_skip(reason, device=None, backend=None): skip the test on these devices and backends.",
    "ranks_xfail(reason, device=None, backend=None, raises=None, strict=False, run=True): "
    "expect the test to fail on these devices and backends.",
    "ranks_need(ops=None, dtypes=None): skip the test where the backend lacks these operations or dtypes.",
)
# Each has a flag and a key: its type, the flag's placeholder, and its help.
FLAGS: dict[str, tuple[type, str, str]] = {
    "engine": (str, "NAME", "where ranks live, for tests that name no engine: fork, spawn, pool or thread"),
    "backend": (str, "NAME", "the backend of tests that name none"),
    "device": (str, "NAME", "the device of tests that name none; `auto` is the accelerator, else the CPU"),
    "timeout": (float, "SECONDS", "the time limit of tests that name none (300)"),
    "check": (
        str,
        "LEVEL",
        "what fails a test: off, default (errors), strict (warnings too) or all (advice too)",
    ),
    "require": (
        bool,
        "",
        "fail a test that would skip for a missing device or backend, or on some ranks only, "
        "or whose collectives could not be checked",
    ),
    "seed": (int, "N", "what the ranks' random seeds derive from (0)"),
    "hash_seeds": (int, "N", "how many string-hash seeds the ranks of a test have among them (1)"),
    "explore": (int, "N", "run each test under N schedules, which hold different ranks back, to find races"),
    "schedule": (int, "K", "run each test under schedule K alone, to repeat what --ranks-explore found"),
    "fast_spawn": (bool, "", "fork the processes that existing tests spawn from a fork server"),
    "virtual_gpus": (int, "N", "give each node N CUDA devices, served by the CPU, in place of any real ones"),
    "virtual_gpu_memory": (str, "SIZE", "the memory of each virtual GPU, such as 2GiB (80GiB)"),
    "trace": (
        str,
        "DIR",
        "write each test's collectives there as a Chrome trace, and a page for each failure",
    ),
}
KEYS: dict[str, tuple[type, str]] = {
    "sizes": (list, "the sizes of a `ranks` marker that names none (2)"),
    "init": (bool, "false leaves init_process_group to the tests"),
    "env": (list, "NAME=value, one on each line, set in the ranks"),
    "nodes": (int, "number the local ranks as if on this many machines"),
    "same_seed": (bool, "seed all ranks alike"),
    "share_devices": (bool, "let several ranks use one device"),
    "ignore": (list, "codes of findings to leave out"),
    "preload": (list, "further modules for the fork server to import"),
    "allow_import_reads": (list, "modules that may read RANK and the like as they are imported"),
}


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("everyrank", "tests on every rank")
    for name, (kind, placeholder, text) in FLAGS.items():
        how: dict[str, Any] = (
            {"action": "store_true"} if kind is bool else {"type": kind, "metavar": placeholder}
        )
        group.addoption(f"--ranks-{name.replace('_', '-')}", default=None, help=text, **how)
        _add_key(parser, name, kind, text)
    for name, (kind, text) in KEYS.items():
        _add_key(parser, name, kind, text)
    group.addoption(
        "--ranks-shard", metavar="I/N", help="run shard I of N (I from 1), balanced by recorded durations"
    )
    group.addoption(
        "--ranks-job", metavar="NAME", help="run the tests that `everyrank ci plan` gives to this job"
    )
    group.addoption("--ranks-store-durations", action="store_true", help="record each test's duration")
    group.addoption("--ranks-debug", action="store_true", help="log what everyrank does to stderr")
    group.addoption("--ranks-inventory", metavar="FILE", help=argparse.SUPPRESS)
    parser.addini("ranks_durations", "the file of recorded durations", default=".ranks-durations.json")


def _add_key(parser: pytest.Parser, name: str, kind: type, text: str) -> None:
    types: dict[type, Any] = {bool: "bool", list: "linelist"}
    if pytest.version_tuple >= (9,):
        # Its native TOML table refuses a number where a string is declared.
        types |= {int: "int", float: "float"}
    parser.addini(f"ranks_{name}", text, types.get(kind, "string"), default=None)


def is_ranked(node: object) -> bool:
    return isinstance(node, pytest.Function) and (
        node.get_closest_marker("ranks") is not None or hasattr(node.cls, "_everyrank_choices")
    )


def any_for_ranks(config: pytest.Config) -> bool:
    """Whether a flag or a key says how ranks are to run. The rest apply to the pytest process as a whole."""
    names = (name for name in (*FLAGS, *KEYS) if not name.startswith(("fast_spawn", "virtual_gpu")))
    return any(config.getoption(f"ranks_{name}", None) is not None or has_key(config, name) for name in names)


def any_given(config: pytest.Config) -> bool:
    return any(config.getoption(f"ranks_{name}") is not None for name in FLAGS)


def has_key(config: pytest.Config, name: str) -> bool:
    try:
        return config.getini(f"ranks_{name}") not in (None, "", [])
    except (TypeError, ValueError, pytest.UsageError):
        return True  # `settings.py` says what is wrong with it.


def wants_shards(config: pytest.Config) -> bool:
    given = (config.getoption(f"ranks_{name}") for name in ("shard", "job", "inventory"))
    return any(value is not None for value in given) or bool(config.getoption("ranks_store_durations"))
