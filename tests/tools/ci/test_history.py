import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from support.ci_projects import environment

from everyrank._core.model.errors import UsageError
from everyrank._tools.ci import history
from everyrank._tools.ci.history import PASSED, Flip, current_commit, record

START = "import os, sys, pathlib; from everyrank._tools.ci.history import record\n"
START += "path = pathlib.Path(sys.argv[1])\n"


def test_a_flip_needs_one_commit_and_one_job(tmp_path):
    path = tmp_path / "history"
    record(path, "a", [("", "mended", "x"), ("old", "t", "x"), ("", "flips", "x")])
    record(path, "b", [("", "mended", PASSED)])
    flips = record(path, "a", [("new", "t", PASSED), ("", "flips", PASSED)])
    assert flips == {("", "flips"): [Flip("a", "x")]}


def test_old_commits_are_thinned_and_then_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "OPEN_COMMITS", 2)
    monkeypatch.setattr(history, "KEPT_COMMITS", 4)
    path = tmp_path / "history"
    record(path, "0", [("", "t", "x"), ("", "t", PASSED), ("", "steady", PASSED), ("", "broken", "x")])
    for commit in "112233":
        assert record(path, commit, []) == {("", "t"): [Flip("0", "x")]}
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT DISTINCT test FROM outcomes").fetchall() == [("t",)]
    assert record(path, "4", []) == {}
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT * FROM outcomes").fetchall() == []
        assert database.execute("SELECT min(name) FROM commits").fetchall() == [("1",)]


def test_parallel_writers_lose_nothing(tmp_path):
    path = tmp_path / "history"
    code = START + "for at in range(10): record(path, 'a', [('', f'{sys.argv[2]}{at}', 'x')])"
    writers = [
        subprocess.Popen([sys.executable, "-c", code, path, name], env=environment()) for name in "abcd"
    ]
    assert [writer.wait(200) for writer in writers] == [0] * 4
    tests = [f"{name}{at}" for name in "abcd" for at in range(10)]
    assert len(record(path, "a", [("", test, PASSED) for test in tests])) == 40


def test_a_kill_in_mid_write_loses_nothing(tmp_path):
    path = tmp_path / "history"
    before = record(path, "a", [("", "t", "x"), ("", "t", PASSED)])
    size = path.stat().st_size
    dying = """
def outcomes():
    for at in range(20_000):
        yield from [("", f"{at:0200}", "x"), ("", f"{at:0200}", "passed")]
    os.kill(os.getpid(), 9)
record(path, "b", outcomes())
"""
    assert subprocess.run([sys.executable, "-c", START + dying, path], env=environment()).returncode
    assert path.stat().st_size > size, "the kill must come after the file was changed"
    assert record(path, "c", []) == before


@pytest.mark.parametrize("statement", [None, "PRAGMA user_version = 9", "PRAGMA application_id = 0"])
def test_a_foreign_file_is_named_and_left_alone(tmp_path, statement):
    path = tmp_path / "history"
    if statement:
        record(path, "a", [])
        with closing(sqlite3.connect(path)) as database:
            database.execute(statement)
    else:
        path.write_text("my notes\n")
    before = path.read_bytes()
    with pytest.raises(UsageError, match="history"):
        record(path, "b", [("", "t", PASSED)])
    assert path.read_bytes() == before


def test_uncommitted_changes_are_another_commit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    with pytest.raises(UsageError, match="--commit"):
        current_commit()
    (tmp_path / "a.py").write_text("1")
    for words in ("init", "add a.py", "-c user.name=a -c user.email=a@example.com commit -m a"):
        subprocess.run(["git", *words.split()], check=True, capture_output=True)
    clean = current_commit()
    (tmp_path / "a.py").write_text("22")
    assert current_commit().startswith(f"{clean}+")
