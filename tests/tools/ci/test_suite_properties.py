"""Real runs whose plain JUnit XML would mislead triage."""

import pytest
from support.ci_projects import python, write

from everyrank._tools.ci import junit
from everyrank._tools.ci.triage import triage

STOPS = """
import os, signal, time, pytest

@pytest.fixture
def interrupted(): raise KeyboardInterrupt

@pytest.fixture
def exits(): pytest.exit("enough", returncode=0)

def test_first(): pass

@pytest.mark.ranks(2)
def test_ranked(world):
    if world.rank == 0:
        os.kill(int(os.environ["SUPERVISOR"]), signal.SIGINT)
    time.sleep(200)

def test_fixture(interrupted): pass
def test_exit(exits): pass
def test_broken(): assert 0
def test_last(): assert 0

os.environ.setdefault("SUPERVISOR", str(os.getpid()))
signal.signal(signal.SIGINT, signal.default_int_handler)
"""
SUBTESTS = """
import itertools, os, unittest, pytest
attempts = itertools.count()
FIRST = os.environ.get("PYTEST_XDIST_WORKER", "gw0") == "gw0"

@pytest.mark.flaky(reruns=2)
def test_second_time(subtests):
    with subtests.test(): assert next(attempts) == 1

@pytest.mark.flaky(reruns=1)
def test_never_on_one_worker(subtests):
    with subtests.test(): assert not FIRST

def test_memory(subtests):
    with subtests.test(): raise MemoryError

def test_one_skipped(subtests):
    with subtests.test(): pytest.skip("no")

def test_skipped_later(subtests):
    with subtests.test(): pytest.skip("no")
    pytest.skip("no")

@pytest.fixture
def leaky():
    yield
    assert not FIRST

def test_teardown(subtests, leaky):
    with subtests.test(): pytest.skip("no")

def test_plain(): pass

class TestCase(unittest.TestCase):
    def test_skipped_one(self):
        with self.subTest(): self.skipTest("no")

    def test_fails(self):
        with self.subTest(1): self.assertFalse(FIRST)
        with self.subTest(2): self.skipTest("no")
"""


def run(folder, source, *arguments):
    write(folder, {"test_m.py": source})
    python(folder, "-m", "pytest", "--junitxml=a.xml", *arguments)
    return junit.read([folder / "a.xml"])


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["-k", "first or ranked or last"], "was interrupted"),
        (["-k", "first or fixture"], "was interrupted"),
        (["-k", "first or exit or last"], "stopped before 2 of its tests"),
        (["-k", "broken or last", "-x"], "stopped before 1 of its tests"),
    ],
)
def test_a_run_that_stopped_early_blocks_even_if_the_base_did_the_same(tmp_path, arguments, problem):
    runs = run(tmp_path, STOPS, *arguments)
    assert [problem in gap.message for gap in triage(runs, base=runs).gaps] == [True]


def test_the_xml_of_an_ordinary_run_is_left_alone(tmp_path):
    (found,) = run(tmp_path, STOPS, "-k", "first or last", "--junit-prefix=p")
    assert (len(found.results), found.problem) == (2, "")
    assert "everyrank" not in (tmp_path / "a.xml").read_text().partition("<testcase")[0]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="has no subtests")
@pytest.mark.parametrize("workers", [[], ["-p", "xdist", "--dist=each", "-n2"]], ids=["alone", "each"])
def test_subtests_and_reruns(tmp_path, workers):
    found = triage(run(tmp_path, SUBTESTS, "-p", "rerunfailures", *workers))
    assert {one.test.partition("::")[2]: (one.kind, one.why) for one in found.failures} == {
        "test_second_time": ("flaky", "passed on attempt 2"),
        "test_never_on_one_worker": ("new", ""),
        "test_memory": ("infrastructure", ""),
        "test_teardown": ("new", ""),
        "test_fails": ("new", ""),
    }
    assert (found.passed, found.skipped, found.gaps) == (3, 1, ())
