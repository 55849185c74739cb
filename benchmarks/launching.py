"""Times a test that launches torchrun as a subprocess, with and without --ranks-fast-spawn.

The script takes one DDP step on 2 ranks. Each figure is a median, as in speed.py. Run it on a quiet machine.
"""

import argparse
import json
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path

from speed import HERE, pytest

SCRIPT = """
import torch, torch.distributed as dist
import torch._dynamo  # Imported by DDP, it would hold on to the group.

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(4, 8)).sum().backward()
optimizer.step()
# Plain torch now and then aborts on exit if the model keeps gloo's threads alive until then.
del model
dist.barrier()
dist.destroy_process_group()
"""
TESTS = """
import subprocess, sys, pytest

@pytest.mark.parametrize("attempt", range({count}))
def test_launch(attempt):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, "train.py"], check=True)
"""


def measure(count, *flags):
    """Returns the median seconds of a test after the first, and the seconds of the whole run."""
    with tempfile.TemporaryDirectory() as name:
        folder, result = Path(name), Path(name, "result.json")
        (folder / "train.py").write_text(SCRIPT)
        (folder / "test_launch.py").write_text(TESTS.format(count=count))
        variables = {"BENCH_RESULT": str(result), "PYTHONPATH": str(HERE)}
        whole = pytest("-p", "stopwatch", *flags, "test_launch.py", folder=folder, **variables)
        ends = json.loads(result.read_text())["ends"]
    if len(ends) != count or not all(passed for _, _, passed in ends):
        raise SystemExit(f"Not every test passed: {ends}")
    return statistics.median(after[1] - before[1] for before, after in pairwise(ends)), whole


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", type=int, default=4, help="how many tests run without the flag")
    parser.add_argument("--fast", type=int, default=20, help="how many run with it")
    options = parser.parse_args()
    (plain, plain_run), (fast, fast_run) = measure(options.plain), measure(options.fast, "--ranks-fast-spawn")
    print("| A test that launches torchrun | Median (ms) | Tests | Whole run (s) |\n|---|--:|--:|--:|")
    print(f"| plain pytest | {plain * 1000:,.0f} | {options.plain} | {plain_run:.1f} |")
    print(f"| `--ranks-fast-spawn` | {fast * 1000:,.0f} | {options.fast} | {fast_run:.1f} |")
    print(f"\nThe flag makes it {plain / fast:.0f} times as fast.")


if __name__ == "__main__":
    main()
