"""A run whose collectives could not be checked says so, and fails where the user has asked for that."""

import pytest
from support.project import Project

# Stands for a version of torch whose private names have moved. Every interpreter of the project loads it.
MOVED = """
    import sys

    class Finder:
        def find_spec(self, name, path=None, target=None):
            if name == "everyrank._rank.tap.kernels":
                raise ImportError("a private name has moved")

    sys.meta_path.insert(0, Finder())
"""

TESTS = """
    import unittest
    import pytest, torch, torch.distributed as dist, torch.multiprocessing as mp
    import everyrank

    def sum_against_max(world=None):
        dist.all_reduce(torch.ones(2), op=dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM)

    def on(engine):
        return pytest.param(engine, marks=pytest.mark.ranks(2, engine=engine))

    @pytest.mark.parametrize("engine", map(on, ["fork", "pool", "spawn", "thread"]))
    def test_marked(engine):
        sum_against_max()

    @pytest.mark.ranks(2, check="off")
    def test_off():
        sum_against_max()

    @pytest.mark.ranks(2, check="default")
    @pytest.mark.xfail
    def test_xfail():
        sum_against_max()

    @pytest.mark.ranks(2, check="off", faults=everyrank.Fault("kill", rank=1))
    def test_fault():
        dist.barrier()

    def test_run():
        everyrank.run(sum_against_max, 2)

    @pytest.mark.xfail
    def test_run_xfail():
        everyrank.run(sum_against_max, 2)

    def spawned(rank, path):
        if path:
            dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
            sum_against_max()

    def test_spawn(tmp_path):
        mp.spawn(spawned, (tmp_path / "store",), 2)

    @pytest.mark.xfail
    def test_spawn_xfail(tmp_path):
        mp.spawn(spawned, (tmp_path / "store",), 2)

    def test_spawn_without_a_group():
        mp.spawn(spawned, (None,), 2)
"""

SCRIPT = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
"""

UNCHECKED = ["test_marked[ranks2-fork]", "test_marked[ranks2-pool]", "test_run", "test_spawn"]
XFAIL = ["test_xfail[ranks2]", "test_run_xfail", "test_spawn_xfail"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("unchecked"), test_it=TESTS, script=SCRIPT)
    project.write("site/sitecustomize.py", MOVED)
    return project


@pytest.fixture
def moved(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "site"), prepend=":")


def test_by_default_it_passes_and_junit_and_the_summary_say_so(project, moved):
    run = project.pytest("--ranks-fast-spawn", "-k", "not ranks2-spawn")
    for name in UNCHECKED:
        said = run.expect(name, "passed").properties["everyrank"]
        assert said.startswith("checking is off: the tap does not fit") and "name has moved" in said
    assert run.output.count("everyrank: checking is off") == 1
    run.expect("test_fault[ranks2]", "failed", "its calls could not be counted", "name has moved")


@pytest.mark.parametrize("flag", ["--ranks-check=strict", "--ranks-require"])
def test_either_flag_makes_it_a_failure(project, moved, flag):
    strict = "strict" in flag
    run = project.pytest("--ranks-fast-spawn", flag, "-k", "not test_xfail" if strict else "not ranks2-spawn")
    for name in [*UNCHECKED, *(["test_marked[ranks2-spawn]", *XFAIL[1:]] if strict else XFAIL)]:
        case = run.expect(name, "failed", "Checking was off, which", "forbids", "name has moved")
        assert "checking is off" in case.properties["everyrank"]
    # Its backend tells the checker itself.
    run.expect("test_marked[ranks2-thread]", "failed", "[argument-mismatch]")
    for name in ("test_off[ranks2]", "test_spawn_without_a_group"):
        assert run.expect(name, "passed").properties == {}


def test_the_command(project, moved):
    program = """
    from everyrank._front.cli.main import main
    flags = [], ["--check", "strict"], ["--require"], ["--require", "--check", "off"]
    print([main(["run", *more, "script.py"]) for more in flags])
    """
    project.write("commands.py", program)
    output = project.python("commands.py").output
    assert "[0, 1, 1, 0]" in output and "everyrank: checking is off" in output
    assert "which strict checking forbids" in output and "which --ranks-require forbids" in output
