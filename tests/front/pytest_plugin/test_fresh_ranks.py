"""A rank that collects the tests itself runs the same test, with the same options, as the pytest process."""

import pytest
from support.project import Project

PLUGIN = """
    def pytest_addoption(parser):
        parser.addoption("--shard-plan", required=True)

    def pytest_load_initial_conftests(early_config):
        early_config.early_plan = early_config.known_args_namespace.shard_plan
"""
CONFTEST = """
    import argparse, enum, sys, threading
    import pytest

    class Mode(enum.Enum):
        DDP, FSDP = "ddp", "fsdp"

    IN_ARGV = "--group-size" in sys.argv
    NAMES = "dist_mode", "group_size", "splits", "reruns", "trace_level", "debug_ranks", "markexpr"

    def pytest_addoption(parser):
        parser.addoption("--dist-mode", type=Mode, default=Mode.DDP)
        parser.addoption("--model", required=True)
        parser.addoption("--guard", type=lambda _: threading.Lock())
        for name in ("group-size", "splits", "reruns", "trace-level", "debug-ranks"):
            parser.addoption(f"--{name}", type=int, default=0)
        parser.addini("flavour", "")

    def pytest_configure(config):
        config.configured = {name: config.getoption(name) for name in NAMES}

    def pytest_collection_modifyitems(config, items):
        # Both depend on which files were collected, as sharding does.
        if not any(item.path.name == "test_elsewhere.py" for item in items):
            items[:] = [item for item in items if "sharded_away" not in item.name]
            for item in items:
                if "sharded_by_a_skip" in item.name:
                    item.add_marker(pytest.mark.skip)
"""
TESTS = """
    import os, threading, warnings
    import pytest
    import conftest

    pytestmark = pytest.mark.ranks(1)
    # It stands for a temporary path, an address or a time.
    TAG = os.getpid()
    MARKERS = object(), object()

    def test_options(request):
        config = request.config
        assert TAG != int(os.environ["PYTEST_PROCESS"])
        assert config.configured == dict(zip(conftest.NAMES, (conftest.Mode.FSDP, 2, 3, 4, 5, 6, "not slow")))
        assert (config.early_plan, config.getoption("--model")) == ("p", "m")
        assert config.getini("flavour") == "salty"
        assert config.getoption("--elsewhere", "default") == "given"
        assert conftest.IN_ARGV and "--group-size" in config.invocation_params.args

    def test_w():
        warnings.warn("made an error by -W", FutureWarning)

    def test_unpicklable_option(request):
        request.config.getoption("--guard", None)

    if TAG == int(os.environ["PYTEST_PROCESS"]):
        def test_unknown_to_ranks():
            pass

    def test_sharded_away():
        pass

    def test_sharded_by_a_skip():
        pass

    def cases(*marks, values=(0, 1)):
        made = [pytest.param(v, marks=m, id=f"{n}{TAG}") for n, v, m in zip("ab", values, marks)]
        return pytest.mark.parametrize("v", made)

    @cases(pytest.mark.skip, ())
    def test_skip(v):
        assert v == 0

    @cases((), pytest.mark.filterwarnings("error"))
    def test_filter_gained(v):
        warnings.warn("an error in the second case")

    @cases(pytest.mark.filterwarnings("error"), ())
    def test_filter_dropped(v):
        warnings.warn("an error in the first case")

    @cases(*(pytest.mark.held.with_args(threading.Lock(), n) for n in (0, 1)), values=MARKERS)
    def test_knows_its_case(v, request):
        at = MARKERS.index(v)
        assert [mark.args[1] for mark in request.node.iter_markers("held")] == [at]
        assert request.node.callspec.id == "ab"[at] + os.environ["PYTEST_PROCESS"]
        assert request.node.nodeid.endswith(f"[ranks1-{request.node.callspec.id}]")

    @cases((), (), values=[(threading.Lock(), n) for n in (0, 1)])
    def test_unpicklable(v):
        assert v[1] == 0
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("fresh"), plugin=PLUGIN, conftest=CONFTEST, test_it=TESTS)
    project.write("test_other/test_elsewhere.py", "def test_plain(): pass")
    project.write("test_other/__init__.py", "")
    project.write(
        "test_other/conftest.py",
        """
        import os
        os.environ["PYTEST_PROCESS"] = str(os.getpid())
        def pytest_addoption(parser):
            parser.addoption("--elsewhere")
        """,
    )
    project.write("arguments", "--debug-ranks=6\n")
    project.configure("addopts = --splits=3 -p plugin\npythonpath = .\nmarkers = held\n")
    from_file = "@arguments" if pytest.version_tuple >= (8, 2) else "--debug-ranks=6"
    return project.pytest(
        *(
            "--dist-mode=fsdp",
            "--group-size",
            "2",
            "--trace-level=5",
            from_file,
            "--shard-plan=p",
            "--model=m",
        ),
        *(
            "--guard=on",
            "--elsewhere=given",
            "-o",
            "flavour=salty",
            "-Werror::FutureWarning",
            "-m",
            "not slow",
        ),
        # Its fresh hosts collect as a spawned rank does, and only once.
        "--ranks-hash-seeds=2",
        PYTEST_ADDOPTS="--reruns 4",
    )


def test_options_arrive_however_they_were_given(run):
    run.expect("test_options[ranks1]", "passed")
    run.expect("test_w[ranks1]", "failed", "made an error by -W")


def test_an_option_that_cannot_be_sent_is_an_error_where_it_is_read(run):
    case = run["test_unpicklable_option[ranks1]"]
    assert case.outcome in ("failed", "error") and "'guard' cannot be pickled" in case.text


def test_a_test_that_ranks_do_not_collect_is_an_error(run):
    run.expect("test_unknown_to_ranks[ranks1]", "error", "A fresh interpreter did not collect")


def test_only_the_pytest_process_selects(run):
    run.expect("test_sharded_away[ranks1]", "passed")
    run.expect("test_sharded_by_a_skip[ranks1]", "passed")


@pytest.mark.parametrize(
    ("name", "outcomes"),
    [
        ("skip", ["skipped", "failed"]),
        ("filter_gained", ["passed", "failed"]),
        ("filter_dropped", ["failed", "passed"]),
        ("knows_its_case", ["passed", "passed"]),
        ("unpicklable", ["passed", "failed"]),
    ],
)
def test_a_case_keeps_its_marks_where_ids_differ(run, name, outcomes):
    found = [case.outcome for known, case in run.cases.items() if known.startswith(f"test_{name}[")]
    assert found == outcomes, run.output
