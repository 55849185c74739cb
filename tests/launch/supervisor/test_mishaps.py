"""What goes wrong around a test, and not in it, neither hides nor makes a failure."""

import os
import signal
import subprocess
import time

import pytest
from support.project import Project, wait_for

TESTS = """
    import os, resource, signal, threading, time, unittest, warnings
    from pathlib import Path
    import psutil, pytest, torch, torch.distributed as dist
    import everyrank

    xfail = pytest.mark.xfail(strict=True)
    no_group = pytest.mark.ranks(2, env={"GLOO_SOCKET_IFNAME": "nosuch0"})

    @xfail
    @no_group
    def test_no_group():
        pass

    @pytest.mark.xfail(raises=everyrank.WorldError)
    @no_group
    def test_no_group_expected_by_name():
        pass

    @pytest.mark.ranks_xfail(reason="known", device="cpu")
    @no_group
    def test_no_group_ranks_xfail():
        pass

    class Case(everyrank.DistributedTestCase):
        @no_group
        @unittest.expectedFailure
        def test_no_group_expected_failure(self):
            pass

    @xfail
    def test_no_group_in_run():
        everyrank.run(print, 2, env={"GLOO_SOCKET_IFNAME": "nosuch0"})

    @xfail
    def test_misuse_of_run():
        everyrank.run(print, 0)

    @pytest.mark.xfail(raises=everyrank.UsageError)
    def test_misuse_of_run_expected_by_name():
        everyrank.run(print, 0)

    @xfail
    def test_failure_in_run():
        everyrank.run(lambda world: 1 / 0, 1)

    @pytest.fixture
    @everyrank.once
    def no_descriptors():
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 12, limits[1]))
        yield
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    @xfail
    @pytest.mark.ranks(8)
    def test_no_descriptors(no_descriptors):
        pass

    @pytest.mark.xfail(raises=everyrank.WorldError)
    @pytest.mark.ranks(1)
    def test_fork_server_dies():
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    def stuck_helper():
        time.sleep(600)

    @pytest.mark.ranks(1, timeout=3)
    def test_thread_hangs():
        thread = threading.Thread(target=stuck_helper, daemon=True)
        thread.start()
        thread.join()

    def test_trace_folder_goes():
        for path in Path("traces").iterdir():
            path.unlink()
        Path("traces").rmdir()
        Path("traces").touch()

    @pytest.mark.ranks(2)
    def test_passes_without_a_trace():
        pass

    @pytest.mark.ranks(2, engine="thread")
    def test_threads_have_no_trace():
        pass

    @pytest.mark.ranks(2)
    def test_fails_without_a_trace():
        raise KeyError("the real cause")

    @pytest.mark.ranks(1)
    def test_warning_of_a_class_that_cannot_be_sent():
        class Odd(Warning):
            lock = threading.Lock()
        warnings.warn("still shown", Odd)

    @pytest.mark.xfail
    @pytest.mark.ranks(2)
    def test_one_rank_exits(world):
        dist.barrier()
        if world.rank == 0:
            pytest.exit("nothing more to do", returncode=0)
        raise KeyError("must be reported")

    def test_after_the_exit():
        pass
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    # Folders with the names of a library's are the user's all the same.
    return Project(tmp_path_factory.mktemp("mishaps") / "lib" / "my-packages" / "xdist", test_it=TESTS)


@pytest.fixture(scope="module")
def run(project):
    return project.pytest("--ranks-trace=traces")


@pytest.mark.parametrize("kind", ["", "_expected_by_name", "_ranks_xfail", "_expected_failure"])
def test_no_xfail_expects_a_group_that_cannot_be_made(run, kind):
    run.expect(f"test_no_group{kind}[ranks2]", "error", "while joining the group", "nosuch0")


def test_nor_does_that_of_unittests_own_runner(project):
    run = project.python("-m", "unittest", "test_it")
    assert run.code == 1 and "while joining the group" in run.output and "errors=1" in run.output


def test_no_xfail_expects_ranks_that_cannot_start_or_lose_their_fork_server(run):
    run.expect("test_no_descriptors[ranks8]", "error", "WorldError", "could not run the ranks")
    run.expect("test_fork_server_dies[ranks1]", "failed", "its fork server")


def test_xfail_around_run(run):
    run.expect("test_no_group_in_run", "failed", "while joining the group")
    run.expect("test_misuse_of_run", "failed", "at least 1")
    run.expect("test_misuse_of_run_expected_by_name", "xfailed")
    run.expect("test_failure_in_run", "xfailed")


def test_a_timeout_shows_the_users_threads_in_any_folder(run):
    run.expect("test_thread_hangs[ranks1]", "failed", "in test_thread_hangs", "in stuck_helper")


def test_a_trace_that_cannot_be_written_changes_no_verdict(run):
    run.expect("test_passes_without_a_trace[ranks2]", "passed")
    run.expect("test_fails_without_a_trace[ranks2]", "failed", "the real cause", "no trace could be written")
    assert run.output.count("everyrank: no trace could be written") == 1
    assert "everyrank: the thread engine writes no traces" in run.output


def test_a_warning_arrives_even_without_its_class(run):
    assert "UserWarning: still shown" in run.output


def test_one_ranks_exit_ends_the_session_and_hides_no_failure(run):
    case = run.expect("test_one_rank_exits[ranks2]", "failed", "nothing more to do")
    assert run.code == 1 and "test_after_the_exit" not in run.cases
    # On a busy machine rank 1 may be stopped first.
    assert case.text.startswith("Rank 1 of 2 failed: KeyError") or "Rank 1 was stopped" in case.text


def test_an_exit_of_every_rank_chooses_the_status(tmp_path):
    tests = """
    import pytest
    @pytest.fixture
    def exits(world):
        yield
        pytest.exit("enough", returncode=7 * world.rank)
    @pytest.mark.ranks(2)
    def test_exits(exits):
        pass
    """
    run = Project(tmp_path, test_it=tests).pytest()
    assert run.code == 7 and "Exit: enough" in run.output


def test_time_for_which_pytest_is_suspended_does_not_count(tmp_path):
    tests = """
    import os, time, pytest, torch.distributed as dist
    @pytest.mark.parametrize("name", [
        pytest.param(name, marks=pytest.mark.ranks(2, timeout=4, engine=name)) for name in ("fork", "thread")
    ])
    def test_short(name):
        if dist.get_rank() == 0:
            open(name, "w").close()
        while os.path.exists(name):
            time.sleep(0.02)
    """
    project = Project(tmp_path, test_it=tests)
    options = {"cwd": tmp_path, "env": project.environment(), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(project.command(), **options) as session:
        for name in ("fork", "thread"):
            assert wait_for((tmp_path / name).exists)
            session.send_signal(signal.SIGSTOP)
            time.sleep(4.5)
            session.send_signal(signal.SIGCONT)
            time.sleep(0.2)
            os.unlink(tmp_path / name)
        assert "2 passed" in session.communicate()[0]
