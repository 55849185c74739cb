import pytest

from everyrank._core.model.errors import UsageError
from everyrank._rank.platform import device_of
from everyrank._tools.ci.config import parse
from everyrank._tools.ci.plan import Demand, make

FLEET = """
[[tool.everyrank.ci.runners]]
label = "gpu8"
device = "cuda"
devices = 8
[[tool.everyrank.ci.runners]]
label = "gpu2"
device = "cuda"
devices = 2
[[tool.everyrank.ci.runners]]
label = "amd"
device = "rocm"
devices = 16
[[tool.everyrank.ci.runners]]
label = "mpi"
backends = ["mpi"]
cost = 2
[[tool.everyrank.ci.runners]]
label = "cpu"
devices = 4
"""


def jobs(text, tests, durations=None):
    plan = make(parse(text), tests, durations or {}, device_of)
    return {job.name: [list(shard.tests) for shard in job.shards] for job in plan.jobs}


@pytest.mark.parametrize(
    ("demand", "job"),
    [
        (None, "cpu-ordinary"),
        (Demand(4), "cpu-distributed"),
        (Demand(2, "auto"), "cpu-distributed"),
        (Demand("all"), "cpu-distributed"),
        (Demand(8), "mpi-distributed"),
        (Demand(2, backend="mpi"), "mpi-distributed"),
        (Demand(8, "cpu"), "gpu2-distributed"),
        (Demand(2, "cuda"), "gpu2-distributed"),
        (Demand(2, backend="nccl"), "gpu2-distributed"),
        (Demand(2, backend="cpu:gloo,cuda:nccl"), "gpu2-distributed"),
        (Demand(2, backend="cpu:gloo,cuda:gloo"), "gpu2-distributed"),
        (Demand("all", "cuda"), "gpu2-distributed"),
        (Demand(4, "cuda"), "gpu8-distributed"),
        (Demand(4, "cuda", "gloo", share_devices=True), "gpu2-distributed"),
        (Demand(16, "cuda"), "amd-distributed"),
        (Demand(2, "rocm"), "amd-distributed"),
    ],
)
def test_a_test_goes_to_the_cheapest_runner_that_can_run_it(demand, job):
    assert jobs(FLEET, {"t": demand}) == {job: [["t"]]}


def test_an_always_runner_gets_every_distributed_test_that_it_can_run():
    matrix = "[[tool.everyrank.ci.runners]]\nname = 'old'\nalways = true\n" + FLEET
    tests = {"plain": None, "any": Demand(), "gpu": Demand(2, "cuda"), "wide": Demand(8)}
    assert jobs(matrix, tests) == {
        "cpu-ordinary": [["plain"]],
        "old-distributed": [["any", "wide"]],
        "gpu2-distributed": [["gpu"]],
        "cpu-distributed": [["any"]],
    }


def test_a_test_that_no_runner_can_run_is_named_with_the_reason():
    with pytest.raises(UsageError) as caught:
        jobs(FLEET, {"a.py::test_big[ranks32]": Demand(32, "cuda"), "a.py::test_fine": Demand()})
    for part in ("a.py::test_big[ranks32]", "gpu8 has `devices = 8`", "cpu has no cuda device", "unplanned"):
        assert part in str(caught.value)
    assert "test_fine" not in str(caught.value)


@pytest.mark.parametrize(
    "pattern", ["t", "t/", "t/a.py", "t/a.py::test_x", "t/a.py::test_x[ranks2]", "*_x[*]"]
)
def test_unplanned_excuses_only_what_cannot_run(pattern):
    tests = {"t/a.py::test_x[ranks2]": Demand(2, "xpu"), "t/a.py::test_x[ranks4]": Demand(4)}
    plan = make(parse(f"[tool.everyrank.ci]\nunplanned = ['{pattern}']"), tests, {}, device_of)
    assert plan.unplanned == ("t/a.py::test_x[ranks2]",)
    assert plan.jobs[0].shards[0].tests == ("t/a.py::test_x[ranks4]",)


@pytest.mark.parametrize("pattern", ["t/a.py::test", "a.py", "t/a.py::test_x[ranks]"])
def test_unplanned_does_not_match_part_of_a_name(pattern):
    with pytest.raises(UsageError, match="No runner"):
        jobs(f"[tool.everyrank.ci]\nunplanned = ['{pattern}']", {"t/a.py::test_x[ranks2]": Demand(2, "xpu")})


def test_no_shard_is_empty_and_a_budget_sets_their_number():
    tests = {"a": None, "b": Demand(), "c": Demand(), "d": Demand()}
    seconds = {"b": 50, "c": 20, "d": 30}
    runner = "[[tool.everyrank.ci.runners]]\n"
    assert [len(shards) for shards in jobs(runner + "shards = 9", tests).values()] == [1, 3]
    assert jobs(runner + "minutes = 1", tests, seconds)["cpu-distributed"] == [["b"], ["c", "d"]]


def test_a_vendors_device_need_not_be_installed_where_the_plan_is_made():
    runner = "[[tool.everyrank.ci.runners]]\nlabel = 'v'\ndevice = 'vpu'\ndevices = 2\n"

    def unheard_of(name):
        raise UsageError(f"Unknown device {name!r}.")

    with pytest.raises(UsageError, match="Runner 'v': Unknown device 'vpu'"):
        make(parse(runner), {"t": Demand()}, {}, unheard_of)
    (job,) = make(parse(runner + "backends = 'vccl'"), {"t": Demand()}, {}, unheard_of).jobs
    assert (job.name, job.backend) == ("v-distributed", "vccl")
