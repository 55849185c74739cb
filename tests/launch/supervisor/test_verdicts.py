"""How the ranks' outcomes merge into one result."""

import pytest
from support.project import Project

TESTS = """
    import functools, os, signal, time, unittest
    from pathlib import Path
    import pytest, torch, torch.distributed as dist
    import everyrank

    pytestmark = pytest.mark.ranks(2, timeout=120)
    xfail = pytest.mark.xfail

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def test_all_skip(world):
        pytest.importorskip("no_such_module")

    def test_one_skips_and_its_peer_waits(world):
        if world.rank == 1:
            pytest.skip("not here")
        dist.barrier()

    @pytest.fixture
    def barrier_after():
        yield
        dist.barrier()

    def test_a_skipped_ranks_teardown_does_not_meet_the_body(world, barrier_after):
        if world.rank == 1:
            pytest.skip("not here")
        dist.all_reduce(torch.ones(1000))

    def test_failure_beats_skip(world):
        dist.barrier()
        if world.rank == 0:
            pytest.skip("not here")
        raise ValueError("real")

    def test_crash_beats_skip(world):
        dist.barrier()
        pytest.skip("not here") if world.rank == 0 else die()

    def test_crash_beats_skip_when_the_fork_server_is_late(world):
        import subprocess
        dist.barrier()
        if world.rank == 0:
            pytest.skip("not here")
        server = os.getppid()
        subprocess.Popen(["sh", "-c", f"sleep 2.5; kill -CONT {server}"], start_new_session=True)
        os.kill(server, signal.SIGSTOP)
        die()

    def test_crash_after_the_last_collective(world):
        dist.barrier()
        if world.rank == 1:
            die()

    @pytest.mark.ranks(4)
    def test_first_cause_first(world):
        if world.rank == 2:
            raise KeyError("the cause")
        dist.barrier()

    @pytest.mark.ranks(4)
    def test_equal_failures(world):
        dist.barrier()
        assert world.size == 5

    def test_a_socket_of_the_tests_is_no_lost_peer(world):
        dist.barrier()
        if world.rank == 0:
            pytest.skip("not here")
        raise ConnectionResetError("Connection reset by peer")

    @pytest.fixture
    def leaves_a_mark(world):
        yield
        Path(f"torn-down-{world.rank}").touch()

    def test_teardown_runs_in_a_busy_peer(world, leaves_a_mark):
        assert world.rank == 0
        time.sleep(600)

    @pytest.fixture
    def broken_on_one(world):
        assert world.rank == 0

    def test_no_body_starts_unless_all_are_set_up(world, broken_on_one):
        Path("body-ran").touch()

    @xfail(raises=ValueError, strict=True)
    def test_xfail_on_one_rank(world):
        if world.rank == 1:
            raise ValueError
        dist.barrier()

    @xfail(raises=ValueError)
    def test_xfail_and_another_error(world):
        dist.barrier()
        raise (ValueError, TypeError)[world.rank]

    @xfail(strict=True)
    def test_strict_xfail_that_passes(world):
        pass

    @xfail
    def test_xfail_does_not_excuse_a_crash(world):
        die()

    @xfail(raises=Exception)
    def test_nor_does_a_wide_raises(world):
        die()

    @xfail
    @pytest.mark.ranks(timeout=0.5)
    def test_xfail_does_not_excuse_a_timeout(world):
        time.sleep(600)

    @xfail(raises=everyrank.WorldError)
    def test_xfail_of_a_crash_by_name(world):
        die()

    @xfail(raises=pytest.fail.Exception)
    def test_xfail_of_pytest_fail(world):
        pytest.fail("as planned")

    class Stubborn(ValueError):
        def __init__(self, a, b):
            super().__init__(a)

    @xfail(raises=Stubborn)
    def test_xfail_of_an_error_that_cannot_be_unpickled(world):
        raise Stubborn(1, 2)

    @xfail
    @pytest.mark.ranks(engine="frok")
    def test_xfail_does_not_excuse_misuse(world):
        pass

    def test_xfail_called(world):
        pytest.xfail("later")

    def test_xfail_added_by_the_test(world, request):
        request.applymarker(xfail(reason="known"))
        assert world.rank == 0

    def needs(count):
        def decorate(test):
            return test
        return decorate

    def without_brackets(count):
        @functools.wraps(count)
        def decorate(*args, **kwargs):
            return lambda: None
        return decorate

    @without_brackets
    def test_decorator_without_brackets(world):
        pass

    async def test_never_awaited(world):
        pass

    class Case(unittest.TestCase):
        @needs
        def test_method_without_brackets(self):
            pass

        async def test_method_never_awaited(self):
            pass

    def test_forked_child_does_not_speak_for_the_rank(world):
        if (pid := os.fork()) == 0:
            return
        os.waitpid(pid, 0)
        assert world.rank == 0

    def test_makes_the_group_again(world):
        dist.init_process_group("gloo")

    def test_collective_in_finally(world):
        try:
            {0: 0}[world.rank]
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()

    @pytest.mark.filterwarnings("error::everyrank.FindingWarning")
    def test_finding_made_an_error_by_a_filter(world):
        dist.all_reduce(torch.ones((2, 3) if world.rank else (6,)))

    def test_keyboard_interrupt_in_a_rank(world):
        raise KeyboardInterrupt

    @pytest.mark.ranks(backend="nccl", device="cuda", timeout=1)
    @pytest.mark.parametrize("_", [pytest.param(0, marks=pytest.mark.ranks(64))])
    def test_lacking(world, _):
        pass
"""

EXPECTED = {
    "test_all_skip": ("skipped", "no_such_module", "(ranks 0-1)"),
    "test_one_skips_and_its_peer_waits": ("skipped", "not here (rank 1); rank 0 did not finish"),
    "test_a_skipped_ranks_teardown_does_not_meet_the_body": ("skipped", "not here (rank 1)"),
    "test_failure_beats_skip": ("failed", "Rank 1 of 2 failed: ValueError: real", "Rank 0 skipped"),
    "test_crash_beats_skip": ("failed", "Rank 1 of 2 was killed by SIGKILL"),
    "test_crash_beats_skip_when_the_fork_server_is_late": ("failed", "Rank 1 of 2 was killed by SIGKILL"),
    "test_crash_after_the_last_collective": ("failed", "Rank 1 of 2 was killed by SIGKILL"),
    "test_a_socket_of_the_tests_is_no_lost_peer": ("failed", "ConnectionResetError"),
    "test_teardown_runs_in_a_busy_peer": ("failed", "Rank 1 of 2 failed", "Rank 0 was stopped"),
    "test_no_body_starts_unless_all_are_set_up": ("error", "Rank 1 of 2 failed in set-up"),
    "test_xfail_on_one_rank": ("xfailed",),
    "test_xfail_and_another_error": ("failed", "TypeError"),
    "test_strict_xfail_that_passes": ("failed", "XPASS(strict)"),
    "test_xfail_does_not_excuse_a_crash": ("failed", "SIGKILL"),
    "test_nor_does_a_wide_raises": ("failed", "SIGKILL"),
    "test_xfail_does_not_excuse_a_timeout": ("timed out",),
    "test_xfail_of_a_crash_by_name": ("xfailed",),
    "test_xfail_of_pytest_fail": ("xfailed",),
    "test_xfail_of_an_error_that_cannot_be_unpickled": ("xfailed",),
    "test_xfail_called": ("xfailed", "later"),
    "test_xfail_added_by_the_test": ("xfailed", "known"),
    "test_decorator_without_brackets": ("failed", "body did not run", "brackets"),
    "test_method_without_brackets": ("failed", "body did not run", "brackets"),
    "test_method_never_awaited": ("failed", "body did not run", "awaited"),
    "test_forked_child_does_not_speak_for_the_rank": ("failed", "Rank 1 of 2 failed"),
    "test_makes_the_group_again": ("failed", "init=False"),
    "test_collective_in_finally": ("failed", "KeyError: 1, raised at test_verdicts.py:"),
    "test_finding_made_an_error_by_a_filter": ("failed", "[shape-differs]", "Repeat with"),
    "test_keyboard_interrupt_in_a_rank": ("failed", "KeyboardInterrupt"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("verdicts"), test_verdicts=TESTS)


@pytest.fixture(scope="module")
def run(project):
    return project.pytest()


@pytest.mark.parametrize("name", EXPECTED)
def test_verdict(run, name):
    if EXPECTED[name] == ("timed out",):
        # On a busy machine half a second can pass before the body begins.
        case = run[f"{name}[ranks2]"]
        assert case.outcome in ("failed", "error") and "timed out after 0.5 s" in case.text
    else:
        run.expect(f"{name}[ranks2]", *EXPECTED[name])


def test_an_async_test_that_nothing_awaits_does_not_pass(run):
    assert run["test_never_awaited[ranks2]"].outcome in ("failed", "skipped")


def test_misuse_is_not_excused(run):
    run.expect("test_xfail_does_not_excuse_misuse", "error", "Did you mean 'fork'?")


def test_the_report_leads_with_the_first_cause_and_gives_the_peers_one_line(run):
    lines = run["test_first_cause_first[ranks4]"].text.strip().splitlines()
    assert lines[0] == "Rank 2 of 4 failed: KeyError: 'the cause'"
    assert lines[-2].startswith("Rank") and "gloo" not in "\n".join(lines).replace("backend='gloo'", "")


def test_equal_failures_are_shown_once(run):
    text = run["test_equal_failures[ranks4]"].text
    assert text.startswith("Ranks 0-3 of 4 failed: AssertionError: assert 4 == 5")
    assert text.count("def test_equal_failures") == 1


def test_what_ran_and_what_did_not(project, run):
    assert sorted(path.name for path in project.folder.glob("torn-down-*")) == ["torn-down-0", "torn-down-1"]
    assert not (project.folder / "body-ran").exists()


def test_a_missing_device_skips_and_is_counted(run):
    run.expect("test_lacking[ranks64-0]", "skipped", "cuda")
    assert "1 test skipped for a missing device or backend" in run.output


def test_require_fails_what_would_skip_for_hardware_or_on_some_ranks(project):
    run = project.pytest("--ranks-require", "-k", "lacking or all_skip or one_skips")
    run.expect("test_lacking[ranks64-0]", "error", "--ranks-require")
    run.expect("test_one_skips_and_its_peer_waits[ranks2]", "failed", "Only rank 1 skipped (not here)")
    run.expect("test_all_skip[ranks2]", "skipped")
