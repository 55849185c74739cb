import re

import pytest
from support.project import Project
from support.races import RACES

import everyrank
from everyrank._rank.worker.injection import held_ranks


def attempt(race, folder, schedule, fixed):
    (folder := folder / str(schedule)).mkdir()
    everyrank.run(race, 3, args=(folder, fixed), schedule=schedule)


@pytest.mark.parametrize("race", RACES)
def test_a_race_is_found_within_20_schedules(race, tmp_path):
    with pytest.raises(everyrank.RankFailedError):
        for schedule in range(1, 21):
            attempt(race, tmp_path, schedule, fixed=False)


@pytest.mark.parametrize("race", RACES)
def test_its_corrected_twin_passes(race, tmp_path):
    for schedule in range(1, 5):
        attempt(race, tmp_path, schedule, fixed=True)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_every_rank_is_held_and_never_all_at_once(size):
    held = [held_ranks(schedule, size) for schedule in range(1, 21)]
    assert set().union(*held) == set(range(size))
    assert all(0 < len(ranks) < size for ranks in held)


def test_holds_do_not_count_against_the_timeout():
    def body(world):
        for source in range(8):
            # Each is a place of its own, and so gets a hold of its own.
            exec(compile("import torch.distributed as d; d.barrier()", f"place{source}.py", "exec"))

    assert everyrank.run(body, 2, schedule=9, timeout=3) == [None, None]


def test_the_flag_finds_the_race_and_says_how_to_repeat_it(tmp_path):
    tests = """
    import pytest, torch.distributed as dist
    pytestmark = pytest.mark.ranks(2)

    def test_correct(world, tmp_path):
        (tmp_path / str(world.rank)).mkdir()
        with open("hashes", "a") as log:
            print(world.rank, hash("text"), file=log)

    def test_race(world, tmp_path):
        dist.barrier()
        if world.rank == 0:
            (tmp_path / "file").touch()
        assert (tmp_path / "file").exists()
    """
    project = Project(tmp_path, test_it=tests)
    run = project.pytest("--ranks-explore=5")
    run.expect("test_correct[ranks2]", "passed")
    hashes = (tmp_path / "hashes").read_text().split()[1::2]
    assert len(hashes) == 10 and hashes[0] == hashes[1] and hashes[8] != hashes[9]
    text = run.expect("test_race[ranks2]", "failed", "Held back: rank 0, ", "barrier at test_it.py:").text
    selector, flag = re.search(r'Repeat with: pytest "(.*)" (--ranks-schedule=\d+)', text).groups()
    project.pytest(selector, flag).expect("test_race[ranks2]", "failed", flag)


def test_every_schedules_warnings_are_shown_once(tmp_path):
    tests = """
    import os, warnings
    import pytest, torch, torch.distributed as dist

    pytestmark = pytest.mark.ranks(2)

    def first_time(request):
        mark = f"{request.node.name}.{dist.get_rank()}"
        return not os.path.exists(mark) and not open(mark, "w").close()

    def test_warns(request):
        warnings.warn("in every " + "schedule")
        if first_time(request):
            warnings.warn("in the first " + "schedule")
            dist.all_reduce(torch.ones((2, 3) if dist.get_rank() else (6,)))

    @pytest.mark.filterwarnings("error::everyrank.FindingWarning")
    def test_filter(request):
        if first_time(request):
            dist.all_reduce(torch.ones((2, 3) if dist.get_rank() else (6,)))
    """
    run = Project(tmp_path, test_it=tests).pytest("--ranks-explore=2")
    run.expect("test_warns[ranks2]", "passed")
    for warning in (
        "UserWarning: in every schedule",
        "UserWarning: in the first schedule",
        "FindingWarning: ",
    ):
        assert run.output.count(warning) == 1
    run.expect("test_filter[ranks2]", "failed", "[shape-differs]", "--ranks-schedule=1")
