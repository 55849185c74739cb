"""Each kind of silent bug is caught with its line, and its corrected twin is clean."""

import inspect

import pytest
import torch
from support.training import BUGS, CORRECT

import everyrank


@pytest.fixture(autouse=True)
def runs_on_this_torch(name):
    if "fsdp" in name and torch.__version__ < "2.7":
        pytest.skip("this torch's fully_shard does not run on the CPU")


def marked_line(program):
    lines, first = inspect.getsourcelines(program)
    (at,) = (at for at, line in enumerate(lines) if "# <-" in line)
    return first + at


@pytest.mark.parametrize("name", BUGS)
def test_bug(name, tmp_path):
    program, code, phrases, size, keywords = BUGS[name]
    with pytest.raises(everyrank.RankFailedError) as caught:
        everyrank.run(program, size, args=(tmp_path, True), check="all", **keywords)
    assert [finding.code for finding in caught.value.findings] == [code], caught.value
    for phrase in (*phrases, f"training.py:{marked_line(program)} in "):
        assert phrase in str(caught.value.findings[0])


@pytest.mark.parametrize("name", BUGS)
def test_corrected_twin(name, tmp_path):
    program, _, _, size, keywords = BUGS[name]
    assert len(everyrank.run(program, size, args=(tmp_path, False), check="all", **keywords)) == size


@pytest.mark.parametrize("name", CORRECT)
def test_correct_program(name, tmp_path):
    program, size, keywords = CORRECT[name]
    assert len(everyrank.run(program, size, args=(tmp_path,), check="all", **keywords)) == size
