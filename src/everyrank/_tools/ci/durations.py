"""The file of recorded durations."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from everyrank._core.model.errors import UsageError
from everyrank._core.system.oscalls import locked
from everyrank._tools.ci.files import check_version, read_json, replace_text

VERSION = 1
PYTEST_SPLIT_FILE = ".test_durations"
_FIX = "Restore it, or delete it and run pytest with --ranks-store-durations."
_NOISE_SHARE, _NOISE_SECONDS = 0.1, 0.02

_Pending = dict[str, dict[str, dict[str, float]]]


def load(path: Path) -> dict[str, float]:
    """Seconds by test id, from `path` or else from pytest-split's file beside it."""
    return _read(path)[0]


def store(
    path: Path, measured: Mapping[str, float], root: Path, job: str = "", shard: tuple[int, int] = (1, 1)
) -> int:
    """Merges timings into the file, and returns how many shards have yet to report before they count.

    Shards that run one after another must all split by the same durations, or tests fall between them.
    So a shard's timings wait under "pending" until the last shard brings its own.
    """
    index, count = shard
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):
            seconds, pending = _read(path)
            name = f"{job or 'all'}/{count}"
            parts = pending.setdefault(name, {})
            parts[str(index)] = {test: float(f"{round(time, 3):.3g}") for test, time in measured.items()}
            waiting = count - len(parts)
            if not waiting:
                fresh = {test: time for part in pending.pop(name).values() for test, time in part.items()}
                seconds = _merged(seconds, fresh, root)
            document = {"version": VERSION, "seconds": _ordered(seconds)}
            if pending:
                document["pending"] = _ordered(pending)
            replace_text(path, json.dumps(document, indent=1) + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    return waiting


def _merged(old: Mapping[str, float], fresh: Mapping[str, float], root: Path) -> dict[str, float]:
    gone = {file for file in {test.partition("::")[0] for test in old} if not (root / file).exists()}
    merged = {test: time for test, time in old.items() if test.partition("::")[0] not in gone}
    for test, time in fresh.items():
        # A line changes only when its test did, which keeps diffs short.
        is_noise = test in old and abs(time - old[test]) <= max(_NOISE_SECONDS, _NOISE_SHARE * old[test])
        merged[test] = old[test] if is_noise else time
    return merged


def _ordered(value: Any) -> Any:
    return {key: _ordered(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


def _read(path: Path) -> tuple[dict[str, float], _Pending]:
    if not path.exists():
        path = path.with_name(PYTEST_SPLIT_FILE)
        if not path.exists():
            return {}, {}
    document = read_json(path, _FIX)
    try:
        if isinstance(document, list) or "version" not in document:
            return _seconds(path, dict(document)), {}
        check_version(path, document["version"], VERSION)
        pending = {
            name: {index: _seconds(path, part) for index, part in parts.items()}
            for name, parts in document.get("pending", {}).items()
        }
        return _seconds(path, document["seconds"]), pending
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UsageError(f"{path} is not a file of durations, ours or pytest-split's. {_FIX}") from None


def _seconds(path: Path, table: dict[str, Any]) -> dict[str, float]:
    for test, time in table.items():
        if not isinstance(test, str) or type(time) not in (int, float) or not 0 <= time < 1e9:
            raise UsageError(f"{path} gives {test!r} the duration {time!r}, which is no time. {_FIX}")
    return table
