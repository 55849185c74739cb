"""What `assert_resumes` costs beside the three plain runs, and how often it fails a correct trainer.

Usage: resume.py WIDTH ..., or resume.py seeds. A width of 256 makes 6 million parameters.
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from parity import BATCH, LENGTH, RANKS, transformer
from torch import nn

import everyrank

STEPS, EVERY = 6, 3


def train(world, folder, width, steps=STEPS):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(transformer(width))
    optimizer = torch.optim.AdamW(model.parameters())
    batches, done, path = torch.randint(256, (STEPS, BATCH, LENGTH + 1)), 0, folder / "last.pt"
    if path.exists():
        done, weights, moments = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    for step in range(done, steps):
        tokens = batches[step, world.rank :: world.size]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        if world.rank == 0 and (step + 1) % EVERY == 0:
            torch.save((step + 1, model.state_dict(), optimizer.state_dict()), path)


def plain_runs(width):
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        for folder, steps in ((whole, STEPS), (broken, EVERY), (broken, STEPS)):
            everyrank.run(train, RANKS, args=(Path(folder), width, steps), timeout=3600)


def check(fn, size, **keywords):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        everyrank.assert_resumes(fn, size, timeout=3600, **keywords)


def clocks():
    """Seconds on the wall, and of CPU in all our processes, also those that have ended."""
    own, cpu = psutil.Process(), 0
    for process in (own, *own.children(True)):
        with contextlib.suppress(psutil.Error):
            cpu += sum(process.cpu_times()[:4])
    return time.perf_counter(), cpu


def ratios(widths):
    plain_runs(8)
    print("| Parameters | Three plain runs | `assert_resumes` | Ratio | Ratio of CPU time |")
    print("|--:|--:|--:|--:|--:|")
    for width in widths:
        start = clocks()
        plain_runs(width)
        middle = clocks()
        check(train, RANKS, args=(width,))
        plain, ours = (
            [b - a for a, b in zip(*pair, strict=True)] for pair in ((start, middle), (middle, clocks()))
        )
        count = sum(weight.numel() for weight in transformer(width).parameters())
        wall, cpu = (own / other for own, other in zip(ours, plain, strict=True))
        print(f"| {count:,} | {plain[0]:.1f} s | {ours[0]:.1f} s | {wall:.2f} | {cpu:.2f} |")


def false_alarms():
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.resumable import Trainer

    setups = {
        "DDP": ({}, 2, None),
        "DDP on 3 ranks, in bfloat16": ({"autocast": True}, 3, None),
        "FSDP2": ({"wrapper": "fsdp2"}, 2, None),
        "ZeRO": ({"wrapper": "zero"}, 2, None),
        "FSDP1, from 2 ranks to 1": ({"wrapper": "fsdp1", "random": False}, 2, 1),
    }
    for name, (fields, size, again) in setups.items():
        failed = 0
        for seed in range(10):
            try:
                check(Trainer(seed=seed, **fields), size, again_size=again, seed=seed, ignore="advice")
            except AssertionError as error:
                failed += 1
                print(error)
        print(f"{name}: {failed} of 10 fail", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["seeds"]:
        false_alarms()
    else:
        ratios(map(int, sys.argv[1:] or ["256"]))
