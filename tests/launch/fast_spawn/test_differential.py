"""Generated scripts give the same when forked as when really started."""

import json
import os
import re
from pathlib import Path

import pytest
from support import generated_scripts
from support.project import Project

SEED, COUNT = int(os.environ.get("EVERYRANK_TEST_SEED", 0)), int(os.environ.get("EVERYRANK_TEST_COUNT", 80))
SCRIPTS = generated_scripts.scripts(SEED, COUNT)
SUITE = f"""
    import json, pathlib, pytest, generated_scripts

    HOME = pathlib.Path(__file__).parent

    @pytest.mark.parametrize("number", range({len(SCRIPTS)}))
    def test_script(number, tmp_path):
        source = generated_scripts.scripts({SEED}, {COUNT})[number]
        (HOME / f"{{number}}.json").write_text(json.dumps(generated_scripts.run(source, HOME, tmp_path)))
"""


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    home = tmp_path_factory.mktemp("differential")
    generated_scripts.install(home)
    project = Project(home, test_it=SUITE, generated_scripts=Path(generated_scripts.__file__).read_text())
    run = project.pytest("--ranks-fast-spawn")
    run.expect_all_passed(len(SCRIPTS))
    return home, run.output, [json.loads((home / f"{at}.json").read_text()) for at in range(len(SCRIPTS))]


@pytest.mark.parametrize("number", range(len(SCRIPTS)))
def test_a_fork_gives_what_a_new_process_gives(forked, number, tmp_path):
    home, _, results = forked
    real, _ = generated_scripts.run(SCRIPTS[number], home, tmp_path)
    assert results[number][0] == real, SCRIPTS[number]


def test_a_server_writes_no_file_for_a_library(forked):
    assert not list(forked[0].glob("made.txt"))


def test_most_were_forked_and_found_their_libraries_preloaded(forked):
    _, output, results = forked
    fast, slow = map(int, re.search(r"(\d+) tests forked their processes, (\d+) really", output).groups())
    assert fast > COUNT / 2 and slow > 3, output
    assert sum(preloaded > 0 for _, preloaded in results) > COUNT / 2, output
