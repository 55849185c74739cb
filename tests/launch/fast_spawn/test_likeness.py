"""A forked process cannot be told from a spawned one."""

import pytest

SLOW = "import time\nuntil = time.thread_time() + 0.25\nwhile time.thread_time() < until: pass"
LIBRARIES = {
    "plain": f"{SLOW}\nimport os\nIMPORTER = os.getpid()",
    "reads": "import os\nCOLOUR = os.environ.get('COLOUR')",
    "draws": "import torch\nNUMBER = torch.rand(()).item()",
}


@pytest.fixture(scope="module")
def run(project):
    for name, source in LIBRARIES.items():
        project.write(f"site-packages/{name}.py", source)
    project.write("slow_to_import.py", SLOW)
    project.configure("ranks_fast_spawn = true\npythonpath = site-packages\n")
    return project.pytest("test_libraries.py", "test_likeness.py", EVERYRANK_TEST_SPARE="1")


def test_all_that_passes_with_spawn_passes(run):
    run.expect_all_passed(29)
    assert "Warning: Rank" not in run.output


def test_the_summary_says_which_tests_really_spawned_and_why(run):
    assert "27 tests forked their processes, 1 really spawned:" in run.output, run.output
    assert "1 test: TORCH_DISTRIBUTED_DEBUG changed" in run.output
    assert "(test_likeness.py::test_a_variable_that_torch_read)" in run.output


def test_processes_that_really_spawned_are_still_followed(run):
    assert not [name for name, case in run.cases.items() if "everyrank" in case.properties]


def test_libraries_are_preloaded_from_the_first_test_on(run):
    cases = [case for name, case in run.cases.items() if name.startswith("test_libraries")]
    # A library that reads the variable is left out once that has been seen to vary.
    assert [case.properties["preloaded"] == "True" for case in cases] == [1, 1, 1, 0, 1, 1]


def test_the_summary_names_the_users_slow_module(run):
    assert "`ranks_preload = slow_to_import` would save" in run.output
