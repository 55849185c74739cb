"""Triage reads the wording of our own reports, so this holds the two together."""

from support.ci_projects import python, write

from everyrank._tools.ci import junit
from everyrank._tools.ci.triage import triage

SUITE = """
import os, pytest, torch.distributed as dist

def test_plain(): raise ValueError(f"bad {object()}")

@pytest.mark.ranks(2, 3)
def test_raises(world):
    if world.rank == world.size - 1:
        raise ValueError(f"bad {object()}")

@pytest.mark.ranks(2)
def test_memory(world):
    raise MemoryError

@pytest.mark.ranks(2)
def test_memory_and_bug(world):
    dist.barrier()
    if world.rank == 0:
        raise MemoryError
    raise KeyError(3)

@pytest.mark.ranks(2)
def test_killed(world):
    os.kill(os.getpid(), 9)

def test_marked_late(world): pass
"""
CONFTEST = """
import pytest

def pytest_collection_modifyitems(items):
    items[-1].add_marker(pytest.mark.ranks(2, 4))
"""


def test_ranked_failures_are_grouped_and_sorted(tmp_path):
    runner = "[[tool.everyrank.ci.runners]]\nname = '{}'\ndevices = {}\n"
    runners = runner.format("small", 3) + runner.format("large", 4)
    write(tmp_path, {"test_m.py": SUITE, "conftest.py": CONFTEST, "pyproject.toml": runners})
    for job in ("small-ordinary", "small-distributed"):
        python(tmp_path, "-m", "pytest", f"--ranks-job={job}", f"--junitxml=out/{job}.xml")
    runs = junit.read([tmp_path / "out"])
    found = {one.test.partition("::")[2]: one for one in triage(runs).failures}
    mixed = found["test_memory_and_bug[ranks2]"].cause.text
    assert {name: one.kind for name, one in found.items()} == {
        "test_plain": "new",
        "test_raises[ranks2]": "new",
        "test_raises[ranks3]": "new",
        "test_memory[ranks2]": "infrastructure",
        # A loaded machine may stop the second rank before it has raised.
        "test_memory_and_bug[ranks2]": "new" if "KeyError: 3" in mixed else "infrastructure",
        "test_killed[ranks2]": "new",
    }
    same = {found[name].cause.key for name in ("test_plain", "test_raises[ranks2]", "test_raises[ranks3]")}
    assert same == {"ValueError: bad <object object at <address>>"}
    assert [test for test, result in runs[1].results.items() if result.passed] == [
        "test_m::test_marked_late[ranks2]"
    ]
