"""Which tests passed and failed on which commits.

It is an SQLite database, whose transactions give what parallel writers and a kill in mid-write need.
"""

from __future__ import annotations

import hashlib
import sqlite3
import subprocess
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from everyrank._core.model.errors import UsageError
from everyrank._tools.ci.files import check_version

VERSION = 1
PASSED = "passed"
RERUN = "rerun"
"""A failed attempt of pytest-rerunfailures, which leaves no trace of its cause."""

KEPT_COMMITS = 200
"""A flip is forgotten after this many commits, so that a mended test is trusted again."""
OPEN_COMMITS = 20
"""The latest commits may yet be run again, so they keep the outcomes of tests that have not flipped."""

_APPLICATION = int.from_bytes(b"EvRk", "big")
_WAIT_SECONDS = 120
_SCHEMA = (
    "CREATE TABLE commits (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE)",
    "CREATE TABLE outcomes (commit_id INTEGER, job TEXT, test TEXT, outcome TEXT,"
    " PRIMARY KEY (commit_id, job, test, outcome)) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {VERSION}",
)
_SIBLING = f"""EXISTS (SELECT 1 FROM outcomes AS other WHERE other.commit_id = outcomes.commit_id
    AND other.job = outcomes.job AND other.test = outcomes.test AND other.outcome {{}} '{PASSED}')"""


@dataclass(frozen=True)
class Flip:
    """A test both passed and failed on this commit."""

    commit: str
    signature: str
    """Of the failure's cause, or `RERUN`."""


Flips = dict[tuple[str, str], list[Flip]]
"""By job and test, latest first."""


def record(path: Path, commit: str, outcomes: Iterable[tuple[str, str, str]]) -> Flips:
    """Adds each (job, test, outcome) in one transaction. An outcome is `PASSED`, `RERUN` or a signature."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE")
            _prepare(database, path)
            find = "SELECT id FROM commits WHERE name = ?"
            # INSERT OR IGNORE would use up an id, and age is counted in ids.
            if is_new := not database.execute(find, (commit,)).fetchone():
                database.execute("INSERT INTO commits (name) VALUES (?)", (commit,))
            (number,) = database.execute(find, (commit,)).fetchone()
            rows = ((number, *outcome) for outcome in outcomes)
            database.executemany("INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?, ?)", rows)
            if is_new:
                _forget(database, number)
            flips = _flips(database)
            database.execute("COMMIT")
    except (sqlite3.Error, OSError) as error:
        raise UsageError(f"The history {path} cannot be used: {error}.") from None
    return flips


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        for statement in _SCHEMA:
            database.execute(statement)
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
        raise UsageError(f"{path} is another program's database, not a history.")
    check_version(path, database.execute("PRAGMA user_version").fetchone()[0], VERSION)


def _forget(database: sqlite3.Connection, latest: int) -> None:
    database.execute("DELETE FROM commits WHERE id <= ?", (latest - KEPT_COMMITS,))
    database.execute("DELETE FROM outcomes WHERE commit_id <= ?", (latest - KEPT_COMMITS,))
    flipped = f"{_SIBLING.format('=')} AND {_SIBLING.format('!=')}"
    database.execute(
        f"DELETE FROM outcomes WHERE commit_id <= ? AND NOT ({flipped})", (latest - OPEN_COMMITS,)
    )


def _flips(database: sqlite3.Connection) -> Flips:
    flips: Flips = {}
    for job, test, commit, outcome in database.execute(
        "SELECT job, test, name, outcome FROM outcomes JOIN commits ON id = commit_id"
        f" WHERE outcome != '{PASSED}' AND {_SIBLING.format('=')} ORDER BY id DESC, outcome"
    ):
        flips.setdefault((job, test), []).append(Flip(commit, outcome))
    return flips


def current_commit() -> str:
    """git's HEAD, marked by any uncommitted changes: a test that was mended in between has not flipped."""
    try:
        head, changes = (
            subprocess.run(["git", *words], capture_output=True, check=True).stdout
            for words in (["rev-parse", "--verify", "HEAD"], ["diff", "--binary", "--no-ext-diff", "HEAD"])
        )
    except (OSError, subprocess.CalledProcessError):
        raise UsageError("--history needs to know the commit, and git does not say. Give --commit.") from None
    return head.decode().strip() + (f"+{hashlib.sha256(changes).hexdigest()[:12]}" if changes else "")
