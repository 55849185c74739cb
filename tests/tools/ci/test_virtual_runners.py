"""Runners with virtual GPUs take GPU tests, and their results never stand for those of real GPUs."""

import pytest
from support.ci_projects import case, report

from everyrank._core.model.errors import UsageError
from everyrank._rank.platform import device_of
from everyrank._tools.ci import junit, steps
from everyrank._tools.ci.config import parse
from everyrank._tools.ci.plan import Demand, make
from everyrank._tools.ci.triage import triage

RUNNER = "[[tool.everyrank.ci.runners]]\n"
CPU, VIRTUAL = f'{RUNNER}name = "cpu"\n', f"{RUNNER}virtual_gpus = 4\n"
REAL = f'{RUNNER}label = "real"\ndevice = "cuda"\ndevices = 2\n'
SHARED = f'{RUNNER}label = "one card"\nshared_gpus = 4\n'
BUG = "KeyError: 1"


@pytest.mark.parametrize(
    ("runners", "demand", "names"),
    [
        (CPU + VIRTUAL, Demand(4, "cuda"), ["virtual-gpus"]),
        (VIRTUAL + CPU, Demand(2), ["cpu"]),
        (VIRTUAL, Demand(2), ["virtual-gpus"]),
        (CPU + VIRTUAL + REAL, Demand(2, backend="nccl"), ["virtual-gpus", "real"]),
        (CPU + VIRTUAL + REAL, Demand(4, "cuda"), ["virtual-gpus"]),
        (CPU + SHARED, Demand(4, "cuda"), ["shared-gpus"]),
        (CPU + SHARED, Demand(2), ["cpu"]),
        (CPU + SHARED + REAL, Demand(2, "cuda"), ["shared-gpus", "real"]),
        (VIRTUAL + SHARED, Demand(2, share_devices=True, virtual=True), ["virtual-gpus"]),
        (VIRTUAL + REAL, Demand(8, "cuda", share_devices=True, shared=True), ["real"]),
    ],
)
def test_a_virtual_runner_takes_gpu_tests_and_displaces_no_real_one(runners, demand, names):
    assert [job.runner.name for job in make(parse(runners), {"t": demand}, {}, device_of).jobs] == names


def test_its_jobs_get_the_flag():
    config = parse(VIRTUAL)
    ordinary, distributed = make(config, {"a": None, "b": Demand(2, "cuda")}, {}, device_of).jobs
    assert "--ranks-virtual-gpus=4" in steps.test_command(config, ordinary, "1")
    words = steps.test_command(config, distributed, "1").split()
    assert {"--ranks-virtual-gpus=4", "--ranks-require"} <= set(words)


@pytest.mark.parametrize("always", [False, True])
def test_a_test_that_names_no_device_stays_on_the_cpu_unless_the_runner_takes_all(always):
    config = parse(VIRTUAL + "always = true\n" * always)
    (job,) = make(config, {"t": Demand(4 if always else 8)}, {}, device_of).jobs
    assert ("--ranks-device=cuda" in steps.test_command(config, job, "1")) == always


def test_a_runner_with_shared_gpus():
    config = parse(SHARED)
    (job,) = make(config, {"t": Demand(4, "cuda")}, {}, device_of).jobs
    assert {"--ranks-shared-gpus=4", "--ranks-device=cuda"} <= set(
        steps.test_command(config, job, "1").split()
    )
    with pytest.raises(UsageError, match="has `shared_gpus = 4`"):
        make(config, {"t": Demand(8, "cuda")}, {}, device_of)
    with pytest.raises(UsageError, match="has both"):
        parse(SHARED + "virtual_gpus = 2")
    with pytest.raises(UsageError, match="needs the `label`"):
        parse(f"{RUNNER}shared_gpus = 2")


def test_a_shared_pass_is_named_as_one(tmp_path):
    passed = virtual(case("t")).replace("virtual-gpus", "shared-gpus")
    notes = triage(junit.read([report(tmp_path / "run.xml", passed)])).notes
    assert any(note.startswith("Passed with shared GPUs, not with several cards") for note in notes)


def test_what_it_cannot_be_or_do():
    with pytest.raises(UsageError, match="has `virtual_gpus = 4`"):
        make(parse(VIRTUAL), {"t": Demand(8, "cuda")}, {}, device_of)
    with pytest.raises(UsageError, match="Remove `device` and `devices`"):
        parse(VIRTUAL + "devices = 2")


def virtual(testcase):
    mark = '<properties><property name="everyrank-virtual-gpus" value="2"/></properties>'
    return testcase.replace("</testcase>", f"{mark}</testcase>")


@pytest.mark.parametrize("job", ["", "gpu"])
@pytest.mark.parametrize(("kind", "other_run"), [("new", virtual), ("excused", str)])
def test_only_real_results_excuse_a_real_failure(tmp_path, job, kind, other_run):
    def runs(name, *cases):
        return junit.read([report(tmp_path / f"{name}.xml", *cases, job=job)])

    failure = runs("failure", case("t", BUG), case("u"))
    rerun = triage([*failure, *runs("rerun", other_run(case("t")))])
    on_base = triage(failure, base=runs("base", other_run(case("t", BUG))))
    triage(runs("earlier", other_run(case("t"))), history=tmp_path / "history", commit="a")
    in_history = triage(failure, history=tmp_path / "history", commit="a")
    assert [found.blocks for found in (rerun, on_base, in_history)] == [kind == "new"] * 3
    assert any("Passed with virtual GPUs" in note for note in rerun.notes) == (kind == "new")
