"""What advice costs, beside the checker alone. Prints Markdown tables.

python benchmarks/advice.py [small] [large] [idle] [memory]
"""

import statistics
import sys
import time

import psutil
import torch
import torch.distributed as dist

import everyrank
from everyrank._rank.tap.recorder import Active
from everyrank._rank.tap.training import hooks, observer


def trainer(layers, width, batch):
    """Returns a function that takes so many steps with a new optimizer."""
    blocks = [block for _ in range(layers) for block in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*blocks))

    def train(steps):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(batch, width)).square().mean().backward()
            optimizer.step()

    return train


def in_turns(world, shape, steps, rounds):
    """The same ranks train with the observer and without it in turn, which spreads the machine's moods."""
    train, recorder, times = trainer(*shape), Active.recorder, []
    train(2)
    for _ in range(rounds):
        for observed in (False, True):
            observer.stop()
            recorder.calls = None
            if observed:
                hooks.start(recorder)
            dist.barrier()
            wall, cpu = time.perf_counter(), time.thread_time()
            train(steps)
            observer.finish()
            times.append(((time.perf_counter() - wall) / steps, (time.thread_time() - cpu) / steps))
    return times


def steps_table(title, shape, *runs):
    print(f"| {title} | Without advice | Added, wall time | Added, CPU time |\n|---|--:|--:|--:|")
    for steps, rounds in runs:
        times = everyrank.run(in_turns, 2, args=(shape, steps, rounds), timeout=1800)[0]
        pairs = list(zip(times[::2], times[1::2], strict=True))
        plain = statistics.median(wall for wall, _ in times[::2])
        added = (statistics.median(on[at] - off[at] for off, on in pairs) for at in (0, 1))
        cells = " | ".join(f"{seconds * 1e3:.3f} ms ({seconds / plain:+.1%})" for seconds in added)
        print(f"| a step, of the first {steps} | {plain * 1e3:.2f} ms | {cells} |", flush=True)


def small():
    steps_table("DDP, 3 layers of 256", (3, 256, 64), (3, 41), (100, 15))


def large():
    steps_table("DDP, 100 million parameters", (24, 2048, 8), (3, 15))


def one_call(world):
    dist.all_reduce(torch.ones(1))


def idle():
    print("| A test that trains nothing | Without advice | Added |\n|---|--:|--:|")
    for engine in ("fork", "pool"):
        times = []
        for ignore in ("advice", ()) * 61:
            began = time.perf_counter()
            everyrank.run(one_call, 2, engine=engine, ignore=ignore)
            times.append((time.perf_counter() - began) * 1e3)
        added = statistics.median(on - off for off, on in zip(times[2::2], times[3::2], strict=True))
        print(f"| {engine} | {statistics.median(times[2::2]):.1f} ms | {added:+.2f} ms |", flush=True)


def resident(world, steps):
    trainer(1, 8, 2)(steps)
    return psutil.Process().memory_info().rss


def memory():
    print("| Steps | Rank | Supervisor |\n|--:|--:|--:|")
    for steps in (1_000, 20_000):
        sizes = *everyrank.run(resident, 1, args=(steps,)), psutil.Process().memory_info().rss
        print(f"| {steps:,} | {' | '.join(f'{size / 2**20:.1f} MB' for size in sizes)} |", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, large, idle, memory)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"Unknown part {min(unknown)!r}. Choose from: {', '.join(parts)}.")
    for name in sys.argv[1:] or parts:
        parts[name]()
        print()
