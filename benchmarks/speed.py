"""Times everyrank beside its peers, on the same bodies, and prints Markdown. Run it on a quiet machine.

Every harness runs under pytest. A test's time is the wall time from the end of the test before it to its own
end, so that nothing done between two tests is left out. Each figure is a median.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import pairwise, product
from pathlib import Path

HERE = Path(__file__).resolve().parent
BODIES = ("all_reduce", "ddp", "fsdp2")


def pytest(*arguments, plugin=True, folder=HERE, **variables):
    """Returns the seconds that the whole command took."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-c",
        os.devnull,
        f"--rootdir={folder}",
        "-p",
        "no:cacheprovider",
    ]
    environment = {
        **os.environ,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    began = time.perf_counter()
    done = subprocess.run(
        [*command, *(["-p", "everyrank"] if plugin else []), *arguments],
        cwd=folder,
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - began


def measure(harness, cells, count, samples=()):
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        order = json.dumps({"harness": harness, "cells": cells, "count": count})
        variables = {"BENCH": order, "BENCH_RESULT": str(result), "BENCH_SAMPLES": json.dumps(samples)}
        total = pytest("-p", "stopwatch", "harnesses.py", plugin=harness[0].islower(), **variables)
        return total, json.loads(result.read_text())


def further_tests(harness, cells, count):
    """The milliseconds of each cell; None where a test failed. The run's first test is left out."""
    _, result = measure(harness, [("all_reduce", 1), *cells] if count == 1 else cells, count)
    times = defaultdict(list)
    for (_, before, _), (name, end, passed) in pairwise(result["ends"]):
        body, size = re.search(r"(all_reduce|ddp|fsdp2)_(\d+)_", name).groups()
        times[body, int(size)].append((end - before) * 1000 if passed else None)
    return {cell: None if None in values else statistics.median(values) for cell, values in times.items()}


def table(header, rows):
    print(
        "",
        *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)),
        sep="\n",
        flush=True,
    )


def milliseconds(value):
    return "fails" if value is None else f"{value:,.1f} ms" if value < 20 else f"{value:,.0f} ms"


def fork(sizes):
    cells = [(body, size) for size, body in product(sizes, BODIES)]
    ours, floor = (further_tests(harness, cells, 25) for harness in ("fork", "floor"))
    # These take seconds for each test, and vary little.
    case, spawn = (further_tests(harness, cells, 1) for harness in ("MultiProcessTestCase", "mp.spawn"))
    table(
        (
            "Body",
            "Ranks",
            "everyrank",
            "Floor",
            "MultiProcessTestCase",
            "mp.spawn",
            "Against the floor",
            "Speed-up",
        ),
        [
            (
                *map(str, cell),
                *(milliseconds(times[cell]) for times in (ours, floor, case, spawn)),
                f"{ours[cell] / floor[cell]:.2f}",
                f"{case[cell] / ours[cell]:.0f}x",
            )
            for cell in cells
        ],
    )


def engines(_):
    cells = [(body, 2) for body in BODIES]
    counts = {"fork": 100, "floor": 100, "spawn": 1, "pool": 60, "thread": 60}
    counts |= {"MultiProcessTestCase": 1, "MultiProcContinuousTest": 60, "MultiThreadedTestCase": 60}
    counts["empty"] = 60
    found = {harness: further_tests(harness, cells, count) for harness, count in counts.items()}
    rows = [(name, *(milliseconds(times[cell]) for cell in cells)) for name, times in found.items()]
    gains = (f"{found['MultiProcessTestCase'][cell] / found['fork'][cell]:.0f}x" for cell in cells)
    table(("2 ranks", *BODIES), [*rows, ("fork against MultiProcessTestCase", *gains)])


def single(_):
    rows = []
    for body in BODIES:
        runs = [
            [measure(name, [(body, 2)], 1)[0] for name in ("fork", "MultiProcessTestCase")] for _ in range(3)
        ]
        ours, theirs = map(statistics.median, zip(*runs, strict=True))
        rows.append((body, f"{ours:.2f} s", f"{theirs:.2f} s", f"{ours / theirs:.2f}"))
    table(("One test, whole command", "everyrank", "MultiProcessTestCase", "Ratio"), rows)


def imports(_):
    """The first test imports the library in its ranks, and the second has the fork server import it."""
    rows = []
    for statement in ("import lightning", "from transformers import GPT2Model"):
        with tempfile.TemporaryDirectory() as folder:
            test = "@pytest.mark.ranks(2)\n@pytest.mark.parametrize('turn', range(6))\ndef test(turn):"
            Path(folder, "test_it.py").write_text(
                f"import pytest, torch\n@pytest.mark.ranks(2)\ndef test_start(): pass\n{test} {statement}\n"
            )
            result = Path(folder, "result.json")
            path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
            pytest("-p", "stopwatch", folder=folder, PYTHONPATH=path, BENCH_RESULT=str(result))
            ends = json.loads(result.read_text())["ends"]
        assert all(passed for _, _, passed in ends), ends
        first, second, *rest = ((after[1] - before[1]) * 1000 for before, after in pairwise(ends))
        later = statistics.median(rest)
        rows.append((f"`{statement}`", *map(milliseconds, (first, second, later)), f"{first / later:.0f}x"))
    table(("In the body", "First test", "Second test", "Later tests", "Speed-up"), rows)


def unmarked(_):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_plain.py").write_text("".join(f"def test_{n}(): pass\n" for n in range(200)))
        # Both find the plugin's entry point, so that its import and its hooks are the only difference.
        runs = [
            [pytest("-p", name, plugin=False, folder=folder) for name in ("everyrank", "no:everyrank")]
            for _ in range(21)
        ]
    added = statistics.median(with_us - without for with_us, without in runs)
    print(f"\n200 unmarked tests take {added * 1000:.0f} ms more with the plugin than without.")


def endurance(_):
    _, result = measure("fork", [("all_reduce", 2)], 1000, samples=(100, 1000))
    times = [(after[1] - before[1]) * 1000 for before, after in pairwise(result["ends"])]
    rows = [
        (
            at,
            milliseconds(statistics.median(times[int(at) - 90 : int(at)])),
            f"{used['megabytes']:.0f} MB",
            str(used["files"]),
        )
        for at, used in result["samples"].items()
    ]
    table(("After test", "Each test", "Private memory, pytest and host", "Open files"), rows)
    print(f"\n{sum(passed for _, _, passed in result['ends'])} of {len(result['ends'])} passed.")
    import psutil

    import everyrank

    used = max(everyrank.run(lambda world: psutil.Process().memory_full_info().uss, 2))
    print(f"An idle rank has {used / 1e6:.0f} MB of private memory.")


PARTS = {part.__name__: part for part in (fork, engines, single, imports, unmarked, endurance)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--sizes", type=int, nargs="+", default=(4, 8), help="for `fork`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or PARTS:
        PARTS[name](options.sizes)
