"""What a further 2-rank test costs on two nodes, against one machine. Prints a Markdown table.

    python benchmarks/cluster.py

The nodes are two network namespaces where this may make them, and else share loopback.
"""

import json
import os
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support.nodes import Launch, network  # noqa: E402
from support.project import Project  # noqa: E402

REPEATS = 40
CASES = {
    "all_reduce": "One `all_reduce`",
    "ddp": "One DDP step",
    "pool": "One `all_reduce`, on the `pool` engine",
}
TESTS = f"""
import pytest, torch, torch.distributed as dist

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("turn", range({REPEATS}))]

def test_all_reduce(turn):
    dist.all_reduce(torch.ones(4))

def test_ddp(turn):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    model(torch.randn(4, 8)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()

@pytest.mark.ranks(engine="pool")
def test_pool(turn):
    dist.all_reduce(torch.ones(4))
"""


def milliseconds(result):
    """For each case, the mean time from one test's end to the next one's."""
    ends = json.loads(result.read_text())["ends"]
    assert len(ends) == REPEATS * len(CASES) and all(passed for _, _, passed in ends)
    times = {case: [time for name, time, _ in ends if f"::test_{case}[" in name] for case in CASES}
    return {case: 1000 * statistics.mean(b - a for a, b in pairwise(times[case])) for case in CASES}


def main():
    with tempfile.TemporaryDirectory() as temporary, network() as net:
        folder = Path(temporary)
        files = {"test_it": TESTS, "conftest": (HERE / "stopwatch.py").read_text()}
        Project(folder / "local", **files).pytest(BENCH_RESULT=str(folder / "local.json"))
        launch = Launch(net, folder, **files)
        # Only the leader's times count.
        launch.projects[1].write("conftest.py", "")
        launch.start(BENCH_RESULT=str(folder / "cluster.json")).finish()
        local, cluster = (milliseconds(folder / f"{name}.json") for name in ("local", "cluster"))
    where = "two network namespaces" if net.real else "loopback"
    print(f"Mean of {REPEATS - 1} further tests; both nodes on {where}, sharing {os.cpu_count()} cores.\n")
    print("| A 2-rank test | One machine | Two nodes | Ratio |\n|---|---|---|---|")
    for case, title in CASES.items():
        print(
            f"| {title} | {local[case]:.1f} ms | {cluster[case]:.1f} ms | {cluster[case] / local[case]:.2f} |"
        )


if __name__ == "__main__":
    main()
