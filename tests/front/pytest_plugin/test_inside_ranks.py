"""pytest as its users know it, inside ranks."""

import re

import pytest
from support.project import Project

CONFTEST = """
    import os, pytest

    def pytest_ranks_setup(world):
        os.environ["FROM_HOOK"] = str(world.rank)

    def pytest_runtest_logreport(report):
        assert "RANK" not in os.environ

    def pytest_collection_modifyitems(items):
        for item in items:
            if "marked_late" in item.name:
                item.add_marker(pytest.mark.ranks(2, 3))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(item, call):
        report = yield
        if call.excinfo and call.excinfo.errisinstance(NotImplementedError):
            report.outcome, report.longrepr = "skipped", (str(item.path), 1, "not implemented")
        if call.when == "call" and getattr(item, "soft_failure", None):
            report.outcome, report.longrepr = "failed", item.soft_failure
        return report
"""

TESTS = """
    import ctypes, logging, os, sys, time, unittest, warnings
    from pathlib import Path
    from unittest import mock
    import pytest, torch, torch.distributed as dist
    import everyrank

    pytestmark = pytest.mark.ranks(2)
    early = logging.getLogger("early")
    early.addHandler(logging.StreamHandler(sys.stderr))
    early.propagate = False

    def gathered(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    @pytest.fixture(scope="session")
    def after_the_hook():
        return os.environ["FROM_HOOK"]

    def test_hook(world, after_the_hook):
        assert after_the_hook == str(world.rank)

    def test_rewritten_assertion(world):
        assert [1, world.rank] == [1, 0]

    def test_output(world):
        print("python", world.rank)
        ctypes.CDLL(None).printf(b"native %d\\n", world.rank)
        early.warning("early %d", world.rank)
        logging.getLogger("late").warning("logged %d", world.rank)
        assert world.rank == 0

    def test_capture_fixtures(world, capsys, caplog):
        print(world.rank)
        logging.warning("seen")
        assert capsys.readouterr().out == f"{world.rank}\\n" and caplog.messages == ["seen"]

    def test_capfd(world, capfd):
        os.write(1, b"raw")
        assert capfd.readouterr().out == "raw"

    @mock.patch("os.getcwd", return_value="patched")
    def test_patches(getcwd, world, monkeypatch):
        monkeypatch.setattr(os, "sep", "!")
        assert (os.getcwd(), os.sep) == ("patched", "!")

    def test_warns(world):
        warnings.warn("passed on", FutureWarning)

    @pytest.mark.filterwarnings("error::FutureWarning")
    def test_warning_as_error(world):
        if world.rank:
            warnings.warn("refused", FutureWarning)

    def test_property(world, record_property):
        record_property("answer", 42)

    def test_slow_body(world):
        time.sleep(0.5)

    def test_late_tmp_path(world, request, tmp_path_factory):
        assert len(set(gathered(request.getfixturevalue("tmp_path")))) == 1
        assert tmp_path_factory.mktemp("own").is_dir()

    def test_converted_by_a_hook(world):
        raise NotImplementedError

    def test_failed_by_a_hook(world, request):
        request.node.soft_failure = "soft" if world.rank else None

    def test_missing_fixture(world, nowhere):
        pass

    @pytest.mark.skipif(True, reason="before any rank")
    def test_skip_mark(world):
        pass

    class TestPlain:
        def setup_method(self):
            self.ranks = gathered(dist.get_rank())

        @pytest.mark.parametrize("n", [1])
        def test_method(self, n):
            assert self.ranks == [0, 1]

    @pytest.mark.ranks(2, 3)
    class Marked(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            cls.size = dist.get_world_size()

        def tearDown(self):
            dist.barrier()

        def test_case(self):
            self.assertEqual(self.size, everyrank.current_world().size)

        def test_case_fails_before_a_collective(self):
            self.assertEqual(dist.get_rank(), 0)
            dist.all_reduce(torch.ones(100))

        @unittest.expectedFailure
        def test_case_expected(self):
            self.assertEqual(dist.get_rank(), 0)

    class Awaiting(unittest.IsolatedAsyncioTestCase):
        async def test_awaited(self):
            self.assertEqual(dist.get_rank(), 0)

    @pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9")
    def test_subtests(world, subtests):
        for i in range(3):
            with subtests.test(i=i):
                assert (world.rank, i) != (1, 1)
        Path("subtests-went-on").touch()

    class Sub(unittest.TestCase):
        def test_case_subtests(self):
            for i in range(3):
                with self.subTest(i=i):
                    self.assertNotEqual((dist.get_rank(), i), (1, 1))

    @pytest.fixture(scope="module", params=[3])
    @everyrank.once
    def saved(request, tmp_path_factory):
        path = tmp_path_factory.mktemp("saved")
        with open("once-ran", "a") as log:
            print("set-up", "RANK" in os.environ, file=log)
        everyrank.run(lambda world: (path / str(world.rank)).touch(), request.param)
        yield path
        with open("once-ran", "a") as log:
            print("teardown", file=log)

    @pytest.fixture
    @everyrank.once
    def listed(saved, tmp_path):
        (tmp_path / "list").write_text(str(len(list(saved.iterdir()))))

    @pytest.mark.parametrize("again", "ab")
    def test_once(world, listed, tmp_path, again):
        assert listed is None and (tmp_path / "list").read_text() == "3"

    @pytest.fixture
    @everyrank.once
    def misusing(monkeypatch):
        pass

    def test_once_with_a_ranks_fixture(misusing):
        pass

    @pytest.fixture
    @everyrank.once
    def unsendable():
        return (n for n in ())

    def test_once_unsendable(unsendable):
        pass

    def test_once_looked_up(request):
        request.getfixturevalue("unsendable")
"""
PLAIN = """
    import os
    def test_marked_late():
        assert "RANK" in os.environ
    def test_unmarked():
        assert "RANK" not in os.environ
    def test_world_unmarked(world):
        pass
"""

EXPECTED = {
    "test_hook[ranks2]": ("passed",),
    "test_rewritten_assertion[ranks2]": ("failed", "At index 1 diff: 1 != 0"),
    "test_capture_fixtures[ranks2]": ("passed",),
    "test_capfd[ranks2]": ("passed",),
    "test_patches[ranks2]": ("passed",),
    "test_warning_as_error[ranks2]": ("failed", "Rank 1 of 2 failed: FutureWarning: refused"),
    "test_late_tmp_path[ranks2]": ("passed",),
    "test_converted_by_a_hook[ranks2]": ("skipped", "not implemented"),
    "test_failed_by_a_hook[ranks2]": ("failed", "Rank 1", "soft"),
    "test_missing_fixture[ranks2]": ("error", "fixture 'nowhere' not found"),
    "test_skip_mark[ranks2]": ("skipped", "before any rank"),
    "test_method[ranks2-1]": ("passed",),
    "test_case[ranks2]": ("passed",),
    "test_case[ranks3]": ("passed",),
    "test_case_fails_before_a_collective[ranks2]": ("failed", "Rank 1 of 2 failed: AssertionError: 1 != 0"),
    "test_case_expected[ranks2]": ("xfailed",),
    "test_awaited[ranks2]": ("failed", "Rank 1 of 2 failed: AssertionError: 1 != 0"),
    "test_case_subtests[ranks2]": ("failed", "Rank 1 of 2 failed", "(1, 1) == (1, 1)"),
    "test_once[ranks2-3-a]": ("passed",),
    "test_once[ranks2-3-b]": ("passed",),
    "test_once_with_a_ranks_fixture[ranks2]": ("error", "uses 'monkeypatch', which runs in the ranks"),
    "test_once_unsendable[ranks2]": ("error", "cannot be sent to the ranks"),
    "test_once_looked_up[ranks2]": ("failed", "Name it as an argument"),
    "test_marked_late[ranks3]": ("passed",),
    "test_unmarked": ("passed",),
    "test_world_unmarked": ("error", "Mark the test with @pytest.mark.ranks(2)"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("inside"), conftest=CONFTEST, test_it=TESTS, test_plain=PLAIN)


@pytest.fixture(scope="module")
def run(project):
    return project.pytest("--durations=0")


@pytest.mark.parametrize("name", EXPECTED)
def test_result(run, name):
    run.expect(name, *EXPECTED[name])


def test_output_is_captured_for_each_rank(run):
    for rank in (0, 1):
        assert re.search(rf"Captured stdout of rank {rank} -+\npython {rank}\nnative {rank}\n", run.output)
        assert re.search(rf"Captured stderr of rank {rank} -+\nearly {rank}\n", run.output)
        assert re.search(rf"Captured log of rank {rank} -+\n(.*\n)?.*logged {rank}\n", run.output)
        assert f"python {rank}" in run["test_output[ranks2]"].stdout


def test_warnings_and_properties_arrive_once(run):
    assert run.output.count("FutureWarning: passed on") == 1
    assert run["test_property[ranks2]"].properties == {"answer": "42"}


def test_the_body_is_what_durations_calls_the_call(run):
    assert float(re.search(r"([\d.]+)s call +test_it.py::test_slow_body", run.output)[1]) >= 0.5


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9")
def test_each_subtest_is_reported_once(project, run):
    run.expect("test_subtests[ranks2]", "failed", "Rank 1 of 2 failed: subtest (i=1)")
    assert run.output.count("SUBFAILED(i=1) test_it.py::test_subtests") == 1
    assert (project.folder / "subtests-went-on").exists()


def test_a_once_fixture_runs_once_in_the_pytest_process(project, run):
    assert (project.folder / "once-ran").read_text() == "set-up False\nteardown\n"


def test_the_repeat_command_repeats_and_s_prefixes_lines(project, run):
    selector = re.search(r'Repeat with: pytest "(.*)"', run["test_output[ranks2]"].text)[1]
    again = project.pytest(selector, "-s")
    assert list(again.cases) == ["test_output[ranks2]"]
    assert "[rank 0] python 0\n" in again.output and "[rank 1] native 1\n" in again.output


def test_x_and_lf(tmp_path):
    tests = """
    import pytest
    @pytest.mark.ranks(1, 2, 3)
    def test_size(world):
        assert world.size != 2
    """
    project = Project(tmp_path, test_it=tests)
    assert list(project.pytest("-x").cases) == ["test_size[ranks1]", "test_size[ranks2]"]
    assert list(project.pytest("--lf").cases) == ["test_size[ranks2]"]


def test_the_debugger_gets_the_terminal_and_stops_the_clock(tmp_path):
    tests = """
    import pytest, torch.distributed as dist
    @pytest.mark.ranks(timeout=3)
    def test_breakpoint(world):
        secret = 6 * 7
        if world.rank == 1:
            breakpoint()
        dist.barrier()
    @pytest.mark.ranks
    def test_post_mortem(world):
        secret = 6 * 9
        dist.barrier()
        assert False
    """
    typed = "p 'stopped', secret\n__import__('time').sleep(3.5)\nc\np 'dead', secret\nc\n"
    run = Project(tmp_path, test_it=tests).pytest("--pdb", stdin=typed)
    assert "(Pdb rank 1) ('stopped', 42)" in run.output and run.output.count("('dead', 54)") == 1
    assert run.output.count("(Pdb") == 5
    run.expect("test_breakpoint[ranks2]", "passed")
    run.expect("test_post_mortem[ranks2]", "failed")
