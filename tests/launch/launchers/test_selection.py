"""Forking where it is right, and `spawn`, with the reason, where it is not."""

import sys
import threading
from contextlib import closing
from functools import partial
from types import ModuleType

import pytest
from support.project import Project

from everyrank import UsageError
from everyrank._front.api.specs import make_spec
from everyrank._launch.launchers.forkserver.hazards import Hazard, HazardDetector
from everyrank._launch.launchers.selection import Launchers
from everyrank._launch.launchers.spawn import SpawnLauncher

HEAD = """
    import os, pytest, torch
    IMPORTED_BY = os.getpid()
    pytestmark = pytest.mark.ranks(2)
    def forked():
        return os.getpid() != IMPORTED_BY
"""
READER = "import os\nRANK = int(os.environ.get('RANK', 0))\n"


def test_only_the_tests_concerned_are_spawned(tmp_path):
    reads = """
    def test_NAME(world):
        assert not forked() and reader.RANK == world.rank
    """
    project = Project(
        tmp_path,
        reader=READER,
        test_a_reads=HEAD
        + "    import reader"
        + reads.replace("NAME", "reads")
        + """
    @pytest.mark.ranks(engine="fork")
    def test_asks_for_fork(world):
        assert forked() and reader.RANK == 0
    """,
        test_b_finds_it_imported=HEAD + "    import reader" + reads.replace("NAME", "finds_it_imported"),
        test_b_has_a_copy=HEAD
        + """
    ENV = os.environ.copy()
    def test_has_a_copy(world):
        assert not forked() and int(ENV["RANK"]) == world.rank
    """,
        test_c_clean=HEAD
        + """
    def test_imports_it_late(world):
        import reader
        assert forked() and reader.RANK == world.rank
    """,
    )
    run = project.pytest()
    run.expect_all_passed(5)
    assert "spawn engine for test_b_has_a_copy.py: test_b_has_a_copy copies the environment" in run.output
    assert "ranks are forked as asked, though reader reads RANK as it is imported" in run.output
    assert "spawn engine for test_a_reads.py: reader reads RANK as it is imported" in run.output
    assert "spawn engine for test_b_finds_it_imported.py" in run.output
    assert "test_c_clean.py:" not in run.output


def test_a_thread_started_by_an_import_means_spawn(tmp_path):
    tests = """
    from concurrent.futures import ThreadPoolExecutor
    POOL = ThreadPoolExecutor(1, "worker")
    POOL.submit(int).result()
    def test_uses_the_thread(world):
        assert not forked() and POOL.submit(int, "7").result(30) == 7
    """
    run = Project(tmp_path, test_it=HEAD + tests).pytest()
    run.expect_all_passed(1)
    assert run.output.count("an import started the thread 'worker_0'") == 1


def test_a_thread_is_not_harmless_for_the_name_of_its_module(tmp_path, monkeypatch):
    module = ModuleType("pytest_helpers")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("def wait(event): event.wait()", vars(module))
    with closing(HazardDetector()) as hazard_detector:
        done = threading.Event()
        threading.Thread(target=module.wait, args=(done,), name="helper").start()
    try:
        for folder, counts in (("tests", True), ("site-packages", False)):
            module.__file__ = str(tmp_path / folder / "pytest_helpers.py")
            assert any("'helper'" in hazard.reason for hazard in hazard_detector.hazards(())) == counts
    finally:
        done.set()


def test_a_fork_server_that_cannot_start_means_spawn():
    told = []
    with closing(Launchers(lambda *_: partial(int, "no number"), told.append)) as engines:
        assert isinstance(engines.choose(make_spec(2)), SpawnLauncher)
    assert len(told) == 1 and "failed to start (ValueError" in told[0]


@pytest.mark.parametrize("env", [{}, {"TORCH_LOGS": "dynamo"}])
def test_threads_are_refused_a_module_that_read_the_rank_whatever_else_forbids_a_fork(env):
    hazards = [Hazard("an import made a process group"), Hazard("log reads RANK", "read", module="log")]
    with closing(Launchers(lambda *_: list, print, hazards)) as engines:
        with pytest.raises(UsageError, match="log reads RANK, but on the thread engine"):
            engines.choose(make_spec(1, env=env, engine="thread"))
        assert isinstance(engines.choose(make_spec(1, env=env)), SpawnLauncher)


def test_threads_only_hear_of_a_read_that_is_merely_possible():
    told, hazards = [], [Hazard("log may read RANK", "read", module="log", plain=False)]
    with closing(Launchers(lambda *_: list, told.append, hazards)) as engines:
        engines.choose(make_spec(1, engine="thread"))
    assert "log may read RANK, but on the thread engine all ranks share" in told[0]


def test_a_variable_that_torch_reads_on_import_means_spawn():
    told = []
    with closing(Launchers(lambda *_: list, told.append)) as engines:
        assert isinstance(engines.choose(make_spec(2, env={"TORCH_LOGS": "dynamo"})), SpawnLauncher)
    assert "`env` sets TORCH_LOGS" in told[0]


def test_multiprocessing_that_was_first_used_by_an_import(tmp_path):
    tests = """
    import multiprocessing, psutil
    from multiprocessing import resource_tracker, shared_memory
    CONTEXT = multiprocessing.get_context("forkserver")

    def rank_in_a_worker():
        with CONTEXT.Pool(1) as pool:
            return pool.apply(os.getenv, ("RANK",))

    rank_in_a_worker()
    MANAGER = CONTEXT.Manager()
    DOUBLES = MANAGER.list(range(0, 1000, 2))
    assert DOUBLES[1] == 2

    def test_forkserver(world):
        assert forked() and rank_in_a_worker() == str(world.rank)

    @pytest.mark.ranks(timeout=60)
    def test_manager(world):
        torch.distributed.barrier()
        for at in range(world.rank, 500, 2):
            assert DOUBLES[at] == 2 * at

    def test_tracker(world):
        memory = shared_memory.SharedMemory(create=True, size=8)
        memory.close(), memory.unlink()
        # From Python 3.12.10 its destructor waits for the process with this id.
        pid = resource_tracker._resource_tracker._pid
        assert pid is None or psutil.Process(pid).ppid() == os.getpid()
    """
    Project(tmp_path, test_it=HEAD + tests).pytest().expect_all_passed(3)


def test_what_does_not_cost_the_fast_path(tmp_path):
    tests = """
    import reader, threading
    os.environ.setdefault("MASTER_ADDR", "localhost")
    COPY = os.environ.copy()
    finished = threading.Thread(target=int)
    finished.start(), finished.join()
    # Starts OpenMP's threads, which a forked child would wait for.
    torch.set_num_threads(2)
    torch.rand(1000, 1000).softmax(1)

    @pytest.mark.ranks(env={"OMP_NUM_THREADS": "2"}, timeout=60)
    def test_with_two_threads(world):
        assert forked() and torch.get_num_threads() == 2
        torch.rand(1000, 1000).softmax(1)

    @pytest.mark.ranks(env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
    def test_debug_level(world):
        assert forked() and torch.distributed.get_debug_level().name == "DETAIL"
        torch.distributed.barrier()

    def test_preloaded(world):
        import sys
        assert forked() and sys.modules["heavy"].PID != os.getpid()
    """
    project = Project(tmp_path, reader=READER, heavy="import os\nPID = os.getpid()", test_it=HEAD + tests)
    project.configure("ranks_allow_import_reads = reader\nranks_preload = heavy\n")
    run = project.pytest()
    run.expect_all_passed(3)
    assert "spawn" not in run.output


def test_hash_seeds_differ_along_every_axis_and_parameters_agree(tmp_path):
    tests = """
    import threading, torch.distributed as dist
    WORDS = {f"word{n}" for n in range(12)}
    ONLY = object()

    def gathered(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    @pytest.mark.ranks(4)
    def test_seeds(world, request):
        a, b, c, d = gathered(hash("text"))
        assert forked() and a == d != b == c
        assert request.config.getoption("flavour") == "salty"

    @pytest.mark.parametrize("cfg", [{"order": list(WORDS)}])
    @pytest.mark.parametrize("only", [ONLY])
    def test_sent(world, cfg, only):
        assert gathered(cfg) == [cfg, cfg] and only is ONLY

    @pytest.mark.parametrize("cfg", [(threading.Lock(), WORDS)])
    def test_alike(world, cfg):
        assert cfg[1] == WORDS

    @pytest.mark.parametrize("cfg", [(threading.Lock(), list(WORDS))])
    def test_unlike(world, cfg):
        pass

    @pytest.mark.parametrize("pid", [os.getpid()])
    def test_id_differs(world, pid):
        assert gathered(pid) == [pid, pid] and pid != IMPORTED_BY
    """
    conftest = "def pytest_addoption(parser):\n    parser.addoption('--flavour')"
    project = Project(tmp_path, test_it=HEAD + tests, conftest=conftest)
    run = project.pytest("--ranks-hash-seeds=2", "--flavour=salty")
    run.expect(
        "test_unlike[ranks2-cfg0]", "error", "'cfg' is not the same in this rank", "--ranks-hash-seeds=2"
    )
    del run.cases["test_unlike[ranks2-cfg0]"]
    assert [case.outcome for case in run.cases.values()] == ["passed"] * 4, run.output
