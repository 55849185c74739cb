"""pytest's features give the same results on threads as on processes."""

import pytest
from support.project import Project

SOURCE = """
    import asyncio, logging, time
    import pytest, torch, torch.distributed as dist
    from hypothesis import given, settings, strategies
    import everyrank

    pytestmark = pytest.mark.ranks(3)

    @pytest.fixture
    def farewell(world, tmp_path):
        yield
        total = torch.ones(1)
        dist.all_reduce(total)
        print(f"torn down with {total.item():.0f} on {world.rank}")

    @pytest.fixture
    def lopsided(world):
        if world.rank == 0:
            dist.barrier()

    @pytest.fixture
    def broken(world):
        assert world.rank != 2, "no fixture"

    @pytest.fixture
    def spoiled(world):
        yield
        assert world.rank != 1, "no teardown"

    def test_fails(world, farewell):
        # torch's logger does not propagate, and only a recent pytest captures those.
        name = "torch" if pytest.version_tuple >= (9, 2) else "own"
        logging.getLogger(name).warning("logged by %d", world.rank)
        assert [world.rank] != [1]
        dist.barrier()

    def test_skips(world, farewell):
        if world.rank == 0:
            pytest.skip("not here")
        dist.barrier()

    def test_a_failure_beats_a_skip(world):
        if world.rank == 0:
            pytest.skip("not here")
        assert world.rank != 2

    @pytest.mark.xfail(strict=True)
    def test_expected(world):
        assert world.rank != 1

    def test_lopsided(lopsided): pass
    def test_broken(broken): raise SystemError("the body ran")
    def test_spoiled(spoiled): pass

    @pytest.fixture
    def endless(world):
        yield
        while world.rank == 2:
            pass

    @pytest.mark.ranks(timeout=4)
    def test_endless(endless): pass

    def test_descriptors(capfd): pass

    @pytest.mark.ranks(40)
    def test_many_fail(world):
        assert world.size == 1

    @settings(max_examples=5)
    @given(number=strategies.integers(0, 100))
    def test_hypothesis(number):
        everyrank.assert_same(number)

    @pytest.mark.asyncio
    async def test_async(world):
        loop = asyncio.get_running_loop()
        dist.barrier()
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is loop

    def test_counting_collectives(world):
        with everyrank.collectives() as calls:
            dist.barrier()
            dist.all_reduce(torch.ones(1))
        assert len(calls) == 2

    def test_debugger(world):
        if world.rank == 1:
            breakpoint()
        dist.barrier()
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("threads"), test_it=SOURCE)
    typed = "p world.rank * 111\nc\n"
    return project.pytest("--ranks-engine=thread", plugins=["pytest_asyncio.plugin"], stdin=typed)


def test_a_failure_has_pytests_report_and_every_rank_tears_down(run):
    case = run.expect(
        "test_fails[ranks3]", "failed", "Rank 1 of 3 failed", "assert [1] != [1]", "Repeat with"
    )
    assert all(f"torn down with 3 on {rank}" in case.stdout for rank in range(3))
    assert all(f"Captured log of rank {rank}" in run.output for rank in range(3))
    assert "by any rank" not in run.output


def test_skips_and_expected_failures(run):
    run.expect("test_skips[ranks3]", "skipped", "not here (rank 0)")
    run.expect("test_a_failure_beats_a_skip[ranks3]", "failed", "Rank 2 of 3 failed")
    run.expect("test_expected[ranks3]", "xfailed")


def test_trouble_in_fixtures(run):
    run.expect("test_lopsided[ranks3]", "failed", "[deadlock]", "the end of set-up")
    assert "the body ran" not in run.expect("test_broken[ranks3]", "error", "Rank 2 of 3", "no fixture").text
    run.expect("test_spoiled[ranks3]", "failed", "Rank 1 of 3 failed in teardown")
    run.expect("test_endless[ranks3]", "failed", "Rank 2 of 3 timed out after 4 s in teardown", "in endless")
    run.expect("test_descriptors[ranks3]", "error", "capfd cannot work on the thread engine")


def test_equal_failures_are_shown_once(run):
    assert (
        run.expect("test_many_fail[ranks40]", "failed", "Ranks 0-39 of 40").text.count("def test_many") == 1
    )


@pytest.mark.parametrize("name", ["hypothesis", "async", "counting_collectives"])
def test_other_tools(run, name):
    run.expect(f"test_{name}[ranks3]", "passed")


def test_the_debugger(run):
    run.expect("test_debugger[ranks3]", "passed")
    assert "(Pdb rank 1) 111" in run.output
