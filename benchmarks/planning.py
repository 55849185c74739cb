"""How long planning takes after collection, and how even its shards are: python benchmarks/planning.py"""

import json
import random
import time

from everyrank._rank.platform import device_of
from everyrank._tools.ci import balance, config, plan

SHAPES = {
    "long tail": lambda chance: chance.lognormvariate(-1, 1.5),
    "uniform": lambda chance: chance.uniform(1, 60),
    "alike": lambda chance: chance.uniform(20, 40),
}
DEMANDS = [None, None, plan.Demand(2), plan.Demand(4), plan.Demand(2, "cuda"), plan.Demand(8, "cuda")]
RUNNERS = [
    "name = 'cpu'",
    "name = 'oldest'\nalways = true",
    "label = 'gpu2'\ndevice = 'cuda'\ndevices = 2",
    "label = 'gpu8'\ndevice = 'cuda'\ndevices = 8",
]


def durations(count, shape, seed):
    chance = random.Random(seed)
    return {f"tests/test_{at // 50}.py::test_{at}[ranks2]": SHAPES[shape](chance) for at in range(count)}


def excess(shards, seconds):
    tests = [test for shard in shards for test in shard.tests]
    bound = balance.lower_bound(balance.weigh(tests, seconds), len(shards)) / 1e6
    return max(shard.seconds for shard in shards) / bound - 1


def speed():
    print("| Tests | Each runner has | Shards in all | Planning, with its JSON | Longest over the bound |")
    print("| ---: | --- | ---: | ---: | ---: |")
    for count, sizing in [(1000, "shards = 8"), (100_000, "shards = 64"), (100_000, "minutes = 10")]:
        seconds = durations(count, "long tail", 0)
        tests = {test: DEMANDS[at % len(DEMANDS)] for at, test in enumerate(seconds)}
        settings = config.parse(
            "".join(f"[[tool.everyrank.ci.runners]]\n{one}\n{sizing}\n" for one in RUNNERS)
        )
        start = time.perf_counter()
        made = plan.make(settings, tests, seconds, device_of)
        json.dumps(plan.to_json(made), indent=1)
        took = time.perf_counter() - start
        shards = sum(len(job.shards) for job in made.jobs)
        worst = max(excess(job.shards, seconds) for job in made.jobs)
        print(f"| {count:,} | `{sizing}` | {shards} | {took:.2f} s | {worst:.1%} |")


def evenness():
    print("| Tests | Shards | " + " | ".join(f"Worst of 20, {shape}" for shape in SHAPES) + " |")
    print("| ---: | ---: |" + " ---: |" * len(SHAPES))
    for count, shards in [(12, 4), (30, 8), (100, 16), (1000, 64)]:
        cells = []
        for shape in SHAPES:
            suites = [durations(count, shape, seed) for seed in range(20)]
            cells.append(f"{max(excess(balance.split(one, one, shards), one) for one in suites):.1%}")
        print(f"| {count:,} | {shards} | {' | '.join(cells)} |")


if __name__ == "__main__":
    speed()
    print()
    evenness()
