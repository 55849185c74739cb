"""Forking where it is right, and `spawn`, with the reason, where it is not."""

from support.project import Project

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
        test_c_clean=HEAD
        + """
    def test_imports_it_late(world):
        import reader
        assert forked() and reader.RANK == world.rank
    """,
    )
    run = project.pytest()
    run.expect_all_passed(4)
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

    def test_preloaded(world):
        import sys
        assert forked() and sys.modules["heavy"].PID != os.getpid()
    """
    project = Project(tmp_path, reader=READER, heavy="import os\nPID = os.getpid()", test_it=HEAD + tests)
    project.configure("ranks_allow_import_reads = reader\nranks_preload = heavy\n")
    run = project.pytest()
    run.expect_all_passed(2)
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
