"""Ranks that live on between tests, and never carry one test's damage into the next."""

import itertools
import json
import os
import threading
import time

import psutil
import pytest
import torch
from support.project import Project

import everyrank
from everyrank._launch.engines.pool import MOST_IDLE

TESTS = """
    import json, os, random, signal, datetime
    import pytest, torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    pytestmark = pytest.mark.ranks(2, engine="pool")
    START = os.getcwd()

    def log(name, value):
        with open(os.path.join(START, f"log-{os.environ['RANK']}"), "a") as file:
            print(json.dumps([name, value]), file=file)

    @pytest.fixture(scope="module", autouse=True)
    def lasting():
        os.environ["LASTING"] = "yes"
        log("set-up", os.getpid())
        yield dist.new_group()
        log("teardown", os.getpid())

    @pytest.fixture(autouse=True)
    def which_process(request):
        log(request.node.name, os.getpid())

    def test_litters(world, tmp_path):
        os.environ["LITTER"] = "1"
        del os.environ["LASTING"]
        os.chdir(tmp_path)
        torch.set_default_dtype(torch.float64)
        dist.new_group()
        torch.set_default_device("meta")

    def test_finds_it_tidy(world, lasting):
        assert "LITTER" not in os.environ and os.environ["LASTING"] == "yes" and os.getcwd() == START
        assert (torch.ones(1).dtype, torch.ones(1).device.type) == (torch.float32, "cpu")
        assert dist.get_pg_count() and len(dist.distributed_c10d._world.pg_names) == 2
        dist.barrier(lasting)

    @pytest.mark.parametrize("again", range(2))
    def test_equal_meshes(world, again):
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))["b"]
        assert (distribute_tensor(torch.ones(4), mesh, [Shard(0)]) * 2).full_tensor().sum() == 8

    def test_draws(world):
        log("draw", [torch.rand(()).item(), random.random()])

    @pytest.mark.parametrize("damage", ["failure", "death", "pending", "raised", "destroyed", "finding"])
    @pytest.mark.parametrize("step", ["do", "after"], scope="function")
    def test_damage(world, damage, step):
        if step == "after":
            return dist.barrier()
        if damage == "failure":
            assert world.rank == 0
        elif damage == "death" and world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        elif damage == "pending":
            test_damage.kept = dist.all_reduce(torch.ones(1), async_op=True)
        elif damage == "raised" and world.rank == 0:
            with pytest.raises(RuntimeError):
                dist.irecv(torch.ones(1), 1).wait(datetime.timedelta(milliseconds=50))
        elif damage == "destroyed":
            dist.destroy_process_group()
        elif damage == "finding":
            dist.all_reduce(torch.ones(1), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[world.rank])
"""
CONFTEST = """
    def pytest_collection_modifyitems(items):
        items.sort(key=lambda item: item.callspec.params["damage"] if "damage" in item.name else "")
"""
DAMAGE = ("death", "destroyed", "failure", "finding", "pending", "raised")


def read_log(project):
    return [json.loads(line) for line in (project.folder / "log-0").read_text().splitlines()]


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("pool"), test_it=TESTS, conftest=CONFTEST)
    return project, project.pytest(), read_log(project)


def test_sound_tests_share_their_ranks_and_wider_fixtures(pooled):
    _, run, log = pooled
    before_damage = list(itertools.takewhile(lambda entry: "damage" not in entry[0], log))
    assert len({pid for name, pid in before_damage if name != "draw"}) == 1
    assert [name for name, _ in before_damage].count("set-up") == 1
    for name in (
        "litters[ranks2]",
        "finds_it_tidy[ranks2]",
        "equal_meshes[ranks2-0]",
        "equal_meshes[ranks2-1]",
    ):
        run.expect(f"test_{name}", "passed")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_pool_is_replaced(pooled, damage):
    _, run, log = pooled
    before, after = (f"test_damage[ranks2-{step}-{damage}]" for step in ("do", "after"))
    assert run[before].outcome == ("failed" if damage in ("death", "failure", "finding") else "passed")
    run.expect(after, "passed")
    assert dict(log)[before] != dict(log)[after]


def test_every_set_up_has_its_teardown(pooled):
    log = pooled[2]
    assert [pid for name, pid in log if name == "set-up"] == [pid for name, pid in log if name == "teardown"]


def test_random_numbers_depend_on_neither_the_engine_nor_earlier_tests(pooled, tmp_path):
    project = Project(tmp_path, test_it=TESTS.replace('engine="pool"', 'engine="fork"'))
    project.pytest("-k", "draws").expect_all_passed(1)
    assert dict(read_log(project))["draw"] == dict(pooled[2])["draw"]


def test_a_teardown_that_fails_after_the_pools_last_test_fails_the_run(tmp_path):
    tests = """
    import pytest
    pytestmark = pytest.mark.ranks(engine="pool")
    @pytest.fixture(scope="session", autouse=True)
    def broken():
        yield
        raise ValueError("in the end")
    def test_one(): pass
    @pytest.mark.skip
    def test_that_never_comes(): pass
    """
    run = Project(tmp_path, test_it=tests).pytest()
    assert run.code == 1 and "ValueError: in the end" in run.output


def test_a_rank_that_cannot_be_kept_leaves_as_a_forked_one_would():
    def body(world):
        # Only rank 1 finds the mismatch. Rank 0 learns of it when the connection closes.
        with pytest.raises(RuntimeError):
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2 + world.rank, 2))

    assert everyrank.run(body, 2, engine="pool", timeout=60) == [None, None]


def test_a_dead_rank_is_replaced_before_its_fork_server_has_noticed():
    def pid():
        return everyrank.run(lambda world: os.getpid(), 1, engine="pool")[0]

    victim = psutil.Process(pid())
    host = victim.parent()
    host.suspend()
    victim.kill()
    while victim.status() != psutil.STATUS_ZOMBIE or victim.num_threads() > 1:
        time.sleep(0.01)
    threading.Timer(0.2, host.resume).start()
    assert pid() != victim.pid


def test_idle_pools_are_bounded_and_a_dead_one_is_replaced():
    def pids(number):
        return everyrank.run(lambda world: os.getpid(), 1, engine="pool", env={"POOL": str(number)})[0]

    made = [pids(number) for number in range(MOST_IDLE + 1)]
    assert pids(MOST_IDLE) == made[-1]
    assert pids(0) != made[0]
    victim = psutil.Process(made[-1])
    victim.kill()
    victim.wait(30)
    assert pids(MOST_IDLE) != made[-1]
