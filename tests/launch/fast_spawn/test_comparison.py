"""benchmarks/suites.py notices a verdict that the flag changes, down to a subtest."""

from pathlib import Path

import pytest
from support.project import Project

SUITES = Path(__file__).parents[3] / "benchmarks" / "suites.py"
SOURCE = """
    import multiprocessing, sys

    def exit_if_loaded(name):
        sys.exit(name in sys.modules)

    def lacks(name):
        process = multiprocessing.get_context("spawn").Process(target=exit_if_loaded, args=(name,))
        process.start()
        process.join()
        return process.exitcode == 0

    def test_same():
        assert lacks("antigravity")

    def test_differs(subtests):
        with subtests.test("always"):
            assert False
        with subtests.test("with the flag"):
            assert lacks("psutil")
"""


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_a_subtest_that_differs(tmp_path):
    run = Project(tmp_path, test_small=SOURCE).python(str(SUITES), "--name=small", "--", "-p", "everyrank")
    assert run.code == 1, run.output
    assert "| small | 2 | 2 | 1 | 0 | 2 of 2 | 2 |" in run.output
    assert "test_small.py::test_differs: " in run.output and "test_same" not in run.output
