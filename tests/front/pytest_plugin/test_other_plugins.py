"""The plugins that users have, all at once."""

import json

import pytest
from support.project import Project

for module in ("xdist", "pytest_cov", "pytest_timeout", "pytest_asyncio", "pytest_randomly", "hypothesis"):
    pytest.importorskip(module)

LIBRARY = """
    def greet(rank):
        if rank == 0:
            return "first"
        if rank == 1:
            return "second"
        if rank == 2:
            return "spawned"
        return "nobody"
"""
TESTS = """
    import asyncio, os, random, time
    from pathlib import Path
    import pytest, pytest_asyncio, torch, torch.distributed as dist
    from hypothesis import assume, given, settings, strategies as st
    import library

    pytestmark = pytest.mark.ranks(2)

    def gathered(value):
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def test_covered(world, worker_id):
        assert library.greet(world.rank) and worker_id.startswith("gw")

    @pytest.mark.ranks(1, engine="spawn")
    def test_covered_spawned(world, worker_id):
        assert library.greet(2) and worker_id.startswith("gw")

    @pytest.mark.timeout(2)
    def test_timeout(world):
        if world.rank == 1:
            time.sleep(600)

    @pytest_asyncio.fixture
    async def awaited(world):
        await asyncio.sleep(0)
        return world.rank

    @pytest.mark.asyncio
    async def test_async(world, awaited):
        assert gathered(awaited) == [0, 1]

    @pytest.mark.asyncio
    async def test_async_fails(world):
        assert world.rank == 0

    def test_randomly_leaves_the_ranks_apart(world):
        assert len(set(gathered(random.random()))) == 2

    @settings(max_examples=30)
    @given(st.lists(st.integers()), st.text())
    def test_same_examples(world, numbers, text):
        assume(len(numbers) != 1)
        assert gathered((numbers, text)) == [(numbers, text)] * 2

    @given(n=st.integers(0, 1000))
    def test_falsified(world, n):
        dist.barrier()
        assert world.rank == 0 or n < 10

    @pytest.mark.flaky(reruns=1)
    def test_rerun(world):
        again = Path("tried").exists()
        dist.barrier()
        Path("tried").touch()
        assert again and world.size == 2

    @pytest.mark.ranks(engine="pool")
    @pytest.mark.parametrize("n", range(4))
    def test_pooled(world, n):
        assert gathered(n) == [n, n]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("plugins"), library=LIBRARY, test_it=TESTS)
    project.configure("asyncio_default_fixture_loop_scope = function\n")
    return project


@pytest.fixture(scope="module")
def run(project):
    plugins = ("xdist", "pytest_cov", "timeout", "asyncio", "randomly", "hypothesispytest", "rerunfailures")
    return project.pytest("-n2", "--cov=library", "--cov-branch", "--cov-report=json", plugins=plugins)


@pytest.mark.parametrize(
    "name",
    [
        "covered[ranks2]",
        "covered_spawned[ranks1]",
        "async[ranks2]",
        "randomly_leaves_the_ranks_apart[ranks2]",
        "same_examples[ranks2]",
        "rerun[ranks2]",
        *(f"pooled[ranks2-{n}]" for n in range(4)),
    ],
)
def test_passes(run, name):
    run.expect(f"test_{name}", "passed")


def test_the_fast_path_is_kept(run):
    assert "spawn engine" not in run.output


def test_pytest_timeout_sets_the_deadline(run):
    assert "Rank 1 of 2 timed out after 2 s" in run["test_timeout[ranks2]"].text


def test_an_async_failure(run):
    run.expect("test_async_fails[ranks2]", "failed", "Rank 1 of 2 failed")


def test_hypothesis_shows_the_example(run):
    case = run.expect("test_falsified[ranks2]", "failed", "n=")
    assert case.text.startswith("Rank 1 of 2 failed: AssertionError")


def test_coverage_has_every_ranks_lines(project, run):
    measured = json.loads((project.folder / "coverage.json").read_text())["files"]["library.py"]
    assert measured["missing_lines"] == [LIBRARY.splitlines().index('        return "nobody"') + 1]


def test_under_xdist_a_file_that_cannot_be_collected_leaves_the_others_their_ranks(tmp_path):
    marked = """
        import pytest, torch.distributed as dist

        @pytest.mark.ranks(2)
        def test_it():
            assert not dist.is_initialized() or dist.get_rank() == 0
    """
    run = Project(tmp_path, test_marked=marked, test_broken="import nowhere").pytest("-n1", plugins=["xdist"])
    run.expect("test_it[ranks2]", "failed", "Rank 1 of 2 failed")
