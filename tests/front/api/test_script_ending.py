"""A script lets go of what it holds before its group is destroyed, as at an interpreter's exit."""

import pytest
from support.project import without_greeting

import everyrank

SCRIPT = """
import atexit, signal, sys, torch.distributed as dist

class Graph:
    def __init__(self, name):
        self.name = name

    def __del__(self, dist=dist):
        print(self.name, dist.is_initialized())

dist.init_process_group("gloo")
import helper
helper.graph = Graph("imported")
graph = Graph("global")
atexit.register(lambda: print("atexit", dist.is_initialized()))
"""


@pytest.mark.parametrize("ending", ["", "sys.exit(0)", "signal.signal(signal.SIGTERM, lambda *_: graph)"])
def test_exit_handlers_and_globals_go_before_the_group(tmp_path, ending):
    (tmp_path / "helper.py").touch()
    (tmp_path / "train.py").write_text(SCRIPT + ending)
    for rank in everyrank.run_script(tmp_path / "train.py", 2):
        first, *rest = without_greeting(rank.stdout).splitlines()
        assert (first, sorted(rest)) == ("atexit True", ["global True", "imported True"])
