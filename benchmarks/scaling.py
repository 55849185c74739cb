"""Times one test on the thread engine from 8 to 512 ranks, and prints Markdown. Run it on a quiet machine.

Each size has a pytest of its own. The seconds are those of one test, from the end of the one before it.
The memory is the peak of the process that holds the ranks, torch included.
"""

import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

MESHES = {8: (2, 2, 2), 32: (2, 4, 4), 64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8), 512: (8, 8, 8)}
SIZE = int(os.environ.get("BENCH_SIZE", "8"))


def all_reduce(size):
    import torch

    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total == size


def mesh(size):
    """One all_reduce along each of three axes."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh

    total = torch.ones(1)
    for group in init_device_mesh("cpu", MESHES[size]).get_all_groups():
        torch.distributed.all_reduce(total, group=group)
    assert total == size


def dtensor(size):
    """A DTensor sharded along all three axes, reduced and gathered."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = torch.arange(8.0**3).view(8, 8, 8)
    tensor = distribute_tensor(whole, init_device_mesh("cpu", MESHES[size]), [Shard(0), Shard(1), Shard(2)])
    assert tensor.sum().full_tensor() == whole.sum()
    assert torch.equal(tensor.full_tensor(), whole)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(body, marks=pytest.mark.ranks(size, engine="thread"))
        for body, size in ((dtensor, 8), (all_reduce, SIZE), (mesh, SIZE), (dtensor, SIZE))
    ],
)
def test(world, body, record_property):
    body(world.size)
    if world.rank == world.size - 1:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        record_property("megabytes", peak / (1e6 if sys.platform == "darwin" else 1e3))


class Stopwatch:
    def __init__(self):
        self.ends, self.megabytes = [], 0

    def pytest_runtest_logreport(self, report):
        if report.when == "teardown":
            self.ends.append(time.perf_counter())
            self.megabytes = dict(report.user_properties).get("megabytes", math.nan)


def measure(result):
    watch = Stopwatch()
    code = pytest.main(
        [__file__, "-q", "-c", os.devnull, "-p", "everyrank", "-p", "no:cacheprovider"], [watch]
    )
    seconds = [after - before for before, after in zip(watch.ends, watch.ends[1:], strict=False)]
    Path(result).write_text(json.dumps([seconds, watch.megabytes]))
    return code


def row(size):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        variables = {
            "BENCH_SIZE": str(size),
            "BENCH_RESULT": str(result),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        done = subprocess.run(
            [sys.executable, __file__], env=os.environ | variables, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        seconds, megabytes = json.loads(result.read_text())
    times = (f"{each:.2f} s ({each / size * 1000:.1f} ms a rank)" for each in seconds)
    return f"| {size} | {'x'.join(map(str, MESHES[size]))} | {' | '.join(times)} | {megabytes:.0f} MB |"


if __name__ == "__main__":
    if "BENCH_RESULT" in os.environ:
        sys.exit(measure(os.environ["BENCH_RESULT"]))
    if not all(size.isdigit() and int(size) in MESHES for size in sys.argv[1:]):
        sys.exit(f"usage: scaling.py [SIZE ...], with sizes from {', '.join(map(str, MESHES))}")
    print("| Ranks | Mesh | One all_reduce | One along each axis | DTensor on the mesh | Peak memory |")
    print("| --- " * 6 + "|")
    for each in map(int, sys.argv[1:] or MESHES):
        print(row(each), flush=True)
