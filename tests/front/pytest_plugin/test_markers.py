"""Ids, the merging of markers, settings, and bad input."""

import pytest
from support.project import Project

TESTS = """
    import os, pytest

    pytestmark = pytest.mark.ranks(env={"FROM": "module"}, same_seed=True)
    ranks = pytest.mark.ranks

    def test_default(world):
        assert os.environ["FROM"] == "module"

    @ranks(1, 3)
    @pytest.mark.parametrize("n", ["a[0]", pytest.param("b", marks=ranks(2, env={"FROM": "b"}))])
    def test_parameters(world, n):
        assert os.environ["FROM"] == ("b" if n == "b" else "module")

    @ranks("all")
    def test_all(world):
        assert world.size == 2

    @ranks(backend=["gloo", "nccl"], device=["cpu", "cuda"])
    def test_pairs(world):
        pass

    @ranks(3, env={"FROM": "class"})
    class TestClass:
        @ranks(4)
        @ranks(1)
        def test_closest(self, world):
            assert os.environ["FROM"] == "class"
"""
BAD = {
    "0": "at least 1, not 0",
    "'2'": "Write 2 without quotes",
    "True": "not True",
    "[2, 4]": "as in ranks(2, 4)",
    "129": "The fork engine starts at most 128 ranks",
    "33, engine='spawn'": "The spawn engine starts at most 32 ranks",
    "timeot=1": "Did you mean 'timeout'?",
    "world_size=2": "ranks(2)",
    "engine='frok'": "Did you mean 'fork'?",
    "backend='glooo'": "Did you mean 'gloo'?",
    "backend='nccl', device='cpu'": "nccl",
    "backend=[]": "a name or a list of names",
    "timeout=0": "positive number of seconds",
    "init='no'": "True or False",
    "env={'A': 1}": "strings",
    "env={'RANK': '0'}": "cannot set RANK",
    "3, nodes=2": "evenly",
    "check='on'": "off, strict",
    "ignore='nonsense'": "Unknown finding code",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    bad = "".join(
        f"@pytest.mark.ranks({given})\ndef test_bad{at}(world): pass\n" for at, given in enumerate(BAD)
    )
    return Project(
        tmp_path_factory.mktemp("markers"), test_good=TESTS, test_z="import pytest\n" + bad
    ).pytest()


def test_ids_and_merging(run):
    ids = [name for name in run.cases if "bad" not in name]
    assert ids == [
        "test_default[ranks2]",
        "test_parameters[ranks1-a[0]]",
        "test_parameters[ranks3-a[0]]",
        "test_parameters[ranks2-b]",
        "test_all[ranksall]",
        "test_pairs[ranks2-cpu-gloo]",
        "test_pairs[ranks2-cuda-gloo]",
        "test_pairs[ranks2-cuda-nccl]",
        "test_closest[ranks1]",
    ]
    for name in ids:
        assert run[name].outcome == "passed" or ("cuda" in name and run[name].outcome == "skipped"), run[name]


@pytest.mark.parametrize(("at", "given"), list(enumerate(BAD)))
def test_a_bad_marker_is_an_error_that_names_the_fix(run, at, given):
    [name] = [name for name in run.cases if name.partition("[")[0] == f"test_bad{at}"]
    run.expect(name, "error", BAD[given])


def test_keys_flags_and_seeds(tmp_path):
    tests = """
    import os, pytest, torch
    @pytest.mark.ranks
    def test_it(world, record_property):
        assert (world.size, world.group, os.environ["A"], os.environ["LOCAL_RANK"]) == (3, None, "b=c d", "0")
        record_property("drawn", torch.rand(()).item())
    """
    project = Project(tmp_path, test_it=tests)
    keys = (
        "sizes = 3",
        "init = false",
        "env = A=b=c d",
        "nodes = 3",
        "same_seed = true",
        "seed = 5",
        "timeout = 90.5",
    )
    project.configure("".join(f"ranks_{key}\n" for key in keys))
    runs = [project.pytest(*flags) for flags in ((), ("--ranks-seed=5",), ("--ranks-seed=6",))]
    key, same, other = (run.expect("test_it[ranks3]", "passed").properties["drawn"] for run in runs)
    assert key == same != other


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--ranks-engine=frok"], "--ranks-engine: Unknown engine 'frok'. Did you mean 'fork'?"),
        (["--ranks-timeout=-1"], "--ranks-timeout: timeout must be a positive number"),
        (["--ranks-hash-seeds=0"], "--ranks-hash-seeds"),
        (["-o", "ranks_nodes=many"], "ranks_nodes in the configuration file"),
        (["-o", "ranks_env=A"], "write NAME=value"),
        (["--ranks-trace=test_it.py"], "is a file"),
    ],
)
def test_a_bad_setting_stops_the_run(tmp_path, arguments, phrase):
    run = Project(tmp_path, test_it="import pytest\n@pytest.mark.ranks\ndef test_it(): pass").pytest(
        *arguments
    )
    assert run.code in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERRUPTED) and phrase in run.output


def test_a_project_with_no_marked_test_pays_nothing(tmp_path):
    tests = """
    import os, sys
    def test_it():
        assert not {"torch", "psutil", "cloudpickle"} & set(sys.modules)
        ours = {name: module for name, module in sys.modules.items() if name.startswith("everyrank")}
        assert {name.rpartition(".")[2] for name in ours if not hasattr(ours[name], "__path__")} == {
            *("plugin", "flags", "hazards", "environment_reads", "frames", "variables"),
            *("options", "option_kinds", "codes", "engines", "errors", "faults", "names", "cards"),
            *("observed", "report_properties", "suite_properties"),
        }
        assert type(os.environ) is os._Environ
    """
    Project(tmp_path, test_it=tests).pytest().expect_all_passed(1)


def test_flags_hold_for_a_run_that_only_a_helper_calls(tmp_path):
    tests = """
    def test_it():
        import everyrank
        everyrank.run(print, 1, device="cuda", backend="nccl")
    """
    run = Project(tmp_path, test_it=tests).pytest("--ranks-require", CUDA_VISIBLE_DEVICES="")
    run.expect("test_it", "failed", "--ranks-require forbids")
