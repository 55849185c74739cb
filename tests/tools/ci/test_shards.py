"""The pytest flags, in real runs."""

import json

import pytest
from support.ci_projects import python, write

from everyrank._tools.ci import durations, junit
from everyrank._tools.ci.triage import triage

SUITE = """
import time, pytest

@pytest.mark.parametrize("name", {"a", "b", "c", "d", "e", "f"})
def test_quick(name): pass

def test_slow(): time.sleep(0.2)
"""
ALL = sorted(["test_m::test_slow", *(f"test_m::test_quick[{name}]" for name in "abcdef")])


def run(folder, *arguments, **env):
    return python(folder, "-m", "pytest", "-q", *arguments, **env)


def test_shards_in_turn_cover_the_suite_though_each_stores_durations_and_has_its_own_order(tmp_path):
    stale = {"test_m.py::test_quick[a]": 50, "test_m.py::test_quick[b]": 1, "deleted.py::test_x": 900}
    write(tmp_path, {"test_m.py": SUITE, ".test_durations": json.dumps(stale)})
    for index, more in enumerate([[], ["-p", "xdist", "-n1"], ["--junit-prefix=p"]], 1):
        flags = f"--ranks-shard={index}/3", "--ranks-store-durations", f"--junitxml=out/{index}.xml"
        done = run(tmp_path, *flags, *more, PYTHONHASHSEED=str(index))
        assert done.returncode == 0, done.stdout + done.stderr
    runs = junit.read([tmp_path / "out"])
    assert sorted(test for one in runs for test in one.results) == ALL
    assert triage(runs).gaps == ()
    assert "Shard 2/3 left no results" in triage([runs[0], runs[2]]).gaps[0].message

    stored = durations.load(tmp_path / ".ranks-durations.json")
    assert sorted(map(junit.junit_id, stored)) == ALL
    assert stored["test_m.py::test_slow"] >= 0.2
    assert stored["test_m.py::test_quick[a]"] < 50


def test_an_empty_shard_passes_but_an_empty_selection_does_not(tmp_path):
    write(tmp_path, {"test_m.py": SUITE})
    assert run(tmp_path, "--ranks-shard=2/2", "-k", "slow", "--junitxml=a.xml").returncode == 0
    assert junit.read([tmp_path / "a.xml"])[0].problem == ""
    assert run(tmp_path, "--ranks-shard=2/2", "-k", "misspelt", "--junitxml=a.xml").returncode == 5
    assert "found no tests" in junit.read([tmp_path / "a.xml"])[0].problem


def test_a_run_that_stops_at_a_known_failure_has_missing_results(tmp_path):
    write(tmp_path, {"test_m.py": "def test_first(): assert 0\n" + SUITE})
    run(tmp_path, "--ranks-shard=1/1", "-x", "--junitxml=a.xml", "--ranks-store-durations")
    runs = junit.read([tmp_path / "a.xml"])
    assert "stopped before 7 of its tests" in triage(runs, base=runs).gaps[0].message
    assert durations.load(tmp_path / ".ranks-durations.json") == {}, "a failure's time is not the test's"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ranks-shard=0/2", "I from 1 to N"),
        ("--ranks-shard=3/2", "I from 1 to N"),
        ("--ranks-shard=", "I from 1 to N"),
        ("--ranks-job=cpu-distributd", "Did you mean 'cpu-distributed'"),
    ],
)
def test_a_wrong_flag_is_a_usage_error(tmp_path, flag, message):
    done = run(write(tmp_path, {"test_m.py": SUITE}), flag)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in done.stderr
