"""What `ranks_rpc` does when things go wrong. examples/test_rpc.py shows it at work."""

import pytest
from support.project import Project

TESTS = """
import os, signal, sys, threading, time, traceback
import pytest
from torch.distributed import rpc

pytestmark = pytest.mark.ranks(2, timeout=200)
STATE = {}
BODY_ENDED = threading.Event()

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def fail():
    raise ValueError("in the handler")

def forever():
    threading.Event().wait()

def wait_until_in(function):
    def running():
        stacks = [traceback.walk_stack(top) for top in sys._current_frames().values()]
        return {frame.f_code.co_name for stack in stacks for frame, _ in stack}

    while function not in running():
        time.sleep(0.01)

def read_after_the_body():
    BODY_ENDED.wait()
    # The rank has gone as far as it can without the supervisor's answer.
    wait_until_in("ask")
    return STATE["value"]

@pytest.fixture
def state(ranks_rpc):
    STATE["value"] = 7
    yield
    STATE.clear()

@pytest.fixture
def dies_in_teardown(world, ranks_rpc):
    yield
    if world.rank == 1:
        rpc.rpc_sync("worker0", wait_until_in, args=("shutdown",))
        die()

def test_fixtures_last_while_peers_call(world, ranks_rpc, state):
    if world.rank == 0:
        assert rpc.rpc_sync("worker1", read_after_the_body) == 7
    BODY_ENDED.set()

def test_worker_fails(world, ranks_rpc):
    assert world.rank == 0, "the worker's own failure"
    rpc.rpc_sync("worker1", forever)

def test_driver_fails(world, ranks_rpc):
    if world.rank == 0:
        rpc.rpc_async("worker1", forever)
        rpc.rpc_sync("worker1", fail)

def test_worker_dies(world, ranks_rpc):
    if world.rank == 0:
        rpc.rpc_sync("worker1", die)

def test_worker_dies_in_teardown(dies_in_teardown):
    pass

def test_skip(world, ranks_rpc):
    if world.rank == 1:
        pytest.skip("not here")

def test_own_shutdown(ranks_rpc):
    rpc.shutdown()

@pytest.mark.ranks(init=False, engine="pool")
@pytest.mark.parametrize("turn", [1, 2])
def test_pool(world, ranks_rpc, turn):
    assert rpc.remote(ranks_rpc[1 - world.rank], abs, args=(-turn,)).to_here() == turn
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("rpc"), test_it=TESTS).pytest()


@pytest.mark.parametrize(
    "name",
    [
        "test_fixtures_last_while_peers_call[ranks2]",
        "test_own_shutdown[ranks2]",
        "test_pool[ranks2-1]",
        "test_pool[ranks2-2]",
    ],
)
def test_passes(run, name):
    run.expect(name, "passed")


@pytest.mark.parametrize(
    ("name", "outcome", "phrases"),
    [
        ("worker_fails", "failed", ["Rank 1 of 2 failed", "the worker's own failure"]),
        ("driver_fails", "failed", ["Rank 0 of 2 failed", "in the handler"]),
        ("worker_dies", "failed", ["Rank 1 of 2 was killed by SIGKILL"]),
        ("worker_dies_in_teardown", "failed", ["Rank 1 of 2 was killed by SIGKILL in teardown"]),
        ("skip", "skipped", ["not here"]),
    ],
)
def test_trouble_gives_one_cause_and_no_hung_shutdown(run, name, outcome, phrases):
    case = run.expect(f"test_{name}[ranks2]", outcome, *phrases)
    assert "timed out after" not in case.text
    assert case.text.count(" of 2 ") <= 1
