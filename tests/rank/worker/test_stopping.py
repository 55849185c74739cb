"""The stop signal can come at any moment. None costs a rank its teardown, and none goes unheard."""

import pytest
from support.project import Project

CONFTEST = """
    import os, signal, time
    import pytest, torch.distributed as dist
    from everyrank._core.system.oscalls import STOP_SIGNAL

    handlers, arrived = [], []

    def pytest_ranks_setup(world):
        if world.rank == 0:
            handlers.append(signal.signal(STOP_SIGNAL, lambda *_: arrived.append(True)))
        if "EARLY" in os.environ:
            dist.barrier()
            assert world.rank == 0
            if os.environ["EARLY"] == "ours":
                await_the_stop()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup():
        if os.environ.get("EARLY") == "plugin":
            await_the_stop()
        return (yield)

    def await_the_stop():
        while not arrived:
            time.sleep(0.005)
        signal.signal(STOP_SIGNAL, handlers.pop())
        signal.raise_signal(STOP_SIGNAL)

    def pytest_runtest_makereport(item, call):
        if os.environ.get("RANK") == "0" and f"after_{call.when}" in item.name:
            await_the_stop()
"""
TESTS = """
    import time, unittest, weakref
    from pathlib import Path
    import pytest, torch.distributed as dist
    import everyrank
    from conftest import await_the_stop
    from everyrank._core.model.messages import LeaveTerminal
    from everyrank._core.system import framing
    from everyrank._rank.worker import link

    pytestmark = pytest.mark.ranks(2)

    @pytest.fixture(autouse=True)
    def leaves_a_mark(world, request):
        dist.barrier()
        yield
        Path(f"{request.node.originalname}-{world.rank}").touch()

    @pytest.fixture
    def broken(world):
        assert world.rank == 0

    def test_after_setup(broken):
        pass

    def test_after_call(world):
        assert world.rank == 0

    def test_while_talking(world, monkeypatch):
        assert world.rank == 0
        send = framing.send

        def slowly(*args):
            monkeypatch.undo()
            await_the_stop()
            send(*args)

        monkeypatch.setattr(framing, "send", slowly)
        link.current.send(LeaveTerminal())
        time.sleep(600)

    def test_in_a_finalizer(world):
        assert world.rank == 0
        weakref.finalize(set(), await_the_stop)
        time.sleep(600)

    @pytest.mark.parametrize(
        "_", [pytest.param(hook, marks=pytest.mark.ranks(env={"EARLY": hook})) for hook in ("ours", "plugin")]
    )
    def test_before_any_fixture(_):
        pass

    class TestCase(unittest.TestCase):
        def run(self, result):
            if everyrank.current_world().rank == 0:
                await_the_stop()
            return super().run(result)

        def setUp(self):
            assert everyrank.current_world().rank == 0
            time.sleep(600)

        def test_between_the_steps_of_a_case(self):
            pass
"""
MOMENTS = ("after_setup", "after_call", "while_talking", "in_a_finalizer", "between_the_steps_of_a_case")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("stopping"), test_it=TESTS, conftest=CONFTEST)
    return project, project.pytest()


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_stopped_rank_tears_down_and_is_not_blamed(stopped, moment):
    project, run = stopped
    case = run[f"test_{moment}[ranks2]"]
    assert case.outcome in ("failed", "error") and "Rank 1 of 2 failed" in case.message, run.output
    assert all((project.folder / f"test_{moment}-{rank}").exists() for rank in range(2)), run.output
    assert "Exception ignored" not in run.output


@pytest.mark.parametrize("hook", ["ours", "plugin"])
def test_a_set_up_that_never_began_adds_no_error_of_pytests_own(stopped, hook):
    case = stopped[1].expect(
        f"test_before_any_fixture[ranks2-{hook}]", "error", "Rank 1 of 2 failed in set-up"
    )
    assert "in teardown" not in case.text and "Rank 0 was stopped" in case.text, case.text
