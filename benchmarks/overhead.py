"""What checking costs: in a rank, in memory, and in the checker. Prints Markdown tables.

python benchmarks/overhead.py [calls] [floor] [memory] [scaling]
"""

import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time

import psutil

from everyrank._core.model.spec import WorldSpec
from everyrank._launch.supervisor.live_checker import LiveChecker
from everyrank._rules.checker import event_stream
from everyrank._rules.checker.calls import Call, Group, Line, Site

FORK = multiprocessing.get_context("fork")
ROUNDS = 15


def rank_main(rank, size, store, tapped, stream, orders):
    """Run each job that `orders` names, and answer with its seconds for one step."""
    import torch
    import torch.distributed as dist

    from everyrank._core.compat import torch_dispatcher
    from everyrank._rank import tap

    torch.set_num_threads(1)
    if tapped == "empty":
        onward = torch_dispatcher.onward(torch_dispatcher.operator("c10d", "allreduce_"))
        torch_dispatcher.intercept(
            "c10d", "allreduce_", lambda keys, *args: onward(torch_dispatcher.past_tap(keys), *args)
        )
    elif tapped:
        tap.start(stream, rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    x, batch = torch.zeros(16), torch.randn(64, 256)
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    jobs = {"all_reduce": lambda: dist.all_reduce(x), "ddp": train}
    while order := orders.recv():
        job, steps = jobs[order[0]], order[1]
        wall, cpu = time.perf_counter(), time.thread_time()
        for _ in range(steps):
            job()
        orders.send(((time.perf_counter() - wall) / steps, (time.thread_time() - cpu) / steps))
    os._exit(0)


class World:
    """Ranks without a harness, so that the untapped ones have never had the tap installed."""

    def __init__(self, size, folder, tapped):
        self.watch = LiveChecker(WorldSpec(size=size), stacks=lambda ranks: {})
        self.streams, self.orders, self.ranks = [], [], []
        for rank in range(size):
            (ours, theirs), (orders, their_orders) = socket.socketpair(), FORK.Pipe()
            store = f"{folder}/{size}-{tapped}"
            arguments = (rank, size, store, tapped, theirs, their_orders)
            self.ranks.append(FORK.Process(target=rank_main, args=arguments, daemon=True))
            self.ranks[-1].start()
            ours.setblocking(False)
            self.streams.append(ours)
            self.orders.append(orders)

    def run(self, job, steps):
        for orders in self.orders:
            orders.send((job, steps))
        done = False
        while not done:
            done = self.orders[0].poll(0.02)
            for rank, stream in enumerate(self.streams):
                try:
                    while data := stream.recv(1 << 20):
                        self.watch.feed(rank, data)
                except BlockingIOError:
                    pass
            self.watch.poll(time.monotonic())
        assert not self.watch.evidence.findings
        return [orders.recv() for orders in self.orders][0]  # noqa: RUF015 (every rank's answer must be read)

    def close(self):
        for orders, rank in zip(self.orders, self.ranks, strict=True):
            orders.send(None)
            rank.join()


def calls(folder):
    print("| Step | Measure | Without the tap | With it | Added |\n|---|---|--:|--:|--:|")
    for title, size, job, steps in (
        ("`all_reduce` of 16 floats, 1 rank", 1, "all_reduce", 500),
        ("`all_reduce` of 16 floats, 2 ranks", 2, "all_reduce", 200),
        ("DDP, 3 layers of 256, 2 ranks", 2, "ddp", 60),
    ):
        worlds = [World(size, tempfile.mkdtemp(dir=folder), tapped) for tapped in (False, True)]
        # Taking turns spreads the machine's moods over both.
        rounds = [[world.run(job, steps) for world in worlds] for _ in range(ROUNDS + 1)][1:]
        for at, measure in enumerate(("wall time", "CPU time of the calling thread")):
            plain, tapped = (statistics.median(pair[side][at] for pair in rounds) * 1e6 for side in (0, 1))
            added = f"{tapped - plain:.0f} µs ({tapped / plain - 1:+.1%})"
            print(f"| {title} | {measure} | {plain:.0f} µs | {tapped:.0f} µs | {added} |")
        for world in worlds:
            world.close()


def floor(folder):
    """How much of the tap's cost any kernel written in Python has."""
    worlds = [World(1, folder, tapped) for tapped in (False, "empty", True)]
    rounds = [[world.run("all_reduce", 500)[1] * 1e6 for world in worlds] for _ in range(ROUNDS + 1)][1:]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print("| `all_reduce` on 1 rank | CPU time | Added |\n|---|--:|--:|")
    for title, cost in zip(("Plain", "A kernel that only passes the call on", "The tap"), times, strict=True):
        print(f"| {title} | {cost:.0f} µs | {cost - times[0]:.0f} µs |")
    for world in worlds:
        world.close()


def memory(folder):
    print("| Calls | Rank | Supervisor |\n|--:|--:|--:|")
    world, made = World(1, folder, True), 0
    for steps in (10_000, 90_000, 900_000):
        world.run("all_reduce", steps)
        made += steps
        sizes = (psutil.Process(pid).memory_info().rss / 2**20 for pid in (world.ranks[0].pid, None))
        print(f"| {made:,} | {' | '.join(f'{size:.1f} MB' for size in sizes)} |")
    world.close()


def scaling(_):
    print("| Ranks | Calls of each | CPU time, decoding included | For each call |\n|--:|--:|--:|--:|")
    for size, each in ((64, 1000), (256, 1000), (1024, 250), (1024, 1000)):
        group = Group(1, "0", tuple(range(size)), "gloo", True)
        call = Call(
            "all_reduce", group, Site((Line("train.py", 1, "step"),)), "float32", ((4,),), (4,), "SUM"
        )
        # As the tap sends them: two writes for each call. The supervisor reads 50 calls at a time.
        writes = [
            event_stream.encode([("resumed", 1), ("completed", n - 1, None, 0.0), ("issued", n, 0, 0.0)])
            + event_stream.encode([("accepted", n), ("waits", 1, [n], None, "_blocked")])
            for n in range(each)
        ]
        watch, began = (
            LiveChecker(WorldSpec(size=size), stacks=lambda ranks: {}),
            time.process_time(),
        )
        for rank in range(size):
            watch.feed(rank, event_stream.encode([("joined", 1, rank, size), ("define", 0, call)]))
        for start in range(0, each, 50):
            data = b"".join(writes[start : start + 50])
            for rank in range(size):
                watch.feed(rank, data)
            watch.poll(0.0)
        watch.close()
        seconds = time.process_time() - began
        assert not watch.evidence.findings
        print(f"| {size:,} | {each:,} | {seconds:.2f} s | {seconds / size / each * 1e6:.1f} µs |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, floor, memory, scaling)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"Unknown part {min(unknown)!r}. Choose from: {', '.join(parts)}.")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    for name in sys.argv[1:] or parts:
        if name != "scaling":
            import torch._dynamo  # noqa: F401 (once here, and not in each rank)
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](scratch)
        print(flush=True)
