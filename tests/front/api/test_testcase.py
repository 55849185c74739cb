"""`DistributedTestCase` has the same verdicts under unittest and pytest."""

import re

import pytest
from support.project import Project

TESTS = """
    import os, unittest
    import pytest, torch, torch.distributed as dist
    import everyrank

    class Base(everyrank.DistributedTestCase):
        @classmethod
        def setUpClass(cls):
            super().setUpClass()
            cls.size = dist.get_world_size()

        def setUp(self):
            self.rank = self.world.rank

        def tearDown(self):
            dist.barrier()

    class Three(Base):
        world_size = 3

        def test_passes(self):
            self.assertEqual((self.size, self.world_size, self.rank), (3, 3, dist.get_rank()))
            self.assertEqual((self.backend, self.device), ("gloo", torch.device("cpu")))

        def test_asserts(self):
            self.assertNotEqual(self.rank, 2)
            dist.all_reduce(torch.ones(100))

        def test_raises(self):
            {0: 0, 1: 1}[self.rank]

        def test_dies(self):
            if self.rank == 1:
                os._exit(0)

        def test_skips(self):
            self.skipTest("no")

        @unittest.skip("never")
        def test_decorated(self):
            pass

        @unittest.expectedFailure
        def test_expected(self):
            self.assertNotEqual(self.rank, 1)

        @unittest.expectedFailure
        def test_surprise(self):
            pass

        def test_subtest(self):
            with self.subTest(n=1):
                self.assertNotEqual(self.rank, 1)

        def test_cleanup(self):
            self.addCleanup(self.assertNotEqual, self.rank, 1)

    class Marked(everyrank.DistributedTestCase):
        world_size = 1

        @pytest.mark.ranks_xfail(reason="crashes", backend="gloo", run=False)
        def test_not_run(self):
            open("body-ran", "w").close()

        @pytest.mark.xfail(run=False)
        def test_never_run(self):
            open("body-ran", "w").close()

        @pytest.mark.skip("never")
        def test_marked_skip(self):
            open("body-ran", "w").close()

        @pytest.mark.skipif("os.sep", reason="always")
        def test_skipif(self):
            open("body-ran", "w").close()

        @pytest.mark.skipif(False, reason="never")
        @pytest.mark.xfail(False, reason="never")
        def test_false_conditions(self):
            self.fail()

        @pytest.mark.xfail(raises=KeyError)
        def test_xfail(self):
            {}[0]

        @pytest.mark.xfail(strict=True)
        def test_strict(self):
            pass

        @pytest.mark.ranks_xfail(reason="another error", backend="gloo", raises=KeyError)
        @unittest.expectedFailure
        def test_narrower(self):
            self.fail()

    class Twice(everyrank.DistributedTestCase):
        pytestmark = [pytest.mark.ranks(3), pytest.mark.ranks(1)]

        def test_last_mark(self):
            self.assertEqual(self.world_size, 1)

    class BrokenSetUp(everyrank.DistributedTestCase):
        def setUp(self):
            self.assertEqual(self.world.rank, 0)

        def test_set_up(self):
            open("body-ran", "w").close()

    class Lacking(everyrank.DistributedTestCase):
        world_size, device = 64, "cuda"

        def test_lacking(self):
            pass

    class Wrong(everyrank.DistributedTestCase):
        world_size = 0

        def test_misuse(self):
            pass

    class Several(everyrank.DistributedTestCase):
        world_size = [1, 2]

        def test_several(self):
            self.assertEqual(self.world_size, 1)
"""

# Under unittest, and under pytest.
VERDICTS = {
    "passes": ("ok", ["passed"]),
    "asserts": ("FAIL", ["failed"]),
    "raises": ("ERROR", ["failed"]),
    "dies": ("ERROR", ["failed"]),
    "skips": ("skipped", ["skipped"]),
    "decorated": ("skipped", ["skipped"]),
    "expected": ("expected", ["xfailed"]),
    "surprise": ("unexpected", ["failed"]),
    "subtest": ("FAIL", ["failed"]),
    "cleanup": ("FAIL", ["failed"]),
    "not_run": ("expected", ["xfailed"]),
    "never_run": ("expected", ["xfailed"]),
    "marked_skip": ("skipped", ["skipped"]),
    "skipif": ("skipped", ["skipped"]),
    "false_conditions": ("FAIL", ["failed"]),
    "xfail": ("expected", ["xfailed"]),
    "strict": ("unexpected", ["failed"]),
    "narrower": ("FAIL", ["failed"]),
    "last_mark": ("ok", ["passed"]),
    "set_up": ("FAIL", ["failed"]),
    "lacking": ("skipped", ["skipped"]),
    "misuse": ("ERROR", ["error"]),
    "several": ("FAIL", ["passed", "failed"]),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("testcase"), test_it=TESTS)
    runs = project.python("-m", "unittest", "-v"), project.pytest()
    assert not (project.folder / "body-ran").exists()
    return runs


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(runs, name):
    under_unittest, under_pytest = runs
    said = re.search(
        rf"(?ms)^test_{name} \(.*?\) \.\.\. .*?\b(ok|FAIL|ERROR|skipped|expected|unexpected)\b",
        under_unittest.output,
    )
    outcomes = [
        case.outcome
        for known, case in under_pytest.cases.items()
        if known.partition("[")[0] == f"test_{name}"
    ]
    assert (said[1], outcomes) == VERDICTS[name], under_unittest.output + under_pytest.output


def test_the_report_names_the_rank_and_the_command(runs):
    output = runs[0].output
    assert "AssertionError: Rank 2 of 3 failed: AssertionError: 2 == 2" in output
    assert "Repeat with: python -m unittest test_it.Three.test_asserts" in output
    assert runs[0].code == 1
