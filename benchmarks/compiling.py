"""One compiled test on everyrank and on torch's MultiProcessTestCase, with inductor's cache warm for both.

Usage: python benchmarks/compiling.py [COPIES]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

BODY = """
import pytest, torch, torch.distributed as dist
import torch.distributed._functional_collectives as functional

def body():
    group = dist.group.WORLD
    step = torch.compile(lambda x: functional.all_reduce(x * 2, "sum", group), fullgraph=True)
    assert (step(torch.full((4, 4), dist.get_rank() + 1.0)) == 6).all()
"""

OURS = """
@pytest.mark.ranks(2)
@pytest.mark.parametrize("copy", range({copies}))
def test_compiled(copy):
    body()
"""

THEIRS = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestCompiled(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def compiled(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        body()
        dist.destroy_process_group()

for copy in range({copies}):
    setattr(TestCompiled, f"test_compiled_{{copy}}", TestCompiled.compiled)
"""


def measure(folder: Path, source: str, copies: int) -> tuple[float, float]:
    """The median test's seconds, and the whole command's."""
    (folder / "test_it.py").write_text(BODY + source.format(copies=copies))
    # The same number of threads for both, since it is part of the cache's key.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "everyrank", "--junitxml=results.xml"]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if done.returncode or f"{copies} passed" not in done.stdout:
        sys.exit(done.stdout + done.stderr)
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return statistics.median(float(case.attrib["time"]) for case in cases), seconds


def main() -> None:
    copies = int(sys.argv[1]) if len(sys.argv) > 1 else 4
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for source in (OURS, THEIRS):
            measure(folder, source, 1)
        ours, theirs = (measure(folder, source, copies) for source in (OURS, THEIRS))
    print("| 2 ranks, warm cache | MultiProcessTestCase | everyrank | Ratio |\n|---|--:|--:|--:|")
    labels = ("The median test", f"`pytest` on {copies} such tests, start to end")
    for label, slow, quick in zip(labels, theirs, ours, strict=True):
        print(f"| {label} | {slow:.2f} s | {quick:.2f} s | {slow / quick:.1f} |")


if __name__ == "__main__":
    main()
