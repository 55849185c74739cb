import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from everyrank._core.model.errors import UsageError
from everyrank._tools.ci.durations import load, store


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.py").touch()
    return tmp_path / "durations.json"


def test_a_line_changes_only_when_its_test_does(path):
    store(path, {"a.py::z": 10.04321, "a.py::b": 0.004, "a.py::m": 1, "gone.py::x": 1}, path.parent)
    store(path, {"a.py::z": 10.6, "a.py::b": 0.011, "a.py::m": 2.3456}, path.parent)
    assert path.read_text().splitlines() == [
        "{",
        ' "version": 1,',
        ' "seconds": {',
        '  "a.py::b": 0.004,',
        '  "a.py::m": 2.35,',
        '  "a.py::z": 10.0',
        " }",
        "}",
    ]


def test_a_shards_timings_wait_for_the_last_shard(path):
    store(path, {"a.py::x": 1}, path.parent)
    assert store(path, {"a.py::x": 9}, path.parent, shard=(2, 2)) == 1
    assert load(path) == {"a.py::x": 1}
    assert store(path, {"a.py::y": 5}, path.parent, shard=(1, 2)) == 0
    assert json.loads(path.read_text()) == {"version": 1, "seconds": {"a.py::x": 9, "a.py::y": 5}}


def test_parallel_writers_lose_nothing_and_leave_nothing(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: store(path, {f"a.py::{at}": at}, path.parent), range(40)))
    assert load(path) == {f"a.py::{at}": at for at in range(40)}
    assert sorted(file.name for file in path.parent.iterdir()) == ["a.py", "durations.json"]


@pytest.mark.parametrize("text", ['{"a.py::x": 1.5}', '[["a.py::x", 1.5]]'])
def test_pytest_splits_file_is_read_and_left_alone(path, text):
    theirs = path.with_name(".test_durations")
    theirs.write_text(text)
    assert load(path) == {"a.py::x": 1.5}
    store(path, {"a.py::y": 2}, path.parent)
    assert (load(path), theirs.read_text()) == ({"a.py::x": 1.5, "a.py::y": 2}, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('<<<<<<< HEAD\n{"version": 1}', "not valid JSON"),
        ('{"version": 2, "seconds": {}}', "format version 2"),
        ('{"version": 1}', "not a file of durations"),
        ("7", "not a file of durations"),
        ('{"a": NaN}', "no time"),
        ('{"a": -1}', "no time"),
        ('{"a": "1"}', "no time"),
    ],
)
def test_a_damaged_file_is_named_and_not_overwritten(path, text, message):
    path.write_text(text)
    with pytest.raises(UsageError, match=f"durations.json.*{message}"):
        store(path, {"a.py::x": 1}, path.parent)
    assert path.read_text() == text
