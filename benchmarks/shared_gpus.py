"""On a real card: a DDP test over shared GPUs under each harness, and 200 worlds in a row.

python benchmarks/shared_gpus.py
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase

COUNTS = {"harness": 8, "fork": 200, "pool": 200}
GOALS = {"fork": 8, "pool": 100}


def train(device):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
    model(torch.full((1, 2), dist.get_rank() + 1.0, device=device)).sum().backward()
    assert model.module.weight.grad.tolist() == [[1.5, 1.5]]


@pytest.mark.ranks(2, device="cuda", engine="fork")
@pytest.mark.parametrize("turn", range(COUNTS["fork"]))
def test_fork(world, turn):
    train(world.device)


@pytest.mark.ranks(2, device="cuda", engine="pool")
@pytest.mark.parametrize("turn", range(COUNTS["pool"]))
def test_pool(world, turn):
    train(world.device)


class TestTorchs(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def train(self):
        device = torch.device("cuda", self.rank)
        torch.cuda.set_device(device)
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("nccl", store=store, rank=self.rank, world_size=2, device_id=device)
        train(device)
        dist.destroy_process_group()


for turn in range(COUNTS["harness"]):
    setattr(TestTorchs, f"test_harness_{turn}", TestTorchs.train)


def seconds_for_each(name):
    with tempfile.NamedTemporaryFile("r") as result:
        options = [
            "-q",
            "-p",
            "stopwatch",
            "--ranks-shared-gpus=2",
            "--ranks-require",
            "--import-mode=prepend",
        ]
        environment = {**os.environ, "BENCH_RESULT": result.name, "PYTHONPATH": os.path.dirname(__file__)}
        command = [sys.executable, "-m", "pytest", *options, __file__, "-k", f"test_{name}"]
        subprocess.run(command, env=environment, check=True)
        ends = json.load(result)["ends"]
    assert [passed for _, _, passed in ends] == [True] * COUNTS[name]
    return statistics.median(later[1] - earlier[1] for earlier, later in pairwise(ends))


if __name__ == "__main__":
    times = {name: seconds_for_each(name) for name in COUNTS}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"MultiProcessTestCase: {times['harness']:.3f} s a test")
    for name, goal in GOALS.items():
        ratio = times["harness"] / times[name]
        print(f"{name}: {COUNTS[name]} passed, {times[name]:.3f} s a test, {ratio:.0f}x (goal: {goal}x)")
