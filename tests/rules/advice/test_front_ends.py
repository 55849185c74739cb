"""How advice reaches the user, and when it fails a test."""

import pytest
from support.project import Project

import everyrank

TRAINING = """
    import torch, torch.distributed as dist

    def train(_=None):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            model.module(torch.full((2, 4), dist.get_rank() + 1.0)).square().sum().backward()
            optimizer.step()

    def spawned(rank, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        train()
        dist.barrier()
        dist.destroy_process_group()
"""
TESTS = """
    import pytest, torch, everyrank
    from training import train

    @pytest.mark.ranks(2)
    def test_marked(): train()

    @pytest.mark.ranks(2, engine="pool")
    def test_pooled(): train()

    @pytest.mark.ranks(2, engine="pool", check="all")
    def test_next_in_the_pool(): pass

    def test_run(): everyrank.run(train, 2)

    class TestCase(everyrank.DistributedTestCase):
        def test_case(self): train()

    @pytest.mark.ranks(2, check="all")
    def test_all(): train()

    @pytest.mark.ranks(2, check="all", ignore="replicas-drift:w*")
    def test_one_name_ignored(): train()

    @pytest.mark.ranks(2, check="all", ignore="advice")
    def test_all_ignored(): train()

    @pytest.mark.ranks(2, check="off")
    def test_off(): train()

    @pytest.mark.ranks(2, check="all")
    def test_warning(): torch.distributed.all_reduce(torch.ones(1), async_op=True)

    @pytest.mark.ranks(2)
    def test_failing():
        model = torch.nn.Linear(1, 1)
        model.spare = torch.nn.Parameter(torch.ones(1))
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            wrapped(torch.ones(1)).backward()

    @pytest.mark.ranks(2, engine="thread")
    def test_threads_that_train(): train()

    @pytest.mark.ranks(2, engine="thread")
    def test_threads_that_do_not(): pass

    @pytest.mark.ranks(2, engine="thread", check="all")
    def test_threads_under_all(): pass
"""
SPAWNING = """
    import torch
    from training import spawned

    def test_spawn(tmp_path): torch.multiprocessing.spawn(spawned, (tmp_path / "store",), 2)
"""
ADVICE = "everyrank-advice"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(
        tmp_path_factory.mktemp("advice"), training=TRAINING, test_it=TESTS, test_spawning=SPAWNING
    )


@pytest.fixture(scope="module")
def strict(project):
    run = project.pytest("--ranks-check=strict", "-W", "error::UserWarning", "--ranks-fast-spawn")
    run.cases = {name.removesuffix("[ranks2]"): case for name, case in run.cases.items()}
    return run


@pytest.mark.parametrize("name", ["test_marked", "test_pooled", "test_run", "test_case", "test_spawn"])
def test_under_strict_it_fails_nothing_and_is_in_junit(strict, name):
    advice = strict.expect(name, "passed").properties[ADVICE]
    assert "[replicas-drift]" in advice and "training.py:8 in train" in advice


def test_the_summary_lists_equal_advice_once(strict):
    summary = strict.output.partition(" everyrank advice ")[2].partition("short test summary")[0]
    assert "test_it.py::test_marked[ranks2] (and 4 more)\nReplicas drift: 2 parameters differ" in summary
    assert summary.count("2 parameters differ") == 1


def test_all_makes_advice_fatal_as_well_as_warnings(strict):
    strict.expect("test_all", "failed", "[replicas-drift]", "went round DDP")
    strict.expect("test_warning", "failed", "[never-awaited]")


def test_a_pattern_silences_its_names_alone(strict):
    strict.expect("test_one_name_ignored", "failed", "bias differs")


@pytest.mark.parametrize(
    "name", ["test_all_ignored", "test_off", "test_next_in_the_pool", "test_threads_that_do_not"]
)
def test_no_advice(strict, name):
    assert ADVICE not in strict.expect(name, "passed").properties


def test_advice_follows_the_failure_that_it_explains(strict):
    text = strict.expect("test_failing", "failed").text
    assert text.index("Expected to have finished reduction") < text.index("never computes: spare.")


def test_the_thread_engine_says_that_it_gives_none(strict):
    assert "[not-observed]" in strict.expect("test_threads_that_train", "passed").properties[ADVICE]
    strict.expect("test_threads_under_all", "failed", "the thread engine gives no advice")


def test_all_fails_a_test_that_spawns(project):
    run = project.pytest("--ranks-check=all", "--ranks-fast-spawn", "test_spawning.py")
    run.expect("test_spawn", "failed", "[replicas-drift]", "--ranks-check all")


def test_the_command_says_that_nothing_distributed_happened(project):
    project.write("alone.py", "print('training')")
    run = project.python("-m", "everyrank", "run", "-n", "2", "alone.py")
    assert run.code == 0 and "Advice: Nothing distributed happened: none of the 2 ranks" in run.output


def test_only_a_script_without_a_group_fails_under_all(tmp_path):
    (script := tmp_path / "script.py").write_text("raise SystemExit(0)")
    with pytest.raises(everyrank.RankFailedError, match="nothing-distributed"):
        everyrank.run_script(script, 2, check="all")
    # Making the group orders the write before the read.
    script.write_text(
        "import os, torch.distributed as dist\n"
        f"if os.environ['RANK'] == '0': open({str(tmp_path / 'data')!r}, 'w').close()\n"
        "dist.init_process_group('gloo')\n"
        f"open({str(tmp_path / 'data')!r}).close()\n"
        "dist.destroy_process_group()"
    )
    assert len(everyrank.run_script(script, 2, check="all")) == 2


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        ("replica-drift:x", "Did you mean 'replicas-drift'"),
        ("deadlock:x", "deadlock takes no pattern"),
        ("file-race:", "Write a pattern after 'file-race:'"),
    ],
)
def test_a_wrong_entry_in_ignore(ignore, message):
    with pytest.raises(everyrank.UsageError, match=message):
        everyrank.run(print, 2, ignore=ignore)
