"""The debug log tells a job's story, and only on the real stderr."""

import re

from support.project import Project

TESTS = """
    import logging
    import pytest, torch, torch.distributed as dist
    import everyrank

    def test_nobody_else_hears_it(caplog, capfd):
        caplog.set_level(logging.DEBUG)
        caplog.set_level(logging.DEBUG, "everyrank")
        everyrank.run(lambda world: None, 1)
        assert not [record for record in caplog.records if "everyrank" in record.name]
        assert "enters" not in "".join(capfd.readouterr())
        logging.disable()

    @pytest.mark.ranks(2)
    def test_mismatch(world):
        dist.all_reduce(torch.ones(1)) if world.rank else dist.broadcast(torch.ones(1), 0)
"""
STORY = (
    r"started fork server \d+",
    r"test_mismatch\[ranks2\]: 2 ranks, gloo on cpu",
    "forking the ranks, since no import forbids it",
    r"rank 1 is process \d+",
    "rank 1 enters call",
    "error collective-mismatch",
    "stopping the ranks",
    r"test_mismatch\[ranks2\]: failed",
)


def test_the_flag(tmp_path):
    run = Project(tmp_path, test_it=TESTS).pytest("--ranks-debug")
    run.expect("test_nobody_else_hears_it", "passed")
    assert re.search(".*".join(STORY), run.output, re.DOTALL), run.output
    assert "enters" not in run.expect("test_mismatch[ranks2]", "failed").stderr


def test_the_variable(tmp_path):
    project = Project(tmp_path, script="")
    run = project.python("-m", "everyrank", "run", "-n", "1", "script.py", EVERYRANK_DEBUG="1")
    assert re.search(r"(?m)^everyrank [\d:.]+ \[\d+\] rank 0 enters call$", run.output), run.output
    assert "[rank 0]" not in run.output
