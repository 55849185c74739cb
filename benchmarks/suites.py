"""Runs a suite with and without --ranks-fast-spawn, and compares verdicts and times test by test.

    python benchmarks/suites.py --tests 200 --sample 12 -- PYTEST-ARGUMENTS

A seeded choice of tests runs with the flag. A run without it is slow, so that gets a sample of those that
start processes, and every test that failed or got a finding. The exit status is 1 if a verdict differs, or
if a test that passes without the flag gets a finding.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COLUMNS = (
    *("Suite", "Tests with the flag", "Compared", "Verdicts that differ", "Findings on passing tests"),
    *("On the fast path", "Timed", "Median before (s)", "Median after (s)", "Median speed-up"),
    *("Total before (s)", "Total after (s)"),
)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--name", help="the suite's name in the table")
    parser.add_argument("--tests", type=int, default=40, help="how many tests run with the flag")
    parser.add_argument("--sample", type=int, default=12, help="how many of them are timed both ways")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for results; runs without the flag are reused")
    parser.add_argument("--quick", action="store_true", help="medians alone: no totals, and no doubted tests")
    parser.add_argument("--no-header", action="store_true")
    parser.add_argument("arguments", nargs="+", metavar="PYTEST-ARGUMENTS")
    return parser.parse_args()


def pytest(options, label, *, fast, sample=0, only=None):
    """Returns what the recorder wrote, and the run's wall time."""
    output, orders, log = (options.keep / f"{label}.{suffix}" for suffix in ("json", "orders", "log"))
    question = json.dumps({"seed": options.seed, "sample": sample, "only": only, "output": str(output)})
    orders.write_text(question)
    output.unlink(missing_ok=True)
    path = filter(None, (os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parent / "foreign")))
    loopback = {name: "lo" for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME") if sys.platform == "linux"}
    command = [sys.executable, "-m", "pytest", "-p", "recorder", f"--recorder-orders={orders}"]
    command += ["-p", "no:cacheprovider", "-p", "no:randomly"]
    if fast:
        command.append("--ranks-fast-spawn")
    began = time.perf_counter()
    with log.open("w") as written:
        status = subprocess.call(
            [*command, *options.arguments],
            env={**loopback, **os.environ, "PYTHONPATH": os.pathsep.join(path)},
            stdout=written,
            stderr=written,
        )
    if status not in (0, 1) or not output.exists():
        sys.exit(f"pytest ended with status {status}:\n{log.read_text()[-3000:]}")
    run = {**json.loads(output.read_text()), "wall": time.perf_counter() - began}
    output.write_text(json.dumps(run))
    return run


def verdict(test):
    return test["verdict"], test["subtests"]


def suspect(test):
    return test["findings"] or "failed" in (test["verdict"], *(outcome for _, outcome in test["subtests"]))


def baseline(options, names):
    """The results without the flag, and what a run costs beside its tests. Runs only what is missing."""
    runs = [json.loads(path.read_text()) for path in sorted(options.keep.glob("before*.json"))]
    if missing := sorted(set(names).difference(*(run["tests"] for run in runs))):
        runs.append(pytest(options, f"before{len(runs)}", fast=False, only=missing))
    beside = [run["wall"] - seconds(run["tests"].values()) for run in runs if "wall" in run]
    return {name: test for run in runs for name, test in run["tests"].items()}, min(beside, default=0)


def seconds(tests):
    return sum(test["seconds"] for test in tests)


def medians(pairs):
    if not pairs:
        return "", "", ""
    slow, quick = (statistics.median(column) for column in zip(*pairs, strict=True))
    return f"{slow:.1f}", f"{quick:.2f}", f"{statistics.median(a / b for a, b in pairs):.1f}x"


def compare(options):
    run = pytest(options, "after", fast=True, sample=options.tests)
    fast = run["tests"]
    # The flag does nothing for a test that starts no process.
    starting = [name for name, test in fast.items() if test["processes"]]
    # The first two warm the hosts, and would be the median of a tiny sample.
    eligible = starting[2:] if options.quick else starting
    timed = [name for name in run["order"] if name in eligible][: options.sample]
    doubted = [] if options.quick else [name for name, test in fast.items() if suspect(test)]
    plain, beside = baseline(options, timed + doubted)
    plain = {name: test for name, test in plain.items() if name in fast}
    totals = "", ""
    if timed and not options.quick:
        whole = run if len(timed) == len(fast) else pytest(options, "timed", fast=True, only=timed)
        totals = f"{beside + seconds(map(plain.get, timed)):.0f}", f"{whole['wall']:.0f}"

    differing = [name for name in plain if verdict(fast[name]) != verdict(plain[name])]
    alarms = [name for name in plain if fast[name]["findings"] and not suspect(plain[name])]
    row = (
        *(options.name or " ".join(options.arguments), len(fast), len(plain), len(differing), len(alarms)),
        f"{sum(not fast[name]['slow'] for name in starting)} of {len(starting)}",
        len(timed),
        *medians([(plain[name]["seconds"], fast[name]["seconds"]) for name in timed]),
        *totals,
    )
    for line in (row,) if options.no_header else (COLUMNS, ["---"] * len(COLUMNS), row):
        print(f"| {' | '.join(map(str, line))} |", flush=True)
    for name in differing:
        print(f"{name}: {verdict(plain[name])} without the flag, {verdict(fast[name])} with", file=sys.stderr)
    for name in alarms:
        print(f"{name}:", *fast[name]["findings"], sep="\n", file=sys.stderr)
    return int(bool(differing or alarms))


def main():
    options = parse()
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = (options.keep or Path(scratch)).resolve()
        options.keep.mkdir(parents=True, exist_ok=True)
        return compare(options)


if __name__ == "__main__":
    sys.exit(main())
